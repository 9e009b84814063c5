"""Parse the command line, run a subcommand, and turn faults into an exit status."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from tightfit.checkpoint.errors import CheckpointError
from tightfit.cli import checkpoint


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tightfit", description="Train PyTorch models within a memory budget."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    checkpoint.add_to(commands)
    options = parser.parse_args(arguments)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"tightfit: warning: {message}", file=sys.stderr
        )
        try:
            options.run(options)
        except CheckpointError as error:
            print(f"tightfit: error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # as in `tightfit checkpoint inspect --tensors | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Parse the command line, run a subcommand, and turn faults into an exit status."""

import os
import sys
import warnings
from collections.abc import Sequence

from tightfit.checkpoint.errors import CheckpointError
from tightfit.cli import checkpoint, plan
from tightfit.cli.errors import CommandError, Parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(prog="tightfit", description="Train PyTorch models within a memory budget.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    plan.add_to(commands)
    checkpoint.add_to(commands)
    options = parser.parse_args(arguments)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"tightfit: warning: {message}", file=sys.stderr
        )
        try:
            return options.run(options) or 0
        except (CheckpointError, CommandError) as error:
            print(f"tightfit: error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # as in `tightfit checkpoint inspect --tensors | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141


if __name__ == "__main__":
    sys.exit(main())

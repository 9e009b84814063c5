"""The command line."""

import argparse
import gc
import logging
import os
import sys
from dataclasses import replace

import torch

import fuzz
from fuzz.check import Outcome, check
from fuzz.eager import accepts
from fuzz.generate import generate, generate_apart
from fuzz.program import Program
from fuzz.shrink import shrink
from fuzz.tally import tally
from fuzz.workers import outcomes


def _seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        start, _, stop = part.partition(":")
        seeds += range(int(start), int(stop or int(start) + 1))
    return seeds


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m fuzz", description=fuzz.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--seeds", type=_seeds, help="check these, as in 0:2000 or 3,17,40:50")
    action.add_argument("--show", type=int, metavar="SEED", help="print its program")
    action.add_argument("--shrink", type=int, metavar="SEED", help="print the least of it that still fails")
    parser.add_argument("--jobs", type=int, default=1, help="programs at a time")
    parser.add_argument("--compile", action="store_true", help="with Inductor")
    parser.add_argument("--timeout", type=float, default=600, help="seconds after which a program has hung")
    return parser.parse_args()


def warm_up() -> None:
    """Workers inherit what a first capture imports and builds."""
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    steps = tuple(f"loss_of(loop(batch({rows}, 8, 0.5, 2))).backward()" for rows in (2, 3))
    check(replace(generate(0), stem=(), block=(), tail=(), steps=steps).source())
    gc.collect()
    gc.freeze()  # each first step collects garbage, which is slow among so many imported objects


def _run(arguments: argparse.Namespace) -> int:
    def work(seed: int) -> Outcome:
        return check(generate_apart(seed).source(), arguments.compile)

    found = {}
    for seed, outcome in outcomes(work, arguments.seeds, arguments.jobs, arguments.timeout):
        found[seed] = outcome
        if outcome.failure is not None:
            print(f"seed {seed}: {outcome.failure}", flush=True)
        if len(found) % 100 == 0:
            print(f"{len(found)} of {len(arguments.seeds)} done", file=sys.stderr, flush=True)
    print(tally(found))
    return int(any(outcome.failure for outcome in found.values()))


def _shrink(arguments: argparse.Namespace) -> int:
    def work(program: Program) -> Outcome:
        return check(program.source(), arguments.compile) if accepts(program.source()) else Outcome()

    def outcome_of(program: Program) -> Outcome:
        return next(outcomes(work, [program], 1, arguments.timeout))[1]

    program = generate_apart(arguments.shrink)
    failure = outcome_of(program).failure
    if failure is None:
        print(f"seed {arguments.shrink} does not fail", file=sys.stderr)
        return 1
    program = shrink(program, lambda smaller: outcome_of(smaller).failure == failure)
    outcome = outcome_of(program)
    print(program.script(outcome.budgets or ["min"], arguments.compile))
    print(outcome.details or outcome.failure, file=sys.stderr)
    return 0


def main() -> int:
    arguments = _arguments()
    # With a GPU in sight autograd starts threads, and then refuses to work in a forked process.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool would outlive a worker that is killed
    if arguments.show is not None:
        print(generate_apart(arguments.show).script(["min"], arguments.compile))
        return 0
    warm_up()
    return _run(arguments) if arguments.shrink is None else _shrink(arguments)


if __name__ == "__main__":
    sys.exit(main())

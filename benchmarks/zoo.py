"""Real architectures under tightfit, beside eager PyTorch and their own gradient checkpointing, on the CPU.

python benchmarks/zoo.py [NAME ...] [--jobs 2] [--record results/zoo.jsonl]
python benchmarks/zoo.py --show results/zoo.jsonl

It fails if a row differs from eager, crashes or hangs. docs/models.md has the method.
"""

import argparse
import dataclasses
import gc
import importlib
import importlib.util
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import measure
import torch
import zoo_forks
import zoo_table
from worker import Failure
from zoo_models import CATALOGUE, Entry
from zoo_row import Row, measured

# These packages import nearly nothing until they are used, so each fork would pay for it again.
LAZY_PARTS = {"transformers": "transformers.modeling_layers", "diffusers": "diffusers.models.transformers"}


def arguments(catalogue: Mapping[str, Entry]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="the rows to run or show (all)")
    add("--baselines", action="store_true", help="measure only eager and the models' own checkpointing")
    add("--jobs", type=int, default=1, help="rows to run at once, on one thread each (%(default)s)")
    add("--rounds", type=int, default=3, help="timed steps of each method (%(default)s)")
    add("--timeout", type=float, default=600, help="seconds after which a row is stopped (%(default)s)")
    add("--record", type=Path, metavar="FILE", help="append each finished row to this JSON-lines file")
    add("--show", type=Path, metavar="FILE", help="run nothing, and print the latest rows of such a file")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in catalogue]:
        parser.error(f"there is no row named {', '.join(unknown)}; the rows are {', '.join(catalogue)}")
    if min(options.jobs, options.rounds) < 1:
        parser.error("--jobs and --rounds must be at least 1")
    if options.show and not options.show.is_file():
        parser.error(f"--show: there is no file {options.show}")
    return options


def start_on_the_cpu() -> None:
    """`measure` has already picked a GPU if it saw one, and a fork cannot use that."""
    if measure.DEVICE.type != "cpu":
        sys.exit('the zoo measures on the CPU; start it with CUDA_VISIBLE_DEVICES=""')
    measure.start_weighing()


def run(entries: Sequence[Entry], options: argparse.Namespace) -> Iterator[Row]:
    """The rows, as they finish."""
    torch.set_num_threads(1)
    present = {}
    for entry in entries:
        if missing := [name for name in entry.libraries if not importlib.util.find_spec(name)]:
            yield Row(entry.name, entry.kind, skipped=f"needs {', '.join(missing)}")
            continue
        present[entry.name] = entry
        for name in entry.libraries:
            importlib.import_module(LAZY_PARTS.get(name, name))
    gc.freeze()  # the witness collects garbage, which is slow among so many imported objects
    jobs = {
        name: partial(measured, entry, not options.baselines, options.rounds)
        for name, entry in present.items()
    }
    for name, outcome in zoo_forks.outcomes(jobs, options.jobs, options.timeout):
        yield Row(name, present[name].kind, failure=str(outcome)) if isinstance(outcome, Failure) else outcome


def record(row: Row, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(dataclasses.asdict(row)), file=file)


def main(catalogue: Mapping[str, Entry]) -> int:
    options = arguments(catalogue)
    entries = [entry for name, entry in catalogue.items() if name in (options.names or catalogue)]
    if options.show:
        found = [Row(**json.loads(line)) for line in options.show.read_text().splitlines()]
    else:
        start_on_the_cpu()
        found = []
        for row in run(entries, options):
            found.append(row)
            print(f"{len(found)}/{len(entries)} {zoo_table.line(row)}", file=sys.stderr)
            if options.record:
                record(row, options.record)
    latest = {row.name: row for row in found}
    rows = [latest.get(each.name, Row(each.name, each.kind, skipped="not in the file")) for each in entries]
    print(zoo_table.table(rows), zoo_table.summary(rows), sep="\n\n")
    return int(any(row.failure or zoo_table.differs(row) for row in rows))


if __name__ == "__main__":
    sys.exit(main(CATALOGUE))

"""The programs that one forward has run, for as long as a backward can reach them."""

import bisect
import weakref
from collections.abc import Iterator

from tightfit.executor.run import ProgramRun


class Runs:
    """In the order of the step."""

    def __init__(self) -> None:
        self._runs: list[weakref.ref[ProgramRun]] = []
        self._firsts: list[int] = []
        self._dropped = 0  # in this backward pass, counted from the last

    def add(self, run: ProgramRun) -> None:
        self._runs.append(weakref.ref(run))
        self._firsts.append(run.first)

    def __iter__(self) -> Iterator[ProgramRun]:
        return (run for ref in self._runs if (run := ref()) is not None)

    def __len__(self) -> int:
        return len(self._runs)

    def at(self, position: int) -> ProgramRun | None:
        index = bisect.bisect_right(self._firsts, position) - 1
        run = self._runs[index]() if index >= 0 else None
        return run if run is not None and position < run.stop else None

    def begin_pass(self) -> None:
        self._dropped = 0

    def drop_after(self, position: int) -> None:
        first, stop = bisect.bisect_right(self._firsts, position), len(self._runs) - self._dropped
        for run in filter(None, (ref() for ref in self._runs[first:stop])):
            run.drop()
        self._dropped = max(self._dropped, len(self._runs) - first)

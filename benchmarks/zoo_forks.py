"""Runs each job in a forked process: a crash or a hang spoils only that job, and imports are paid once."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

from worker import Failure


class _Fork:
    """One job under way."""

    def __init__(self, job: Callable[[], Any], most_seconds: float) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_serve, args=(theirs, job))
        self._process.start()
        theirs.close()
        self._began, self._most_seconds = time.monotonic(), most_seconds

    def outcome(self) -> Any:
        """None while it runs."""
        # The process's own children can keep the pipe open after its death.
        alive = self._process.is_alive()
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except EOFError:
            self._process.join(10)
            alive = False
        if not alive:
            return Failure("crashed", f"its process ended with status {self._process.exitcode}")
        if time.monotonic() - self._began > self._most_seconds:
            return Failure("out of time", f"it was stopped after {self._most_seconds:.0f} s")
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _serve(pipe: Connection, job: Callable[[], Any]) -> None:
    try:
        pipe.send(job())
    except Exception as error:
        traceback.print_exc()
        line = str(error).strip().partition("\n")[0]
        pipe.send(Failure("crashed", f"{type(error).__name__}: {line}"))


def outcomes(
    jobs: Mapping[str, Callable[[], Any]], at_once: int, most_seconds: float
) -> Iterator[tuple[str, Any]]:
    """Each job's name with its result or its `Failure`, as they finish."""
    waiting, running = list(jobs), {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                name = waiting.pop(0)
                running[name] = _Fork(jobs[name], most_seconds)
            wait([fork.pipe for fork in running.values()], 0.2)
            for name, fork in list(running.items()):
                if (outcome := fork.outcome()) is not None:
                    running.pop(name).close()
                    yield name, outcome
    finally:
        for fork in running.values():
            fork.close()

"""Gives each check a process of its own, so that a segfault or a hang is that check's failure alone."""

import faulthandler
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from fuzz.check import Outcome

Task = TypeVar("Task")


@dataclass(frozen=True)
class _Worker:
    task: Any
    process: BaseProcess
    deadline: float


def outcomes(
    work: Callable[[Task], Outcome], tasks: Iterable[Task], jobs: int, timeout_seconds: float
) -> Iterator[tuple[Task, Outcome]]:
    """In the order that they end. Workers are forked, which saves each the seconds that importing takes."""
    context = multiprocessing.get_context("fork")
    waiting = list(tasks)[::-1]
    running: dict[Connection, _Worker] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                task, (reader, writer) = waiting.pop(), context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(work, task, writer))
                process.start()
                writer.close()
                running[reader] = _Worker(task, process, time.monotonic() + timeout_seconds)
            ready = wait(list(running), min(w.deadline for w in running.values()) - time.monotonic())
            for reader, worker in list(running.items()):
                if reader in ready or time.monotonic() >= worker.deadline:
                    del running[reader]
                    yield worker.task, _collect(reader, worker.process)
    finally:
        for worker in running.values():
            worker.process.kill()


def _serve(work: Callable[[Task], Outcome], task: Task, writer: Connection) -> None:
    faulthandler.enable(2)
    try:
        writer.send(work(task))
    except Exception:
        writer.send(Outcome("the fuzzer itself failed", traceback.format_exc()))


def _collect(reader: Connection, process: BaseProcess) -> Outcome:
    try:
        return reader.recv() if reader.poll() else Outcome("hang")
    except EOFError:
        process.join()
        return Outcome(f"the process died with exit code {process.exitcode}")
    finally:
        process.kill()
        process.join()
        reader.close()

"""Runs jobs in another process, so that one that crashes, hangs or leaks spoils only its own result."""

import gc
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

import tightfit
from tightfit.device.tiers import pinned_pool_bytes


@dataclass(frozen=True)
class Failure:
    kind: str  # "refused", "out of memory", "crashed" or "out of time"
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class Worker:
    """One process serves job after job, since starting one is slow, for as long as each leaves no trace.

    A job is called with the result of `prepare`, which runs once in each process.
    """

    def __init__(self, prepare: Callable[[], Any]) -> None:
        self._prepare = prepare
        self._process: multiprocessing.process.BaseProcess | None = None

    def run(self, job: Callable[[Any], Any], most_seconds: float | None = None) -> Any:
        """The job's result, or a `Failure`."""
        if most_seconds is not None and most_seconds <= 0:
            return Failure("out of time", "it was not started")
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._prepare))
            self._process.start()
            theirs.close()
        outcome, reusable = self._outcome(job, most_seconds)
        if not reusable:
            self.close()
        return outcome

    def _outcome(self, job: Callable[[Any], Any], most_seconds: float | None) -> tuple[Any, bool]:
        began = time.monotonic()
        try:
            self._pipe.send(job)
            # The process's own children can keep the pipe open after its death.
            while not self._pipe.poll(0.2):
                if not self._process.is_alive():
                    raise EOFError
                if most_seconds is not None and time.monotonic() - began > most_seconds:
                    self._process.kill()
                    return Failure("out of time", f"it was stopped after {most_seconds:.0f} s"), False
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(10)
            return Failure("crashed", f"its process ended with status {self._process.exitcode}"), False

    def close(self) -> None:
        if self._process is not None:
            self._pipe.close()
            self._process.join(10)
            self._process.kill()
            self._process.join()
            self._process = None


def _held_bytes() -> tuple[int, int]:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), pinned_pool_bytes()


def _attempt(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        # Compilers wrap what their trial runs raise.
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        line = str(error).strip().partition("\n")[0]
        if isinstance(error, tightfit.BudgetError):
            return Failure("refused", line)
        for cause in causes:
            if isinstance(cause, torch.OutOfMemoryError):
                return Failure("out of memory", ". ".join(str(cause).split(". ")[1:3]) or str(cause))
        traceback.print_exc()
        return Failure("crashed", f"{type(error).__name__}: {line}")


def _serve(pipe: Connection, prepare: Callable[[], Any]) -> None:
    prepared = _attempt(prepare)
    if isinstance(prepared, Failure):
        pipe.recv()
        pipe.send((prepared, False))
        return
    before = _held_bytes()
    while True:
        try:
            job = pipe.recv()
        except EOFError:
            return
        outcome = _attempt(lambda job=job: job(prepared))
        # After some errors, such as an illegal address, CUDA fails every later call.
        reusable = not (isinstance(outcome, Failure) and outcome.kind == "crashed")
        if reusable:
            torch.compiler.reset()
            device, host = (now - then for now, then in zip(_held_bytes(), before, strict=True))
            if device > 0 or host > 0:
                left = f"{device} bytes on the device and {host} pinned"
                print(f"that left {left}, so the next job gets a new process", file=sys.stderr)
                reusable = False
        pipe.send((outcome, reusable))

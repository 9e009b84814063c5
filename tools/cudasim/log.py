"""Collects the faults of a process and of its children, which `counts()` cannot see, in one file."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

_VARIABLE = "CUDASIM_FAULT_LOG"
_logs: list[IO[str]] = []


@contextmanager
def logging_faults() -> Iterator[None]:
    """Covers this process, and those that it starts meanwhile."""
    before = os.environ.get(_VARIABLE)
    with tempfile.NamedTemporaryFile("r", prefix="cudasim-faults-") as log:
        os.environ[_VARIABLE] = log.name
        _logs.append(log)
        try:
            yield
        finally:
            _logs.pop()
            if before is None:
                del os.environ[_VARIABLE]
            else:
                os.environ[_VARIABLE] = before


def take_faults() -> Counter[str]:
    """The faults logged since the last call. A test that expects one takes it, and so does not fail by it."""
    if not _logs:
        raise RuntimeError("cudasim.take_faults: no log is open; call it inside `with logging_faults()`")
    return Counter(_logs[-1].read().splitlines())

"""Lets one thread at a time run a fitted forward, or a part of its backward.

Capture and tracing change settings that belong to the whole process, so threads take turns.
"""

import contextlib
import threading
import time
import warnings
from collections.abc import Iterator

from tightfit import _torch

_LOOK_SECONDS, _PATIENCE_SECONDS = 0.25, 600
_changed = threading.Condition()
# Nested turns: the thread that ran the forward, and the one that runs now.
_holders: list[tuple[int, int]] = []


@contextlib.contextmanager
def turn_of(owner: int) -> Iterator[None]:
    """`owner` is the thread that ran the forward. On a GPU another one runs the backward, while it waits."""
    ours = owner, threading.get_ident()
    with _changed:
        began, parked = time.monotonic(), None
        while _holders and not any(thread in ours for holder in _holders for thread in holder):
            if _changed.wait(_LOOK_SECONDS):
                continue
            # A GPU has one thread for all backwards. If this is it, the holders may be waiting for us.
            before, parked = parked, [_torch.call_of_engine(running) for _, running in _holders]
            if owner != ours[1] and all(parked) and parked == before:
                break
            if time.monotonic() - began > _PATIENCE_SECONDS:
                began = time.monotonic()
                warnings.warn(
                    "fit: this thread is waiting for a fitted call on another thread, since they take "
                    "turns; a forward that waits for another thread's forward will never end",
                    stacklevel=1,
                )
        before = parked = None  # frames hold their tensors
        _holders.append(ours)
    try:
        yield
    finally:
        with _changed:
            _holders.remove(ours)
            _changed.notify_all()

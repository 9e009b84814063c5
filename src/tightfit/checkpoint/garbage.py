"""Keep Python's cycle collector out of the steps that only describe tensors."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Describing makes many small objects and no cycles, so collecting meanwhile only doubles its time.

    Never hold this while data moves: storage clients do leave their buffers in cycles.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

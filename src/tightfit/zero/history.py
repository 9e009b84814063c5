"""Noticing that ranks no longer hold shares of the same gradient.

Once a backward is averaged, every rank's shards contain every rank's contribution. A rank that then clears
or scales its `.grad` alone changes its own shards only, and nothing can undo that. So each rank keeps, for
each gradient, a digest of what has been done to it since it was cleared. Ranks compare them before a step.
"""

import zlib

from torch import Tensor

CLEARED = 0


def after_reduction(history: int) -> int:
    return _extend(history, "reduced")


def after_scaling(history: int, value: Tensor | float, divides: bool) -> int:
    """A factor on an accelerator is not read, since the host would have to wait for it."""
    if history == CLEARED:  # all that there is to scale is this rank's own
        return history
    if isinstance(value, Tensor) and not value.is_cpu:
        return _extend(history, "scaled")
    factor = value.item() if isinstance(value, Tensor) else value
    if divides:
        factor = 1 / factor if factor else float("inf")
    return history if factor == 1 else _extend(history, f"scaled by {factor:.5e}")


def _extend(history: int, event: str) -> int:
    return zlib.crc32(event.encode(), history) or CLEARED + 1


def refuse_diverged(name: str) -> RuntimeError:
    return RuntimeError(
        f"shard: the ranks disagree about the gradient of {name}, so no weight was changed. Some ranks "
        "cleared, replaced or scaled it after it had been averaged (zero_grad after a NaN or a failed "
        "backward, say), and others did not. Call zero_grad on every rank to go on. For one rank to discard "
        "a backward alone, run the step's backwards under optimizer.no_sync()"
    )

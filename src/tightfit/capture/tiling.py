"""Finds a wide projection and its loss, which can run a few rows at a time."""

from collections.abc import Sequence

from tightfit.capture.ops import Op


def loss_heads(ops: Sequence[Op], outputs: Sequence[Op]) -> list[tuple[int, int]]:
    return []

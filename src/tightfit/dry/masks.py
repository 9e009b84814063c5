"""Classifies an attention mask that is fake, by computing some of its rows from the real inputs.

A whole mask is quadratic in the length. Its last operations are element-wise, so they can run on a sample.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tightfit import _torch
from tightfit.capture import masks
from tightfit.capture.interpreter import Interpreter
from tightfit.capture.ops import Op

_MOST_SEQUENCES = 16
_MOST_ROWS = 64  # of each, evenly spaced, with the first and the last


def sampled_kind(mask: Tensor, recipe: masks.Recipe, real: Callable[[Tensor], Tensor]) -> masks.MaskKind:
    """`real` gives the values of one of the graph's inputs."""
    sampler = _Sampler(mask, recipe, real)
    lower = torch.arange(mask.shape[-1], device=mask.device) <= sampler.rows[:, None]
    facts = masks.compared(sampler.value_of(recipe.op, sampled=True), lower)
    return masks.kind_from(facts.tolist(), mask.shape)


class _Sampler:
    """Computes a mask's operations on demand: whole, or on the sampled rows only."""

    def __init__(self, mask: Tensor, recipe: masks.Recipe, real: Callable[[Tensor], Tensor]) -> None:
        self._shape, self._recipe, self._real = mask.shape, recipe, real
        count = mask.shape[-2]
        self.rows = torch.linspace(0, count - 1, min(count, _MOST_ROWS), device=mask.device).round().long()
        self._known: dict[tuple[Op, bool], Any] = {}

    def value_of(self, op: Op, sampled: bool) -> Any:
        if (op, sampled) not in self._known:
            self._known[op, sampled] = self._compute(op, sampled)
        return self._known[op, sampled]

    def _compute(self, op: Op, sampled: bool) -> Any:
        if sampled and op.target == "expand":
            return self.value_of(op.args[0], True)
        if sampled and not op.elementwise:
            return self._cut(self.value_of(op, False))
        if op.target is None:
            given = self._recipe.given[op]
            return self._real(given) if isinstance(given, _torch.FakeTensor) else given
        reads = {read: self.value_of(read, sampled) for read in op.reads}
        return Interpreter(reads, self._recipe.sizes, op.mode).result_of(op)

    def _cut(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.ndim < 2:
            return value
        value = value[:_MOST_SEQUENCES] if value.ndim == len(self._shape) > 2 else value
        return value[..., self.rows, :] if value.shape[-2] == self._shape[-2] else value

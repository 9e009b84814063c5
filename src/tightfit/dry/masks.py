"""Classifies an attention mask that is fake, by computing some of its rows from the real inputs.

A whole mask is quadratic in the length. Its last operations are element-wise, so they can run on a sample.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tightfit import _torch
from tightfit._torch.symbols import evaluate
from tightfit.capture import masks
from tightfit.capture.ops import Op, Scalar, call, substituted

_MOST_SEQUENCES = 16
_MOST_ROWS = 64  # of each, evenly spaced, with the first and the last


def sampled_kind(mask: Tensor, recipe: masks.Recipe, real: Callable[[Tensor], Tensor]) -> masks.Kind:
    """`real` gives the values of one of the graph's inputs."""
    sampler = _Sampler(mask, recipe, real)
    lower = torch.arange(mask.shape[-1], device=mask.device) <= sampler.rows[:, None]
    facts = masks.compared(sampler.value_of(recipe.op, sampled=True), lower)
    return masks.kind_from(facts.tolist(), mask.shape)


class _Sampler:
    def __init__(self, mask: Tensor, recipe: masks.Recipe, real: Callable[[Tensor], Tensor]) -> None:
        self._shape, self._recipe, self._real = mask.shape, recipe, real
        count = mask.shape[-2]
        self.rows = torch.linspace(0, count - 1, min(count, _MOST_ROWS), device=mask.device).round().long()
        self._known: dict[tuple[Op, bool], Any] = {}

    def value_of(self, item: Any, sampled: bool) -> Any:
        if isinstance(item, Scalar):
            return evaluate(item.expression, self._recipe.sizes)
        if not isinstance(item, Op):
            return item
        if (item, sampled) not in self._known:
            self._known[item, sampled] = self._compute(item, sampled)
        return self._known[item, sampled]

    def _compute(self, op: Op, sampled: bool) -> Any:
        if sampled and op.target == "expand":
            return self.value_of(op.args[0], True)
        if sampled and not op.elementwise:
            return self._cut(self.value_of(op, False))
        if op.target is None:
            given = self._recipe.given[op]
            return self._real(given) if isinstance(given, _torch.FakeTensor) else given
        return call(op.target, *substituted((op.args, op.kwargs), lambda item: self.value_of(item, sampled)))

    def _cut(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.ndim < 2:
            return value
        value = value[:_MOST_SEQUENCES] if value.ndim == len(self._shape) > 2 else value
        return value[..., self.rows, :] if value.shape[-2] == self._shape[-2] else value

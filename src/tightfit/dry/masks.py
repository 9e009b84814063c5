"""Classifies an attention mask that is fake, by computing some of its rows from the real inputs.

A whole mask is quadratic in the length. Its last operations are element-wise, so they can run on a sample.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tightfit import _torch
from tightfit.capture import masks
from tightfit.capture.ops import Op, Scalar, call, substituted

_MOST_ROWS = 64  # of the first sequence, evenly spaced, with the first and the last


def sampled_kind(mask: Tensor, recipe: masks.Recipe, real: Callable[[Tensor], Tensor]) -> masks.Kind:
    """`real` gives the values of one of the graph's inputs."""
    count, columns = mask.shape[-2:]
    rows = torch.linspace(0, count - 1, min(count, _MOST_ROWS), device=mask.device).round().long()
    known: dict[tuple[Op, bool], Any] = {}

    def cut(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.ndim < 2:
            return value
        value = value[:1] if value.ndim == mask.ndim > 2 else value
        return value[..., rows, :] if value.shape[-2] == count else value

    def value_of(item: Any, sampled: bool) -> Any:
        if isinstance(item, Scalar):
            return _torch.evaluate(item.expression, recipe.sizes)
        if not isinstance(item, Op):
            return item
        if (item, sampled) not in known:
            known[item, sampled] = compute(item, sampled)
        return known[item, sampled]

    def compute(op: Op, sampled: bool) -> Any:
        if sampled and op.target == "expand":
            return value_of(op.args[0], True)
        if sampled and not op.elementwise:
            return cut(value_of(op, False))
        if op.target is None:
            given = recipe.given[op]
            return real(given) if isinstance(given, _torch.FakeTensor) else given
        return call(op.target, *substituted((op.args, op.kwargs), lambda item: value_of(item, sampled)))

    lower = torch.arange(columns, device=mask.device) <= rows[:, None]
    sample, lower = torch.broadcast_tensors(value_of(recipe.op, True), lower)
    return masks.kind_from(masks.facts_of(sample, lower).tolist(), mask.shape)

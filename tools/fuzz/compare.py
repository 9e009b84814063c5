"""Finds the first difference between a log and eager's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fuzz.prelude import Log

_FREE_ULPS = 16  # an error this small needs no excuse, in fp32 and fp64
_NOISE_FACTOR = 4


def first_difference(actual: Log, expected: Log, jittered: Callable[[], list[Log]]) -> str | None:
    """`actual` may stop short. `jittered` is slow, and is called only for a tensor that is well off."""
    others = functools.cache(lambda: [list(_flat(log)) for log in jittered()])
    for position, ((name, ours), (their_name, theirs)) in enumerate(
        zip(_flat(actual), _flat(expected), strict=False)
    ):
        if name != their_name:
            return f"{name}: logged where eager logs {their_name}"
        if _summary(ours) != _summary(theirs):
            return f"{name}: {_summary(ours)} where eager has {_summary(theirs)}"
        if not isinstance(theirs, Tensor) or torch.equal(ours, theirs):
            continue
        if not theirs.is_floating_point():
            return f"{name}: {int((ours != theirs).sum())} of {theirs.numel()} elements differ"
        error, size = _distance(ours, theirs), theirs.double().norm().item()
        allowed = size * min(_FREE_ULPS * torch.finfo(theirs.dtype).eps, 1e-5)
        if not error <= allowed:
            peers = [log[position][1] for log in others() if position < len(log)]
            noise = [_distance(peer, theirs) for peer in peers if _summary(peer) == _summary(theirs)]
            allowed += _NOISE_FACTOR * max(noise, default=0)
        if not error <= allowed:
            return f"{name}: off by {error:.3g} in a norm of {size:.3g}; rounding explains {allowed:.3g}"
    return None


def _flat(log: Log) -> Iterator[tuple[str, Any]]:
    for name, value in log:
        if isinstance(value, list) and any(isinstance(item, (Tensor, list)) for item in value):
            yield f"len({name})", len(value)
            yield from _flat([(f"{name}[{index}]", item) for index, item in enumerate(value)])
        else:
            yield name, value


def _summary(value: Any) -> str:
    """All that must be exactly equal, which includes a number's type."""
    return f"a {value.dtype} tensor {list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _distance(first: Tensor, second: Tensor) -> float:
    return (first.double() - second.double()).norm().item()

"""What is known about the wrapped optimizer: how its work may be cut, and what state it will make."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, optim

from tightfit._torch import step_without_hooks
from tightfit.zero.blockwise import BlockwiseForecast, is_blockwise
from tightfit.zero.family import Family

_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.Adagrad,
    optim.Adadelta,
    optim.RMSprop,
    optim.Rprop,
    optim.ASGD,
)
_MATRIXWISE = (optim.Muon, optim.Adafactor)
_REFUSED = {
    optim.LBFGS: "searches along all parameters at once",
    optim.SparseAdam: "needs sparse gradients",
}
_LAYOUTS = ("auto", "whole", "ordered", "slices")


@dataclass(frozen=True)
class Kind:
    """How the wrapped optimizer's work may be divided among ranks and buckets."""

    layout: str
    known: bool  # one of torch's own classes; a subclass may have changed anything

    @property
    def by_bucket(self) -> bool:
        """Whether `step` may be called once a bucket. An unknown optimizer might count the calls."""
        return self.known or self.layout == "slices"


def classify(optimizer: optim.Optimizer, layout: str, staged: bool) -> Kind:
    """Resolve `layout` for this optimizer, or refuse the two. `staged` state visits the device by bucket."""
    name = type(optimizer).__name__
    if layout not in _LAYOUTS:
        raise ValueError(f"shard: layout={layout!r} is not one of {', '.join(map(repr, _LAYOUTS))}")
    members = Family(optimizer).members.values()
    for member, (refused, reason) in product(members, _REFUSED.items()):
        if isinstance(member, refused):
            raise TypeError(f"shard: {type(member).__name__} {reason}, so its state cannot be sharded")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("shard: a step across ranks has no autograd graph; pass differentiable=False")
    # By name, so that other libraries' versions of the two are refused as well.
    bases = [base.__name__ for member in members for base in type(member).__mro__]
    if layout == "slices" and any(kind.__name__ in base for kind in _MATRIXWISE for base in bases):
        raise ValueError(
            f'shard: {name} works on whole matrices, so layout="slices" would change its updates; '
            'pass layout="whole"'
        )
    if layout == "auto":
        layout = "slices" if type(optimizer) in _ELEMENTWISE else "whole"
    kind = Kind(layout, type(optimizer) in _ELEMENTWISE + _MATRIXWISE)
    if staged and not kind.by_bucket:
        raise ValueError(
            f"shard: state_device needs {name} to step one bucket at a time, which is not known to be safe; "
            'if it is element-wise, say so with layout="slices"'
        )
    return kind


class StateForecast:
    """Foresees the state of torch's optimizers by stepping a copy on a tiny parameter."""

    def __init__(self, optimizer: optim.Optimizer, kind: Kind) -> None:
        self._optimizer, self._kind = optimizer, kind
        self._shapes: dict[tuple[Any, ...], list[torch.Size]] = {}
        self._blockwise = BlockwiseForecast(optimizer) if is_blockwise(optimizer) else None

    def elements(self, group: dict[str, Any], shape: tuple[int, ...]) -> int:
        """Return how many elements of state, scalars aside, a parameter of `shape` in `group` will get.

        State in fewer bits counts as the fp32 elements that would take as much room.
        """
        if self._blockwise is not None:
            return math.ceil(self._blockwise.unshared_bytes(group, shape) / torch.float32.itemsize)
        if not self._kind.known:
            return 2 * math.prod(shape)  # as Adam, until the first step shows otherwise
        # Each axis of the probe has length 2, so a length of 1 is an axis that the state averages over.
        return sum(
            math.prod(size for size, probed in zip(shape, state, strict=True) if probed == 2)
            for state in self._state_shapes(group, len(shape))
            if state
        )

    def scalars(self, group: dict[str, Any], ndim: int) -> int:
        """Return how many tensors without axes, such as a count of steps, such a parameter will get."""
        return self._state_shapes(group, ndim).count(torch.Size()) if self._kind.known else 1

    def _state_shapes(self, group: dict[str, Any], ndim: int) -> list[torch.Size]:
        key = (ndim, *(bool(group.get(name)) for name in ("momentum", "amsgrad", "centered")))
        if key not in self._shapes:
            self._shapes[key] = self._probe(group, ndim)
        return self._shapes[key]

    def _probe(self, group: dict[str, Any], ndim: int) -> list[torch.Size]:
        param = torch.ones([2] * ndim, device="cpu", dtype=torch.float32)
        param.grad = torch.ones_like(param)
        plain = {"lr": 0.1, "fused": None, "foreach": False, "capturable": False, "betas": (0.9, 0.9)}
        twin = type(self._optimizer)([param])  # type: ignore[call-arg]
        twin.param_groups[0].update({**group, **plain, "params": [param]})
        step_without_hooks(twin)
        return [value.shape for value in twin.state[param].values() if isinstance(value, Tensor)]

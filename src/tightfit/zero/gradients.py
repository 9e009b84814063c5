"""What `.grad` holds when a gradient is spread over ranks, and how to read either kind.

A parameter's `.grad` is the only owner of its gradient, so `model.zero_grad()` frees it like any other.
It is a plain tensor when this rank has all of it (one process, or stage 1), and otherwise a
`ShardedGradient`, which can be zeroed and scaled and refuses everything else.

Two readers of `.grad.dtype` want different answers. GradScaler refuses fp16, and Dynamo stops capturing
at a parameter whose gradient has another dtype. So both classes here give Dynamo the parameter's.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from tightfit._torch import (
    FOREACH_DIV,
    FOREACH_MUL,
    FOREACH_ZERO,
    NO_TORCH_FUNCTION,
    UNSCALE_AND_CHECK,
    as_subclass,
    is_tracing,
    keep_out_of_graphs,
    tree_leaves,
    version,
    without_elements,
)
from tightfit.zero.history import CLEARED, after_scaling
from tightfit.zero.partition import Part, working_dtype

aten = torch.ops.aten
_ZEROING = (aten.zero_, FOREACH_ZERO)
_SCALING: dict[Any, Callable[..., Tensor]] = {
    aten.mul_: Tensor.mul_,
    aten.div_: Tensor.div_,
    FOREACH_MUL: Tensor.mul_,
    FOREACH_DIV: Tensor.div_,
}
_AVERAGED = "_tightfit_averaged"


class Keeper(Protocol):
    """The reducer, as a `ShardedGradient` sees it."""

    def finish_backward(self) -> None: ...

    def unscale(self, gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None: ...


@dataclass(eq=False)
class Holding:
    """This rank's hold on one gradient: the true one is `shards`, plus the mean of all ranks' `local`."""

    keeper: Callable[[], Keeper | None]
    param: Callable[[], Tensor | None]
    local: Tensor | None = None
    shards: dict[Part, Tensor] = field(default_factory=dict)
    used: bool = False  # this rank contributed since the gradient was last set to None
    history: int = CLEARED


@dataclass(frozen=True)
class Averaged:
    """The mark on a stage 1 `.grad` that is whole and averaged. Only the user's edits raise its version."""

    exact: dict[Part, Tensor]  # this rank's parts before they were rounded, if they were
    history: int


class ShardedGradient(Tensor):
    """Stands in `.grad` for a gradient that no rank has whole. It has a shape but no elements."""

    holding: Holding
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, like: Tensor, holding: Holding) -> "ShardedGradient":
        self = without_elements(cls, like.shape, _true_dtype(like), like.device)
        self.holding = holding
        return self

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return _true_dtype(self) if is_tracing() else shown_dtype(_true_dtype(self))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGradient(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operator, (target, *rest) = func.overloadpacket, args
        targets = tree_leaves(target)
        keepers = {each.holding.keeper() for each in targets if isinstance(each, cls)} - {None}
        if operator in (aten.detach, aten.alias):
            return cls(target, target.holding)
        if operator is UNSCALE_AND_CHECK and len(keepers) == 1:
            return keepers.pop().unscale(targets, *rest)  # type: ignore[union-attr]
        if operator in _ZEROING or (operator in _SCALING and _is_scalar(rest[0]) and not kwargs):
            for each in _finished(targets, keepers):
                _change(each, _SCALING.get(operator), *rest)
            return target if isinstance(target, Tensor) else None
        raise RuntimeError(
            f"this gradient is sharded across ranks by tightfit.shard, so {operator} cannot use it. "
            "To clip, call optimizer.clip_grad_norm_(max_norm) or pass max_grad_norm to shard; to step, use "
            "the optimizer that shard returned; to have whole gradients after backward, pass stage=1"
        )


def _finished(targets: list[Tensor], keepers: set[Any]) -> list[Tensor]:
    """Finish a backward that failed, and return the gradients that then stand for `targets`."""
    params = [each.holding.param() if isinstance(each, ShardedGradient) else None for each in targets]
    current = [
        param if param is not None and holding_of(param) is getattr(each, "holding", None) else None
        for each, param in zip(targets, params, strict=True)
    ]
    for keeper in keepers:
        keeper.finish_backward()
    gradients = [each if param is None else param.grad for each, param in zip(targets, current, strict=True)]
    return [gradient for gradient in gradients if gradient is not None]


def _change(gradient: Tensor, scale: Callable[..., Tensor] | None, *value: Any) -> None:
    """Scale `gradient` by `value`, or else zero it."""
    for tensor in tensors_in(gradient):
        (scale or Tensor.zero_)(tensor, *value)
        # Below autograd, where this runs, no write counts by itself.
        torch.autograd.graph.increment_version(tensor)
    if isinstance(gradient, ShardedGradient):
        holding = gradient.holding
        divides = scale is Tensor.div_
        holding.history = after_scaling(holding.history, value[0], divides) if scale else CLEARED


class WideGradient(Tensor):
    """The fp32 `.grad` of a half-precision parameter. To all but Dynamo it is an ordinary tensor."""

    narrow_dtype: torch.dtype
    __torch_function__ = NO_TORCH_FUNCTION

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.narrow_dtype if is_tracing() else _true_dtype(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def shown_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of an averaged `.grad`, for a parameter of `dtype`."""
    return torch.float32 if dtype == torch.float16 else dtype


def assign(param: Tensor, gradient: Tensor) -> None:
    """Make `gradient` the `.grad` of `param`, even if its dtype is wider."""
    if gradient.dtype == param.dtype:
        param.grad = gradient
        return
    keep_out_of_graphs(WideGradient)
    # Autograd checks the dtype on assignment, but not on a later change of `.data`.
    wide = as_subclass(WideGradient, gradient.new_empty((), dtype=param.dtype).expand(param.shape))
    wide.narrow_dtype, param.grad = param.dtype, wide
    wide.data = gradient


def _true_dtype(tensor: Tensor) -> torch.dtype:
    return Tensor.dtype.__get__(tensor)  # type: ignore[attr-defined]


def _is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and not isinstance(value, ShardedGradient)
    return isinstance(value, int | float)


def holding_of(param: Tensor) -> Holding | None:
    gradient = param.grad
    return gradient.holding if isinstance(gradient, ShardedGradient) else None


def averaged(gradient: Tensor | None) -> Averaged | None:
    return getattr(gradient, _AVERAGED, None)


def publish(param: Tensor, whole: Tensor, mark: Averaged) -> None:
    """Make `whole` the averaged `.grad` of `param`. Writes through `whole` itself do not count as edits."""
    assign(param, whole.data)
    setattr(param.grad, _AVERAGED, mark)


def history_of(param: Tensor) -> int:
    record = holding_of(param) or averaged(param.grad)
    return CLEARED if record is None else record.history


def edits_of(param: Tensor) -> int:
    """Return how often a whole, averaged gradient has been changed in place."""
    return version(param.grad) if param.grad is not None and averaged(param.grad) else 0


def unreduced(param: Tensor) -> Tensor | None:
    """Return the gradient that this rank has computed, or was assigned, and has not sent yet."""
    gradient = param.grad
    if isinstance(gradient, ShardedGradient):
        return gradient.holding.local
    return None if averaged(gradient) else gradient


def take_over(param: Tensor, parts: list[Part], keeper: Keeper) -> Holding:
    """Make `param.grad` a `ShardedGradient` of the same value. `parts` are those that this rank owns."""
    holding = holding_of(param)
    if holding is None:
        holding = Holding(
            weakref.ref(keeper), weakref.ref(param), unreduced(param), used=param.grad is not None
        )
        if mark := averaged(param.grad):
            holding.shards = {part: read(part).clone() for part in parts}
            # An edit between backwards is taken for zero_grad, which a rank may call any number of times.
            holding.history = CLEARED if edits_of(param) else mark.history
        param.grad = ShardedGradient(param, holding)
    return holding


def tensors_in(gradient: Tensor | None) -> list[Tensor]:
    """Return the tensors on this rank that must all be scaled in order to scale `gradient`."""
    if gradient is None:
        return []
    if isinstance(gradient, ShardedGradient):
        holding = gradient.holding
        return [*holding.shards.values(), *([] if holding.local is None else [holding.local])]
    mark = averaged(gradient)
    return [gradient, *(mark.exact.values() if mark else ())]


def read(part: Part) -> Tensor:
    """Return an owned part of an averaged gradient, flat and in the working dtype."""
    gradient = part.param.grad
    dtype = working_dtype(part.param.dtype)
    if isinstance(gradient, ShardedGradient):
        found = gradient.holding.shards.get(part)
    elif gradient is None:
        found = None
    else:
        rounded = part.of(gradient.data).contiguous()
        exact = mark.exact.get(part) if (mark := averaged(gradient)) else None
        found = rounded.to(dtype) if exact is None else follow_(exact, rounded)
    return part.param.new_zeros(part.size, dtype=dtype) if found is None else found


def write(part: Part, values: Tensor) -> None:
    """Make what `read` returned, and has since been changed, the part's gradient, if it was a copy."""
    gradient = part.param.grad
    if gradient is not None and not isinstance(gradient, ShardedGradient) and gradient.is_contiguous():
        target = part.of(gradient.data)
        if target.data_ptr() != values.data_ptr():
            target.copy_(values.flatten())


def placeholder(part: Part, holding: Holding) -> Tensor:
    """Return a `ShardedGradient` in the shape and dtype in which the wrapped optimizer sees `part`."""
    like = part.param.new_empty((), dtype=working_dtype(part.param.dtype)).expand(part.shape)
    return ShardedGradient(like, holding)


def follow_(exact: Tensor, rounded: Tensor) -> Tensor:
    """Where `rounded` is no longer the rounding of `exact`, someone has changed it: take their value.

    Comparing values sees writes through `.data` too, which no version counter does.
    """
    return torch.where(exact.to(rounded.dtype) == rounded, exact, rounded, out=exact)


def refuse_sparse(name: str) -> RuntimeError:
    return RuntimeError(
        f"shard: {name} has a sparse gradient, which cannot be sharded, so no weight was changed; "
        "build its layer with sparse=False"
    )

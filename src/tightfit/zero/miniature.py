"""A copy of an optimizer over tiny parameters, with made-up gradients that are the same for every copy."""

import copy
from collections import OrderedDict
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tightfit._torch import is_hook_table
from tightfit.zero.family import Family
from tightfit.zero.partition import Bucket, Bundle, Part, working_dtype

_LONGEST_AXIS = 6


class Miniature:
    """A copy of the optimizer on tiny parameters, for trial steps.

    The gradients of the `poisoned` parameters are NaN. With `widen`, half-precision parameters become
    fp32, as their master weights would be.
    """

    def __init__(
        self, family: Family, device: torch.device, poisoned: Container[Tensor], widen: bool
    ) -> None:
        self._generator, self._device = torch.Generator().manual_seed(0), device
        self._poisoned, self._evaluations = poisoned, 0
        self.params: dict[Tensor, Tensor] = {}  # the copy of each parameter that can have a gradient
        for param in (param for group in family.outer.param_groups for param in group["params"]):
            if param.numel() and (param.is_floating_point() or param.is_complex()):
                # Small, so that the first tiny steps of a learning-rate-free optimizer are not rounded away.
                tiny = (self._draw(param) / 64).to(working_dtype(param.dtype) if widen else param.dtype)
                self.params[param] = nn.Parameter(tiny, param.requires_grad)
                vars(self.params[param]).update(vars(param))
        # Gradients differ widely in size and steadiness, or any share would look like the whole.
        self._trends = {p: self._draw(p) * 4.0 ** (n % 5 - 2) for n, p in enumerate(self.params)}
        self._noise: dict[Tensor, Tensor] = {}
        self.optimizer = self._copy(family)

    def _draw(self, param: Tensor) -> Tensor:
        values = torch.randn(_crop(param).shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self._device, param.dtype)

    def _copy(self, family: Family) -> torch.optim.Optimizer:
        """`deepcopy` would drop an optimizer's own attributes, and copy its tensors at full size."""
        memo: dict[int, Any] = {id(param): tiny for param, tiny in self.params.items()}
        members = list(family.members.values())
        memo |= {id(member): object.__new__(type(member)) for member in members}
        for state in family.states().values():
            for param in self.params.keys() & state.keys():
                memo[id(state[param])] = self._state(param, state[param], memo)
        shapes = {param.shape for param in self.params}
        # An instance's own `step` is a scheduler's wrapper, which would step the original.
        attributes = [{name: v for name, v in vars(each).items() if name != "step"} for each in members]
        for value in _contents(attributes, set(memo)):
            if isinstance(value, dist.ProcessGroup):
                memo[id(value)] = value
            elif isinstance(value, Tensor) and (value.shape in shapes or isinstance(value, nn.Parameter)):
                memo[id(value)] = _crop(value).clone()
        for member, own in zip(members, attributes, strict=True):
            for name, value in own.items():
                vars(memo[id(member)])[name] = (
                    OrderedDict() if is_hook_table(name) else copy.deepcopy(value, memo)
                )
        twin = memo[id(family.outer)]
        for group in Family(twin).groups():
            if isinstance(group.get("lr"), float | int) and "initial_lr" in group:
                group["lr"] = group["initial_lr"]  # a warm-up starts at nothing
        return twin

    def _state(self, param: Tensor, state: Any, memo: dict[int, Any]) -> Any:
        tensors = [value for value in _contents(state, set()) if isinstance(value, Tensor) and value.ndim]
        if any(tensor.shape != param.shape for tensor in tensors):
            return {}  # it fits no other shape, so the copy starts afresh
        for tensor in tensors:
            dtype = self.params[param].dtype if tensor.dtype == param.dtype else tensor.dtype
            memo.setdefault(id(tensor), _crop(tensor).to(dtype, copy=True))
        return copy.deepcopy(state, memo)

    def advance(self) -> None:
        """Move on to the next batch, and compute its gradients."""
        self._noise = {param: self._draw(param) * (n % 3) for n, param in enumerate(self.params)}
        self.evaluate()

    @torch.no_grad()
    def evaluate(self) -> Tensor:
        """The closure. A gradient depends on its own parameter's weights, and on no other's."""
        for number, (param, tiny) in enumerate(self.params.items()):
            if tiny.requires_grad:
                pull = (tiny.to(param.dtype) * 4 ** (1 + number % 4)).tanh()
                gradient = (self._trends[param] + self._noise[param] + 4 * pull).to(tiny.dtype)
                tiny.grad = gradient * torch.nan if param in self._poisoned else gradient
        self._evaluations += 1
        return torch.full((), 1 / self._evaluations, device=self._device)

    def cut(self, bundles: Sequence[Bundle], rank: int) -> list[Bundle]:
        """Return `rank`'s parts of `bundles` to scale, as those of a lone rank."""

        def scaled(parts: Sequence[Part]) -> Iterator[Part]:
            for part in parts:
                tiny = self.params[part.param]
                start, stop = (at * tiny.numel() // part.param.numel() for at in (part.start, part.stop))
                if start < stop:
                    yield Part(tiny, start, stop)

        return [
            Bundle(
                tuple(self.params[param] for param in bundle.params),
                tuple(
                    Bucket(bucket.dtype, (tuple(scaled(bucket.parts[rank])),)) for bucket in bundle.buckets
                ),
            )
            for bundle in bundles
        ]


def _crop(tensor: Tensor) -> Tensor:
    return tensor.detach()[(slice(_LONGEST_AXIS),) * tensor.ndim]


def _contents(value: object, seen: set[int]) -> Iterator[object]:
    """Yield all that is in nested containers and modules, apart from what has its id in `seen`."""
    if id(value) in seen:
        return
    seen.add(id(value))
    yield value
    inside = vars(value) if isinstance(value, nn.Module) else value
    if isinstance(inside, dict | list | tuple | set):
        for item in inside.values() if isinstance(inside, dict) else inside:
            yield from _contents(item, seen)

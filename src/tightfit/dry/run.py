"""A fitted model whose tensors are fake."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tightfit import _torch
from tightfit.capture import masks
from tightfit.device.backends import backend_of
from tightfit.device.tiers import Tier
from tightfit.dry.machine import Machine
from tightfit.dry.masks import sampled_kind
from tightfit.dry.variants import HollowLibrary
from tightfit.memory.budget import Budget
from tightfit.memory.limits import DeviceLimit, Staged
from tightfit.memory.model import ModelMemory
from tightfit.planner.plan import Plan
from tightfit.runtime.fitted import Fitted
from tightfit.runtime.frontend import Frontend, Invocation
from tightfit.runtime.options import Options

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_LEAST = Budget(1 << 52, least=True)  # however little this machine has free


class _Unknown(Exception):
    """A fake tensor has no real twin."""


def make_fake(model: nn.Module, device: torch.device) -> _torch.FakeTensorMode:
    """Replace all of `model`'s tensors by fake ones on `device`. Tied weights stay tied."""
    mode = _torch.FakeTensorMode(allow_non_fake_inputs=True)
    twins: dict[Tensor, Tensor] = {}
    for module in model.modules():
        tensors = {
            **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
            **dict(module.named_buffers(recurse=False, remove_duplicate=False)),
            **{name: value for name, value in vars(module).items() if isinstance(value, Tensor)},
        }
        for name, tensor in tensors.items():
            if tensor not in twins:
                twins[tensor] = _twin(tensor, device, mode)
            setattr(module, name, twins[tensor])
    return mode


def _twin(tensor: Tensor, device: torch.device, mode: _torch.FakeTensorMode) -> Tensor:
    with mode:
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(twin, tensor.requires_grad)
        return twin.requires_grad_(tensor.requires_grad)


class _GivenLimit(DeviceLimit):
    """It takes the budget as given, and stands in for what a real step would measure."""

    def budget_bytes(self, budget: Budget, in_use_bytes: int, pressed: bool = False) -> int:
        assert budget.nbytes is not None
        return budget.nbytes

    def margin_bytes(self, weight_bytes: int, unseen_bytes: int) -> int:
        return self.backend.margin.bytes_for(weight_bytes) + self.backend.margin.workspace_bytes


class _GivenMemory(ModelMemory):
    """It answers for the machine that the plan is for."""

    def __init__(self, model: nn.Module, options: Options, machine: Machine) -> None:
        super().__init__(model, options.offload, options.host_budget)
        self._tier, self._limit = machine.tier(options.offload), _GivenLimit(backend_of(machine.device))
        self._host_bytes = options.host_budget.nbytes

    def tier(self, device: torch.device) -> Tier | None:
        return self._tier

    def limit(self, device: torch.device) -> DeviceLimit:
        return self._limit

    def offload_bytes(self, staged: Staged, tier: Tier) -> int | None:
        return self._host_bytes


class DryRun(Fitted):
    """It can only be asked for plans. Its budgets are numbers of bytes, the least reachable, or no host's."""

    fake_mode: _torch.FakeTensorMode

    def __init__(
        self, model: nn.Module, mode: _torch.FakeTensorMode, options: Options, machine: Machine
    ) -> None:
        memory = _GivenMemory(model, options, machine)
        super().__init__(options, memory, HollowLibrary(options.compile, machine, mode))
        self._forward, self._frontend = model.forward, Frontend(self)
        self.fake_mode, self._asked = mode, options
        self._machine = machine
        self._real: dict[int, Callable[[], Tensor]] = {}  # by the id of each fake input

    def plan(self, batch: Callable[[], Arguments], leanest: bool = False) -> Plan:
        """As `plan_for`. `batch` uses the default device, which is `meta` unless a mask needs values.

        Raises:
            BudgetError: If no plan fits. With `leanest`, or a budget of "min", there is always one.
        """
        least = leanest or self._asked.budget.least
        self.options = replace(self._asked, budget=_LEAST) if least else self._asked
        with torch.device("meta"):
            described = batch()
        twin = functools.cache(lambda tensor: _twin(tensor, self._machine.tensor_device, self.fake_mode))
        args, kwargs = _torch.tree_map_only(Tensor, twin, described)
        values = functools.cache(lambda: _torch.tree_leaves(batch()))
        self._real = {
            id(leaf): functools.partial(lambda position: values()[position], position)
            for position, leaf in enumerate(_torch.tree_leaves((args, kwargs)))
        }
        with self.fake_mode, torch.enable_grad():
            return self._frontend.foresee(Invocation(self._forward, args, kwargs))

    def prepare(self, device: torch.device) -> None:
        """Nothing runs on the device."""

    def kinds_of(
        self, found: Sequence[Tensor], recipes: Sequence[masks.Recipe]
    ) -> tuple[masks.MaskKind, ...]:
        # For the memory that a real step takes here.
        torch.stack([masks.facts_of(mask) for mask in found])
        return tuple(map(self._kind_of, found, recipes))

    def _kind_of(self, mask: Tensor, recipe: masks.Recipe) -> masks.MaskKind:
        try:
            with _torch.without_dispatch_modes():
                return sampled_kind(mask, recipe, self._values_of)
        except _Unknown:
            mask_name = f"the attention mask at {recipe.op.where}" if recipe.op.where else "an attention mask"
            warnings.warn(
                f"{mask_name} depends on values that only a real step has, so the plan is for a dense mask",
                stacklevel=1,
            )
            return masks.MaskKind.OTHER

    def _values_of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._real:
            raise _Unknown
        return self._real[id(tensor)]().to(tensor.device)

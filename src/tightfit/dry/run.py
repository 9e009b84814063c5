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
from tightfit.device.backend import Backend
from tightfit.device.backends import backend_of
from tightfit.device.tiers import Tier
from tightfit.dry.machine import Machine
from tightfit.dry.masks import sampled_kind
from tightfit.dry.recipes import TooLarge, Unknown
from tightfit.dry.twins import Twins
from tightfit.dry.values import Assumption, ValueMode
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


class _GivenLimit(DeviceLimit):
    """It takes the budget as given, and stands in for what a real step would measure."""

    def __init__(self, backend: Backend, pressed_bytes: int | None) -> None:
        super().__init__(backend)
        self._pressed_bytes = pressed_bytes or 0

    def budget_bytes(self, budget: Budget, in_use_bytes: int, pressed: bool = False) -> int:
        assert budget.nbytes is not None
        return max(budget.nbytes, self._pressed_bytes) if pressed else budget.nbytes

    def margin_bytes(self, weight_bytes: int, unseen_bytes: int) -> int:
        return self.backend.margin.bytes_for(weight_bytes) + self.backend.margin.workspace_bytes


class _GivenMemory(ModelMemory):
    """It answers for the machine that the plan is for."""

    def __init__(
        self, model: nn.Module, options: Options, machine: Machine, pressed_bytes: int | None
    ) -> None:
        super().__init__(model, options.offload, options.host_budget)
        self._tier = machine.tier(options.offload)
        self._limit = _GivenLimit(backend_of(machine.device), pressed_bytes)
        self._host_bytes = options.host_budget.nbytes

    def tier(self, device: torch.device) -> Tier | None:
        return self._tier

    def limit(self, device: torch.device) -> DeviceLimit:
        return self._limit

    def offload_bytes(self, staged: Staged, tier: Tier) -> int | None:
        return self._host_bytes


class DryRun(Fitted):
    """It can only be asked for plans. Its budgets are numbers of bytes, the least reachable, or no host's."""

    fake_mode: ValueMode

    def __init__(
        self,
        model: nn.Module,
        mode: ValueMode,
        options: Options,
        machine: Machine,
        pressed_bytes: int | None = None,
    ) -> None:
        """A step that the budget would refuse may take `pressed_bytes`, as under `fit`'s default budget."""
        memory = _GivenMemory(model, options, machine, pressed_bytes)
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
        twin = Twins(self._machine.tensor_device, self.fake_mode)
        args, kwargs = _torch.tree_map_only(Tensor, twin, described)
        values = functools.cache(lambda: _torch.tree_leaves(batch()))
        self._real = {
            id(leaf): functools.partial(lambda position: values()[position], position)
            for position, leaf in enumerate(_torch.tree_leaves((args, kwargs)))
        }
        with self.fake_mode.following(), torch.enable_grad():
            for tensor in _torch.tensor_leaves((args, kwargs)):
                if not tensor.is_floating_point():  # such as lengths; features are anything at all
                    self.fake_mode.give(tensor, self._real[id(tensor)], Assumption.INPUTS)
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
        except (Unknown, TooLarge):
            mask_name = f"the attention mask at {recipe.op.where}" if recipe.op.where else "an attention mask"
            warnings.warn(
                f"{mask_name} depends on values that only a real step has, so the plan is for a dense mask",
                stacklevel=1,
            )
            return masks.MaskKind.OTHER

    def _values_of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._real:  # it was made before a graph break
            return self.fake_mode.computed(tensor).to(tensor.device)
        return self._real[id(tensor)]().to(tensor.device)

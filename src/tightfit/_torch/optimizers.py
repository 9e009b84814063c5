"""Optimizers: their hooks, and the marks that learning-rate schedulers look for."""

from collections.abc import Callable, Collection
from typing import Any, Literal, TypeVar

import torch

STEPPED_MARK = "_opt_called"  # the attribute by which a scheduler sees that its optimizer has been stepped
_Class = TypeVar("_Class", bound=type)


def step_without_hooks(optimizer: torch.optim.Optimizer, *closure: Callable[[], Any]) -> None:
    """Step `optimizer` without its step hooks, which the sharded optimizer runs once for all buckets."""
    step: Any = type(optimizer).step
    # It has none if it never called `Optimizer.__init__`.
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, *closure)
    setattr(optimizer, STEPPED_MARK, True)


def replace_step(optimizer: torch.optim.Optimizer, step: Callable[..., Any]) -> None:
    """Give this one optimizer another `step`, which its schedulers will neither wrap nor warn about."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = step  # type: ignore[method-assign]


def is_hook_table(attribute: str) -> bool:
    """Whether an optimizer keeps hooks under this name."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def state_dict_hooks(
    optimizer: torch.optim.Optimizer,
    method: Literal["state_dict", "load_state_dict"],
    when: Literal["pre", "post"],
) -> Collection[Callable[..., Any]]:
    """Those that run before or after that method. It has none if it never called `Optimizer.__init__`."""
    return getattr(optimizer, f"_optimizer_{method}_{when}_hooks", {}).values()


def has_state_dict_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(
        state_dict_hooks(optimizer, method, when)
        for method in ("state_dict", "load_state_dict")
        for when in ("pre", "post")
    )


def unscaled_by_grad_scaler(optimizer_class: _Class) -> _Class:
    """A class decorator: GradScaler unscales `.grad` itself, and does not leave that to `step`."""
    optimizer_class._step_supports_amp_scaling = False  # type: ignore[attr-defined]
    return optimizer_class

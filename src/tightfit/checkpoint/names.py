"""Names for a state's weights and parameters that stay the same under DDP and `torch.compile`."""

from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tightfit._torch import has_state_dict_hooks, inside_compiled, without_wrapper_names
from tightfit.checkpoint.errors import failing_as
from tightfit.checkpoint.tree import MAX_DEPTH, join


def canonical(name: str) -> str:
    """The name that a checkpoint uses, which is the same whatever wraps the model."""
    return without_wrapper_names(name)


def unwrapped(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif (inner := inside_compiled(module)) is not None:
            module = inner
        else:
            return module


def is_sharded(optimizer: object) -> bool:
    return hasattr(optimizer, "_local_state") and hasattr(optimizer, "_allocate_state")


def kind_of(value: object) -> str | None:
    """Return how an object is saved and loaded, or None if it has no state to ask for."""
    if isinstance(value, nn.Module):
        return "module"
    if isinstance(value, torch.Generator):
        return "generator"
    if isinstance(value, Optimizer) and (is_sharded(value) or _keeps_state_as_torch_does(value)):
        return "optimizer"
    if not isinstance(value, type) and callable(getattr(value, "state_dict", None)):
        return "object"
    return None


def _keeps_state_as_torch_does(optimizer: Optimizer) -> bool:
    """Whether `state` and `param_groups` are the whole story, so that they can be used directly."""
    methods = ("state_dict", "load_state_dict")
    inherited = all(getattr(type(optimizer), name) is getattr(Optimizer, name) for name in methods)
    return inherited and not has_state_dict_hooks(optimizer)


def class_name(optimizer: Any) -> str:
    return type(optimizer._wrapped if is_sharded(optimizer) else optimizer).__name__


class Names:
    """The modules of one state, with their `state_dict`s and their parameters' names."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._holders = list(_holders(state, "", ()))
        self._state_dicts: dict[int, dict[str, Any]] = {}
        # Before any parameter is looked at: FSDP2 swaps its sharded parameters back in on this call.
        for path, holder in self._holders:
            if isinstance(holder, nn.Module):
                self.state_dict(holder, path)

    def state_dict(self, module: nn.Module, path: str) -> dict[str, Any]:
        if id(module) not in self._state_dicts:
            with failing_as(f"{path}: state_dict() failed"):
                self._state_dicts[id(module)] = unwrapped(module).state_dict()
        return self._state_dicts[id(module)]

    @cached_property
    def _parameters(self) -> list[tuple[str, dict[int, str]]]:
        return [
            (path, {id(p): canonical(name) for name, p in unwrapped(holder).named_parameters()})
            if isinstance(holder, nn.Module)
            else (path, {id(holder): ""})
            for path, holder in self._holders
        ]

    def parameter_keys(self) -> list[str]:
        return [
            join(path, name) if name else path for path, held in self._parameters for name in held.values()
        ]

    def of(self, optimizer: Optimizer) -> list[Hashable]:
        """Name the optimizer's parameters, in order. One that no module holds gets its position."""
        groups = optimizer.param_groups
        ids = [id(parameter) for group in groups for parameter in group["params"]]
        for _, names in self._parameters:
            if all(names.get(key) for key in ids):
                return [names[key] for key in ids]
        known: dict[int, str] = {}
        for path, names in reversed(self._parameters):
            known.update({key: f"{path}/{name}" if name else path for key, name in names.items()})
        if not all(key in known for key in ids):
            given = [canonical(name) for group in groups for name in group.get("param_names", ())]
            if len(set(given)) == len(ids):
                return list(given)
        return [known.get(key, position) for position, key in enumerate(ids)]


def _holders(node: Any, path: str, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if len(ancestors) > MAX_DEPTH or id(node) in ancestors:
        return  # whoever walks the state next reports this
    for name, child in node.items() if isinstance(node, Mapping) else enumerate(node):
        if isinstance(child, nn.Module | nn.Parameter) or (
            isinstance(child, torch.Tensor) and child.requires_grad
        ):
            yield join(path, name), child
        elif isinstance(child, dict | list | tuple):
            yield from _holders(child, join(path, name), (*ancestors, id(node)))

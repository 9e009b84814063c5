"""The parameters that a sharded optimizer answers for: their names, their order, and what they must be."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tightfit._torch import is_traceable_wrapper_subclass
from tightfit._torch.flattening import flattened

Groups = list[dict[str, Any]]


def device_of(groups: Groups) -> torch.device:
    """Return where the first parameter that has values is."""
    devices = (param.device for group in groups for param in group["params"] if not param.is_meta)
    return next(devices, torch.device("cpu"))


_BITSANDBYTES_SCALES = ("quant_state", "absmax", "offset", "state2", "SCB")


class Roster:
    """The parameters of a sharded optimizer, checked, named and in the same order on every rank."""

    def __init__(self, model: nn.Module | None, groups: Groups) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"shard: model must be an nn.Module, not a {type(model).__name__}")
        if model is not None and any(isinstance(each, DistributedDataParallel) for each in model.modules()):
            raise TypeError("shard: it replaces DistributedDataParallel; pass the model without that wrapper")
        for name, tensor in _named_tensors(model):
            _require_values(name, tensor)
        self._model = model
        self._params = {param: None for group in groups for param in group["params"]}
        if not self._params:
            raise ValueError("shard: the optimizer has no parameters")
        self.device = device_of(groups)
        self.names: dict[Tensor, str] = {}
        self._forms: dict[Tensor, tuple[Any, ...]] = {}

    def others(self) -> dict[str, Tensor]:
        """Return the model's buffers, and its parameters that the optimizer lacks, as plain tensors."""
        others = (each for each in _named_tensors(self._model) if each[1] not in self._params)
        return {name: part for each in others for name, part in _parts(*each)}

    def newcomers(self, groups: Groups) -> dict[Tensor, str]:
        """Return the names of the parameters not yet admitted, in model order, or refuse one of them."""
        names: dict[Tensor, str] = {}
        for number, group in enumerate(groups):
            if len(set(group["params"])) < len(group["params"]):
                raise ValueError(f"shard: group {number} lists a parameter twice; list tied weights once")
            given = group.get("param_names") or [
                f"parameter {index} of group {number}" for index in range(len(group["params"]))
            ]
            names |= {p: name for p, name in zip(group["params"], given, strict=True) if p not in self.names}
        in_model = [] if self._model is None else self._model.named_parameters()
        ordered: dict[Tensor, str] = {param: name for name, param in in_model if param in names}
        ordered |= {param: name for param, name in names.items() if param not in ordered}
        for param, name in ordered.items():
            _require_values(name, param)
            if is_traceable_wrapper_subclass(param) or param.layout != torch.strided:
                raise TypeError(
                    f"shard: {name} is a {type(param.data).__name__} with layout {param.layout}, but only "
                    "plain dense parameters can be sharded; under FSDP2 use the optimizer as it is"
                )
            if param.device != self.device:
                raise ValueError(
                    f"shard: {name} is on {param.device} but other parameters are on {self.device}; "
                    "shard one optimizer for each device"
                )
        return ordered

    def admit(self, fresh: dict[Tensor, str]) -> list[Tensor]:
        """Record the newcomers, and return those that can ever have a gradient."""
        self.names |= fresh
        self._forms |= {param: _form(param) for param in fresh}
        return [p for p in fresh if p.numel() and (p.is_floating_point() or p.is_complex())]

    def check(self, groups: Groups) -> None:
        """Refuse to go on if the parameters are no longer those that were placed."""
        params = {param for group in groups for param in group["params"]}
        if params != self._forms.keys():
            raise RuntimeError(
                "shard: the parameters in param_groups were changed by hand; use add_param_group"
            )
        for param, form in self._forms.items():
            if _form(param) != form:
                raise RuntimeError(
                    f"shard: {self.names[param]} was {form} when the optimizer was sharded, and is now "
                    f"{_form(param)}; move, cast and resize the model before calling shard"
                )


def _parts(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """A quantized weight means nothing without its scales."""
    if (found := flattened(value)) is not None and not hasattr(value, "device_mesh"):
        inner = found[0]
    else:
        if isinstance(value, Tensor):
            yield name, value
        is_bitsandbytes = type(value).__module__.startswith("bitsandbytes.")
        inner = {key: getattr(value, key, None) for key in _BITSANDBYTES_SCALES if is_bitsandbytes}
    for key, part in inner.items():
        if part is not None:
            yield from _parts(f"{name}.{key}", part)


def _named_tensors(model: nn.Module | None) -> list[tuple[str, Tensor]]:
    return [] if model is None else [*model.named_parameters(), *model.named_buffers()]


def _require_values(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"shard: {name} has no values yet; materialise the model first")


def _form(param: Tensor) -> tuple[Any, ...]:
    return tuple(param.shape), param.dtype, param.device, "row-major" if param.is_contiguous() else "strided"

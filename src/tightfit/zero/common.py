"""State that belongs to no parameter, and so is the same on every rank, as plain values that can be saved.

It is in three places: under a name in `state`, as MADGRAD's step count is; in the groups of an inner
optimizer; and in the attributes of an optimizer that adds them to its `state_dict`.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tightfit._torch import STEPPED_MARK
from tightfit.zero.family import Family

NAME = "optimizer_wide"
_LARGEST_TENSOR = 4096


class Common:
    """Saves and loads the optimizer state that belongs to no parameter."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._initial = {place: dict(values) for place, values in self._places().items()}

    def _places(self) -> dict[str, dict[Any, Any]]:
        family = self._family
        places = {f"{prefix}state": state for prefix, state in family.states().items()}
        inner = family.groups()[len(family.outer.param_groups) :]
        places |= {f"inner group {number}": group for number, group in enumerate(inner)}
        for prefix, member in family.members.items():
            if type(member).state_dict is not Optimizer.state_dict:
                places[f"{prefix}attributes"] = vars(member)
        return places

    def save(self) -> dict[str, dict[str, Any]]:
        saved = {}
        for place, values in self._places().items():
            if place.endswith("state"):
                chosen = {name: value for name, value in values.items() if isinstance(name, str)}
            else:  # what has not changed comes from the constructor's arguments
                initial = self._initial.get(place, {})
                chosen = {
                    name: value
                    for name, value in values.items()
                    if _is_number(value) and value is not initial.get(name) and name != STEPPED_MARK
                }
            if encoded := _encode(chosen, place)["dict"]:
                saved[place] = encoded
        return saved

    def load(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        device = next(p.device for group in self._family.outer.param_groups for p in group["params"])
        for place, values in self._places().items():
            values.update({name: _decode(value, device) for name, value in saved.get(place, {}).items()})

    def load_plain(self, state_dict: Mapping[str, Any]) -> None:
        """Take the same from the `state_dict` of an optimizer that was not sharded."""
        attributes = self._places().get("attributes", {})
        named = {name: value for name, value in state_dict["state"].items() if isinstance(name, str)}
        extra = {
            name: value for name, value in state_dict.items() if name in attributes and _is_number(value)
        }
        self.load({"state": _encode(named, "state")["dict"], "attributes": extra})


def _is_number(value: object) -> bool:
    return type(value) in (bool, int, float)


def _encode(value: Any, path: str) -> Any:
    if isinstance(value, Tensor):
        return {"tensor": [value.tolist(), str(value.dtype).removeprefix("torch."), value.is_cpu]}
    if not isinstance(value, dict):
        return value
    kept = {name: item for name, item in value.items() if isinstance(name, str) and _can_encode(item)}
    if len(kept) < len(value):
        warnings.warn(
            f"shard: the optimizer's {path} has entries that belong to no parameter and are neither plain "
            "values nor small tensors. They are not saved, so a resumed run will differ",
            stacklevel=2,
        )
    return {"dict": {name: _encode(item, f"{path}[{name!r}]") for name, item in kept.items()}}


def _can_encode(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() <= _LARGEST_TENSOR
    if type(value) in (list, tuple):
        return all(map(_is_number, value))  # type: ignore[call-overload]
    return value is None or _is_number(value) or isinstance(value, str | dict)


def _decode(value: Any, device: torch.device) -> Any:
    if not isinstance(value, dict):
        return list(value) if isinstance(value, list) else value
    if "dict" in value:
        return {name: _decode(item, device) for name, item in value["dict"].items()}
    elements, dtype, on_host = value["tensor"]
    return torch.tensor(elements, dtype=getattr(torch, dtype), device="cpu" if on_host else device)

"""A module's weights that are tensor subclasses, as torchao's quantized ones are, stored as their parts."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import torch

from tightfit._torch.flattening import flattened
from tightfit.checkpoint.shares import is_distributed


def taken_apart(entries: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a `state_dict` with `weight.scale` and the like in place of each subclass, and their formats.

    The parts share the subclass's memory. They mean the same only in a subclass of the same format.
    """
    plain: dict[str, Any] = {}
    formats: dict[str, str] = {}
    for name, value in entries.items():
        found = flattened(value)
        if found is None or is_distributed(value) or value.is_nested:
            plain[name] = value
            continue
        parts, inner = taken_apart({f"{name}.{part}": tensor for part, tensor in found[0].items()})
        plain |= parts
        formats |= {name: f"{type(value).__name__}({list(value.shape)}, {_text(found[1])})", **inner}
    return plain, formats


def _text(value: Any) -> str:
    """Unlike `repr`, it is the same in every process and on every device."""
    if dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{name}: {_text(child)}" for name, child in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_text, value)) + "]"
    if value is None or isinstance(value, int | float | str | enum.Enum | torch.dtype):
        return str(value)
    return type(value).__name__

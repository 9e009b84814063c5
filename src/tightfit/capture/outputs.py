"""Reads what a forward returns, and applies `outputs=` to it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tightfit import _torch


def fields_of(result: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, tuple) and hasattr(result, "_fields"):
        return dict(zip(result._fields, result, strict=True))
    return None


def tensors_in(value: Any) -> list[Tensor]:
    """In containers and in dataclasses."""
    found = []
    for leaf in _torch.tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(type(leaf)):
            found += tensors_in([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])
    return found


def has_its_loss(result: Any) -> bool:
    loss = (fields_of(result) or {}).get("loss")
    return isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1


def has_fields(result: Any, names: tuple[str, ...]) -> bool:
    fields = fields_of(result)
    return fields is not None and all(fields.get(name) is not None for name in names)


def selected(result: Any, names: tuple[str, ...]) -> Any:
    """Dynamo traces this, so the fields that the caller does not read never leave the graph."""
    fields = fields_of(result)
    if fields is None:
        raise TypeError(
            f"fit: outputs names fields, but forward returned a {type(result).__name__}, which has none"
        )
    for name in names:
        if name not in fields:
            raise ValueError(f"fit: outputs has {name!r}, but forward returned only {', '.join(fields)}")
    if names and all(fields[name] is None for name in names):
        raise ValueError(
            f"fit: outputs has {names[0]!r}, but forward returned None for it; did it get labels? "
            "If the caller computes the loss, name the fields that it reads, such as 'logits'"
        )
    kept = {name: value if name in names else None for name, value in fields.items()}
    return kept if type(result) is dict else type(result)(**kept)

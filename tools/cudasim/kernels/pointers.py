"""Triton's blocks of pointers, as indices into a flat CPU tensor."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pointer:
    values: Tensor
    index: Tensor | int = 0

    def __add__(self, offset: Tensor | int) -> "Pointer":
        is_plain = isinstance(self.index, int) and self.index == 0
        return Pointer(self.values, offset if is_plain else self.index + offset)

    __radd__ = __add__

    def __sub__(self, offset: Tensor | int) -> "Pointer":
        return self + -offset

    def __getitem__(self, axes: Any) -> "Pointer":
        return Pointer(self.values, torch.as_tensor(self.index)[axes])

    @property
    def dtype(self) -> SimpleNamespace:
        return SimpleNamespace(element_ty=self.values.dtype)

    type = dtype

    def check(self, index: Tensor) -> None:
        low, high = torch.aminmax(index)
        if low < 0 or high >= len(self.values):
            raise IndexError(f"elements {low} to {high} of a buffer that has {len(self.values)}")


def load(pointer: Pointer, mask: Any = None, other: Any = None, **hints: Any) -> Tensor:
    index, mask = torch.as_tensor(pointer.index), torch.as_tensor(True if mask is None else mask)
    shape = torch.broadcast_tensors(index, mask)[0].shape
    other = torch.as_tensor(0 if other is None else other).to(pointer.values.dtype)
    if not mask.any():
        return other.expand(shape)
    whole = mask.all()
    if not whole:
        index = index * mask
    pointer.check(index)
    found = pointer.values.index_select(0, index.flatten()).view(index.shape)
    return found.expand(shape) if whole else torch.where(mask, found, other)


def _selected(pointer: Pointer, value: Any, mask: Any) -> tuple[Tensor, Tensor]:
    mask = torch.as_tensor(True if mask is None else mask)
    parts = torch.as_tensor(pointer.index).long(), torch.as_tensor(value).to(pointer.values.dtype), mask
    index, value, chosen = torch.broadcast_tensors(*parts)
    index, value = (index.flatten(), value.flatten()) if mask.all() else (index[chosen], value[chosen])
    if len(index):
        pointer.check(index)
    return index, value


def store(pointer: Pointer, value: Any, mask: Any = None, **hints: Any) -> None:
    pointer.values.scatter_(0, *_selected(pointer, value, mask))


def atomic_add(pointer: Pointer, value: Any, mask: Any = None, **hints: Any) -> None:
    pointer.values.scatter_add_(0, *_selected(pointer, value, mask))

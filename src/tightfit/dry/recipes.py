"""How the contents of a fake tensor could be computed, so that they are computed only if they are needed.

A recipe refers to no fake tensor, since the planner counts a tensor for as long as it is alive.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tightfit.device import host
from tightfit.device.sizes import format_size

_MOST_SHARE = 0.25  # of the host's free memory, for one tensor
_SMALL_BYTES = 1 << 24  # up to here the host is not asked


class Unknown(Exception):
    """The values depend on weights, or on other data that a dry run does not have."""


class TooLarge(MemoryError):
    """The values are known, but this machine has no room to compute them."""


class Recipe:
    """The bytes of one storage at one moment. `make` gets the values of `needs`, and returns the bytes."""

    def __init__(self, needs: Sequence["Value"], make: Callable[[list[Tensor]], "Tensor | Recipe"]) -> None:
        """`make` may also return the recipe to follow instead, or raise `Unknown`."""
        self._needs, self._make = needs, make
        self._bytes: Tensor | None = None
        self.is_unknown = False

    def data(self) -> Tensor:
        """A loop over many experts makes long chains, so this does not recurse."""
        stack = [self]
        while stack:
            recipe = stack[-1]
            if recipe._bytes is not None or recipe.is_unknown:
                stack.pop()
            elif not all(need.may_be_known for need in recipe._needs):
                recipe._end(None)
            elif waiting := [n.recipe for n in recipe._needs if n.recipe and n.recipe._bytes is None]:
                stack.append(waiting[0])
            else:
                recipe._follow()
        if self._bytes is None:
            raise Unknown
        return self._bytes

    def _follow(self) -> None:
        try:
            made = self._make([need.computed() for need in self._needs])
        except Unknown:
            return self._end(None)
        if isinstance(made, Tensor):
            return self._end(made)
        self._needs, self._make = [Value(made, (0,), (1,), 0, torch.uint8, 0)], lambda _: made.data()

    def _end(self, data: Tensor | None) -> None:
        self._bytes, self.is_unknown = data, data is None
        self._needs = ()
        del self._make


@dataclass(frozen=True)
class Value:
    """A fake tensor's layout in its storage, and the recipe for that storage. Without one it is unknown."""

    recipe: Recipe | None
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    storage_bytes: int

    @staticmethod
    def of(tensor: Tensor, recipe: Recipe | None) -> "Value":
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return Value(recipe, *layout, tensor.dtype, tensor.untyped_storage().nbytes())

    @property
    def may_be_known(self) -> bool:
        return self.recipe is not None and not self.recipe.is_unknown

    def data(self) -> Tensor:
        if self.recipe is None:
            raise Unknown
        return self.recipe.data()

    def computed(self) -> Tensor:
        return self.shown_in(self.data())

    def shown_in(self, data: Tensor) -> Tensor:
        whole = data[: len(data) - len(data) % self.dtype.itemsize].view(self.dtype)
        return whole.as_strided(self.shape, self.stride, self.offset)

    def stored(self, compute: Callable[[], Any]) -> Tensor:
        """The bytes of a storage in which this tensor shows what `compute` returns."""
        if self.storage_bytes > _SMALL_BYTES and self.storage_bytes > _MOST_SHARE * host.available_bytes():
            raise TooLarge(f"its routing takes {format_size(self.storage_bytes)} of real memory to work out")
        data = torch.zeros(self.storage_bytes, dtype=torch.uint8)
        self.shown_in(data).copy_(torch.as_tensor(compute()))
        return data

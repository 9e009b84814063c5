"""What a forward leaves behind.

References point only upstream, so what no backward can reach is freed at once.
Nothing here holds a tensor that has a `grad_fn`, which would close a cycle through the autograd graph.
"""

import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tightfit import _torch
from tightfit.device.draws import Draws
from tightfit.variants.variant import Variant

if TYPE_CHECKING:
    from tightfit.runtime.run import Run


class Watch:
    """Tells whether a tensor that the user's code can reach has been changed in place."""

    __slots__ = ("_probe", "_version", "position")

    def __init__(self, tensor: Tensor | None = None) -> None:
        self.position: int | None = None  # of its tensor among the forward's fingerprints
        self._probe = tensor
        self._version = 0 if tensor is None else _torch.version(tensor)

    def follow(self, tensor: Tensor) -> None:
        self._probe, self._version = tensor, _torch.version(tensor)
        self.let_go()

    def let_go(self) -> None:
        """Keep the tensor's version counter, but not its data."""
        if self._probe is not None:
            self._probe = self._probe.detach()
            self._probe.data = self._probe.new_empty(0)

    @property
    def changed(self) -> bool:
        return self._probe is not None and _torch.version(self._probe) != self._version


class Cell:
    """An input of a call. Unless it is the program's own input, its tensor is a cache."""

    __slots__ = ("__weakref__", "born", "copied", "producer", "tensor", "watch")

    def __init__(self, tensor: Tensor, producer: "Call | None", watch: Watch | None, born: int) -> None:
        self.tensor: Tensor | None = tensor
        self.producer, self.watch = producer, watch
        self.born = born  # the index of the first call that needs it
        self.copied = False

    def copy(self) -> Tensor:
        """Take a copy with the same strides, out of the way of a coming write."""
        assert self.tensor is not None
        self.tensor, self.copied = copy_with_strides(self.tensor), True
        if self.watch is not None:
            self.watch.let_go()
        return self.tensor


class Call:
    """One segment call of one forward."""

    __slots__ = (
        "__weakref__",
        "draws",
        "index",
        "inputs",
        "run",
        "saved",
        "spent",
        "variant",
        "watches",
    )

    def __init__(self, run: "Run", index: int, inputs: list[Cell]) -> None:
        self.run, self.index, self.inputs = run, index, inputs
        self.variant: Variant | None = None
        self.saved: list[Tensor] | None = None
        self.draws: Draws | None = None
        self.watches: list[Watch | None] = []  # numbered as in `Traits.eager_reads`
        self.spent: frozenset[int] = frozenset()  # what eager would have freed by now, numbered likewise


def alive(ref: "weakref.ref[Cell] | None") -> Cell | None:
    return None if ref is None else ref()


def spanned(tensor: Tensor) -> Tensor:
    """The stretch of its storage that `tensor` shows, flat."""
    extent = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((extent if tensor.numel() else 0,), (1,))


def copy_with_strides(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return spanned(tensor).clone().as_strided(tensor.shape, tensor.stride()).detach()

"""Tensors that live in host memory and visit the device a batch at a time, with copies overlapped."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tightfit.device.backends import backend_of
from tightfit.device.buffers import HostArena
from tightfit.device.link import Link, Transfer


@dataclass(frozen=True)
class Copy:
    """Device tensors that a side stream is still writing or reading."""

    tensors: list[Tensor]
    transfer: Transfer


class Staging:
    """Brings tensors from their homes in host memory to an accelerator, and back."""

    def __init__(self, device: torch.device) -> None:
        self._backend = backend_of(device)
        self._link = Link(self._backend)
        self._arena = HostArena(device)
        self._storing: Copy | None = None

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an empty tensor in pinned host memory."""
        return self._arena.allocate(shape, dtype)

    def fetch(self, homes: Sequence[Tensor]) -> Copy:
        """Start copying host tensors to the device."""
        visitors = [torch.empty_like(home, device=self._backend.device) for home in homes]
        return Copy(visitors, self._link.copy(zip(visitors, homes, strict=True), outward=False))

    def wait(self, copy: Copy) -> list[Tensor]:
        """Return the copy's device tensors, once later work on the compute stream is sure to follow it."""
        copy.transfer.wait()
        return copy.tensors

    def store(self, homes: Sequence[Tensor], visitors: Sequence[Tensor]) -> None:
        """Start copying device tensors home, and let go of those from the previous call."""
        previous = self._storing
        self._storing = Copy(list(visitors), self._link.copy(zip(visitors, homes, strict=True), outward=True))
        if previous is not None:
            self.wait(previous)

    def finish(self) -> None:
        """Return when the host tensors can be read."""
        if self._storing is not None:
            self._storing.transfer.done.synchronize()
            self._storing = None


def staging_for(device: torch.device, home: object, argument: str) -> Staging | None:
    """Return what brings tensors from `home` to `device`, or None if they are there already."""
    if home is None:
        return None
    if str(home) not in ("cpu", str(device)):
        raise ValueError(f'{argument}={home!r} must be "cpu", or None for the parameters\' device ({device})')
    return None if str(home) == str(device) else Staging(device)

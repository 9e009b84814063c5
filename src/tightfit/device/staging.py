"""Tensors that live in host memory and visit the device a batch at a time, with copies overlapped."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tightfit.device.backends import backend_of
from tightfit.device.link import Link, Transfer

_ALIGNMENT_BYTES = 512
_SLAB_BYTES = 1 << 20  # small tensors share one, since pinning takes whole pages and a call to the driver
_SMALL_BYTES = _SLAB_BYTES // 16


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
        self._slab = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._storing: Copy | None = None

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an empty tensor in pinned host memory."""
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        if nbytes > _SMALL_BYTES:
            tensor = self._backend.host_buffer(nbytes)
        else:
            if nbytes > len(self._slab):
                self._slab = self._backend.host_buffer(_SLAB_BYTES)
            tensor, self._slab = self._slab[:nbytes], self._slab[nbytes + -nbytes % _ALIGNMENT_BYTES :]
        # Through DLPack it gets a storage of its own: torch.save refuses one storage under two dtypes.
        return torch.from_dlpack(tensor.view(dtype).view(tuple(shape)))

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


def pinned_bytes_for(sizes: Iterable[int]) -> int:
    """The most that `allocate` pins for sets of a few tensors, given each set's bytes."""
    padded = sum(
        nbytes + min(nbytes, 3 * _SMALL_BYTES) // 8 + 4 * _ALIGNMENT_BYTES for nbytes in sizes if nbytes
    )
    return padded and padded + _SLAB_BYTES


def staging_for(device: torch.device, home: object, argument: str) -> Staging | None:
    """Return what brings tensors from `home` to `device`, or None if they are there already."""
    if home is None:
        return None
    if str(home) not in ("cpu", str(device)):
        raise ValueError(f'{argument}={home!r} must be "cpu", or None for the parameters\' device ({device})')
    return None if str(home) == str(device) else Staging(device)

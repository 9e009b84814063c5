"""Tensors that live in host memory and visit the device a batch at a time, with copies overlapped.

Device buffers are allocated and freed on the compute stream only, and each copy is fenced on both
sides, so the allocator needs no `record_stream` and its peak does not depend on timing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT_BYTES = 512
_LARGEST_SLAB_BYTES = 1 << 30


@dataclass(frozen=True)
class Copy:
    """Device tensors that a side stream is still writing or reading."""

    tensors: list[Tensor]
    done: Any


class Staging:
    """Copies between `device` and host memory, on one side stream for each direction."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = torch.get_device_module(device)
        with torch.accelerator.device_index(device.index):
            self._uploads, self._downloads = self._backend.Stream(), self._backend.Stream()
        self._slab = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._allocated_bytes = 0
        self._storing: Copy | None = None

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an empty host tensor, pinned if the device is an accelerator."""
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        padded = -(-nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        if padded > len(self._slab):
            # torch rounds each pinned allocation up to a power of two, so ask for one and cut it up.
            wanted = max(padded, min(self._allocated_bytes // 4, _LARGEST_SLAB_BYTES))
            self._slab = torch.empty(
                1 << (wanted - 1).bit_length(),
                dtype=torch.uint8,
                device="cpu",
                pin_memory=self._device.type != "cpu",
            )
        tensor, self._slab = self._slab[:nbytes], self._slab[padded:]
        self._allocated_bytes += padded
        # Through DLPack it gets a storage of its own: torch.save refuses one storage under two dtypes.
        return torch.from_dlpack(tensor.view(dtype).view(tuple(shape)))

    def fetch(self, homes: Sequence[Tensor]) -> Copy:
        """Start copying host tensors to the device."""
        visitors = [torch.empty_like(home, device=self._device) for home in homes]
        return Copy(visitors, self._copy(self._uploads, visitors, homes))

    def wait(self, copy: Copy) -> list[Tensor]:
        """Return the copy's device tensors, once later work on the compute stream is sure to follow it."""
        self._backend.current_stream(self._device).wait_event(copy.done)
        return copy.tensors

    def store(self, homes: Sequence[Tensor], visitors: Sequence[Tensor]) -> None:
        """Start copying device tensors home, and let go of those from the previous call."""
        previous = self._storing
        self._storing = Copy(list(visitors), self._copy(self._downloads, homes, visitors))
        if previous is not None:
            self.wait(previous)

    def finish(self) -> None:
        """Return when the host tensors can be read."""
        if self._storing is not None:
            self._storing.done.synchronize()
            self._storing = None

    def _copy(self, stream: Any, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Any:
        stream.wait_stream(self._backend.current_stream(self._device))
        with self._backend.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        done = self._backend.Event()
        done.record(stream)
        return done


def staging_for(device: torch.device, home: object, argument: str) -> Staging | None:
    """Return what brings tensors from `home` to `device`, or None if they are there already."""
    if home is None:
        return None
    if str(home) not in ("cpu", str(device)):
        raise ValueError(f'{argument}={home!r} must be "cpu", or None for the parameters\' device ({device})')
    return None if str(home) == str(device) else Staging(device)

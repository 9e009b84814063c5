"""Makes `Backend.host_buffer` cheap for small or short-lived uses.

That method is the only source of pinned memory. Each call pins whole pages through the driver, and
unpinning waits for the device, so small tensors share a buffer and short-lived users take turns with one.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from tightfit.device.backends import backend_of, is_host

_ALIGNMENT_BYTES = 512
_SLAB_BYTES = 1 << 20
_SMALL_BYTES = _SLAB_BYTES // 16

# By device and size, oldest first. A deque needs no lock, on which a finalizer could deadlock.
_idle: dict[tuple[torch.device, int], deque[tuple[Tensor, torch.Event | None]]] = defaultdict(deque)


def borrow(nbytes: int, device: torch.device) -> Tensor:
    """Host bytes for copies to or from `device`. They are kept for reuse, so ask for few different sizes."""
    idle = _idle[device, nbytes]
    with suppress(IndexError):
        buffer, last_copy = idle.popleft()
        if last_copy is None or last_copy.query():
            return buffer
        idle.appendleft((buffer, last_copy))
    with torch.inference_mode(False):  # the next borrower may write to it outside that mode
        if is_host(device):  # nothing to pin, and transposing is slower from `host_buffer`'s huge pages
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        return backend_of(device).host_buffer(nbytes)


def give_back(buffer: Tensor, device: torch.device, last_copy: torch.Event | None = None) -> None:
    """Nobody gets the buffer before the device has reached `last_copy`."""
    _idle[device, len(buffer)].append((buffer, last_copy))


@contextmanager
def borrowed(nbytes: int, device: torch.device) -> Iterator[Tensor]:
    """For blocking copies only: another thread or stream may have the buffer as soon as the block ends."""
    buffer = borrow(nbytes, device)
    try:
        yield buffer
    finally:
        give_back(buffer, device)


class HostArena:
    """Makes long-lived pinned tensors. Small ones share a slab, which is freed with the last of them."""

    def __init__(self, device: torch.device) -> None:
        self._backend = backend_of(device)
        self._slab = torch.empty(0, dtype=torch.uint8, device="cpu")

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


def pinned_bytes_for(sizes: Iterable[int]) -> int:
    """The most that a `HostArena` pins for sets of a few tensors, given each set's bytes."""
    padded = sum(
        nbytes + min(nbytes, 3 * _SMALL_BYTES) // 8 + 4 * _ALIGNMENT_BYTES for nbytes in sizes if nbytes
    )
    return padded and padded + _SLAB_BYTES

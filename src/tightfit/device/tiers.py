"""Places off the device where storages wait for backward: pinned host memory, or a file."""

import ctypes
import os
import tempfile
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

from tightfit.device.backends import backend_of
from tightfit.device.link import Link, Transfer, link_rate
from tightfit.device.progress import say
from tightfit.device.sizes import format_size

Wait = Callable[[], object]  # once it returns, the caller's later work follows the copy
GRAIN_BYTES = 1 << 12  # a pool grows by multiples of this
_BOUNCE_BYTES = 16 << 20
_LINK_SAMPLE_BYTES = 8 << 20
_FILE_SAMPLE_BYTES = 1 << 18


@dataclass(frozen=True)
class Extent:
    """A run of bytes in one slab of a tier's pool."""

    slab: int
    start: int
    nbytes: int


Move = tuple[UntypedStorage, Sequence[Extent]]


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Tier(ABC):
    """A pool of bytes. A storage may lie in several extents, so the pool never fragments."""

    bytes_per_ns: float
    in_host_memory = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool_bytes = 0
        self._free: list[Extent] = []

    def takes(self, storage: UntypedStorage) -> bool:
        return storage.device == self.device

    def reserve(self, nbytes: int) -> None:
        """Make sure that `nbytes` are free."""
        lacking = nbytes - sum(extent.nbytes for extent in self._free)
        if lacking > 0:
            grown = self._grow(lacking + -lacking % GRAIN_BYTES)
            self.pool_bytes += sum(extent.nbytes for extent in grown)
            self.give_back(grown)

    @property
    def used_bytes(self) -> int:
        return self.pool_bytes - sum(extent.nbytes for extent in self._free)

    def take(self, nbytes: int) -> list[Extent]:
        self.reserve(nbytes)
        taken = []
        while nbytes:
            extent = self._free.pop(0)
            taken.append(Extent(extent.slab, extent.start, min(nbytes, extent.nbytes)))
            if extent.nbytes > nbytes:
                self._free.insert(0, Extent(extent.slab, extent.start + nbytes, extent.nbytes - nbytes))
            nbytes -= taken[-1].nbytes
        return taken

    def give_back(self, extents: Sequence[Extent]) -> None:
        merged: list[Extent] = []
        for extent in sorted([*self._free, *extents], key=lambda e: (e.slab, e.start)):
            if merged and (merged[-1].slab, merged[-1].start + merged[-1].nbytes) == (
                extent.slab,
                extent.start,
            ):
                merged[-1] = Extent(extent.slab, merged[-1].start, merged[-1].nbytes + extent.nbytes)
            else:
                merged.append(extent)
        self._free = merged

    def shrink_to(self, nbytes: int) -> None:
        """If the pool is larger and nothing lies in it, it starts again from nothing."""
        if self.pool_bytes > nbytes and not self.used_bytes:
            self.pool_bytes, self._free = 0, []
            self._clear()

    def _clear(self) -> None:  # noqa: B027
        """A file's space is simply used again."""

    @abstractmethod
    def _grow(self, nbytes: int) -> list[Extent]: ...

    @abstractmethod
    def copy(self, moves: Sequence[Move], outward: bool) -> Wait:
        """Start copying, after the work that the caller has issued so far."""


class PinnedTier(Tier):
    """Host memory. Streams and events order the copies, so the host never waits for one."""

    in_host_memory = True

    def __init__(self, device: torch.device, bytes_per_ns: float) -> None:
        super().__init__(device)
        self.bytes_per_ns = bytes_per_ns
        self._link = Link(backend_of(device))
        self._slabs: list[Tensor] = []
        self._arriving: Transfer | None = None  # the latest copy back to the device

    def lend(self, nbytes: int) -> "PinnedTier":
        """A tier with streams of its own, in a part of this pool that nothing else uses while it lives."""
        loan, extents = PinnedTier(self.device, self.bytes_per_ns), self.take(nbytes)
        weakref.finalize(loan, self.give_back, extents)
        loan._slabs = [self._bytes_at(extent) for extent in extents]
        loan.give_back([Extent(slab, 0, extent.nbytes) for slab, extent in enumerate(extents)])
        loan.pool_bytes = nbytes
        return loan

    def _grow(self, nbytes: int) -> list[Extent]:
        self._slabs.append(backend_of(self.device).host_buffer(nbytes))
        _pinning.add(self)
        return [Extent(len(self._slabs) - 1, 0, nbytes)]

    def _clear(self) -> None:
        self._slabs.clear()  # unpinning waits for the device

    def _bytes_at(self, extent: Extent) -> Tensor:
        return self._slabs[extent.slab][extent.start : extent.start + extent.nbytes]

    def copy(self, moves: Sequence[Move], outward: bool) -> Wait:
        pairs = (
            (part, self._bytes_at(extent))
            for storage, extents in moves
            for part, extent in zip(
                _bytes_of(storage).split([e.nbytes for e in extents]), extents, strict=True
            )
        )
        # An extent is free once a compute stream waits for its copy back, which another stream does not.
        arriving, compute = self._arriving, backend_of(self.device).current_stream()
        unordered = outward and arriving is not None and arriving.compute != compute
        transfer = self._link.copy(pairs, outward, after=arriving if unordered else None)
        if not outward:
            self._arriving = transfer
        return transfer.wait


_pinning: "weakref.WeakSet[PinnedTier]" = weakref.WeakSet()
_link_rates: dict[torch.device, float] = {}


def pinned_pool_bytes() -> int:
    """Of all tiers in this process."""
    return sum(tier.pool_bytes for tier in _pinning)


class FileTier(Tier):
    """One file without a name, so that no other process sees it and no kill leaves it behind."""

    def __init__(self, directory: Path, device: torch.device, host_bytes: int) -> None:
        super().__init__(device)
        self._directory, self._backend = directory, backend_of(device)
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._worker = ThreadPoolExecutor(1, "tightfit-offload")
        if not self._backend.is_host:
            self._stream = self._backend.new_stream()
            self._bounce = self._backend.host_buffer(
                min(_BOUNCE_BYTES, max(GRAIN_BYTES, host_bytes - GRAIN_BYTES))
            )
        self.bytes_per_ns = self._measure()

    def _measure(self) -> float:
        say("measuring writes to %s", self._directory)
        sample = torch.zeros(_FILE_SAMPLE_BYTES, dtype=torch.uint8, device="cpu")
        times = []
        for _ in range(8):
            began = time.perf_counter_ns()
            self._transfer(sample.data_ptr(), len(sample), 0, outward=True)
            times.append(time.perf_counter_ns() - began)
            self._file.truncate(0)
        return len(sample) / sorted(times)[len(times) // 2]

    def _grow(self, nbytes: int) -> list[Extent]:
        try:
            os.posix_fallocate(self._file.fileno(), self.pool_bytes, nbytes)
        except OSError as error:
            wanted = format_size(self.pool_bytes + nbytes)
            message = f"fit: cannot reserve {wanted} for offload in {self._directory}: {error.strerror}"
            raise OSError(error.errno, message) from error
        return [Extent(0, self.pool_bytes, nbytes)]

    def copy(self, moves: Sequence[Move], outward: bool) -> Wait:
        ready = None if self._backend.is_host else self._backend.current_stream().record_event()
        return self._worker.submit(self._move, moves, outward, ready).result

    def _move(self, moves: Sequence[Move], outward: bool, ready: torch.Event | None) -> None:
        if ready is not None:
            self._stream.wait_event(ready)
        for storage, extents in moves:
            offset = 0
            for extent in extents:
                if ready is None:
                    self._transfer(storage.data_ptr() + offset, extent.nbytes, extent.start, outward)
                else:
                    self._through_host(
                        _bytes_of(storage)[offset : offset + extent.nbytes], extent.start, outward
                    )
                offset += extent.nbytes

    def _through_host(self, data: Tensor, position: int, outward: bool) -> None:
        with self._stream:
            for part in data.split(len(self._bounce)):
                bounce = self._bounce[: len(part)]
                if outward:
                    bounce.copy_(part)
                self._transfer(bounce.data_ptr(), len(part), position, outward)
                if not outward:
                    part.copy_(bounce)
                position += len(part)

    def _transfer(self, address: int, nbytes: int, position: int, outward: bool) -> None:
        # Not through NumPy, which would leave the storage unable to change its size.
        rest = memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")
        try:
            while rest:
                count = (os.pwritev if outward else os.preadv)(self._file.fileno(), [rest], position)
                if count == 0:
                    raise OSError(5, "the file ended early")
                rest, position = rest[count:], position + count
        except OSError as error:
            action = "write activations to" if outward else "read activations back from"
            raise OSError(error.errno, f"fit: cannot {action} {self._directory}: {error.strerror}") from error


def tier_for(offload: Path | bool | None, device: torch.device, host_bytes: int) -> Tier | None:
    """`host_bytes` is the most that setting it up may pin."""
    if isinstance(offload, Path):
        return FileTier(offload, device, host_bytes)
    if offload is False or backend_of(device).shares_host_memory or host_bytes < GRAIN_BYTES:
        return None
    if device not in _link_rates:  # once, since another model's pool may have taken the host's share by then
        say("measuring the link to host memory")
        _link_rates[device] = link_rate(backend_of(device), min(_LINK_SAMPLE_BYTES, host_bytes))
    return PinnedTier(device, _link_rates[device])

"""Copies between an accelerator and host memory, while the accelerator computes.

Device memory is allocated and freed on the compute stream only, and each copy is fenced on both sides. So
the allocator needs no `record_stream`, and its peak does not depend on timing.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tightfit.device.backend import Backend


@dataclass(frozen=True)
class Transfer:
    """Copies that a side stream may still be making."""

    compute: torch.Stream  # that started them, and owns their device memory
    done: torch.Event

    def wait(self) -> None:
        """Put the compute stream's later work after the copies. The host goes on at once."""
        self.compute.wait_event(self.done)


class Link:
    """One side stream for each direction, since a device can copy both ways at once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._streams = {outward: backend.new_stream() for outward in (True, False)}

    def copy(
        self, pairs: Iterable[tuple[Tensor, Tensor]], outward: bool, after: Transfer | None = None
    ) -> Transfer:
        """Start copying, once the work issued so far is done. Each pair is a device and a host tensor."""
        stream, compute = self._streams[outward], self._backend.current_stream()
        stream.wait_stream(compute)
        if after is not None:
            stream.wait_event(after.done)
        with stream:
            for on_device, on_host in pairs:
                target, source = (on_host, on_device) if outward else (on_device, on_host)
                target.copy_(source, non_blocking=True)
        return Transfer(compute, stream.record_event())


def link_rate(backend: Backend, nbytes: int) -> float:
    """Bytes a nanosecond to the host, for copies of this size, by the device's own clock."""
    on_host, copies = backend.host_buffer(nbytes), 4
    on_device = torch.empty_like(on_host, device=backend.device)
    began, ended = (torch.Event(backend.device, enable_timing=True) for _ in range(2))
    on_host.copy_(on_device, non_blocking=True)  # the link wakes up, and the others queue behind this
    began.record(backend.current_stream())
    for _ in range(copies):
        on_host.copy_(on_device, non_blocking=True)
    ended.record(backend.current_stream())
    ended.synchronize()
    return copies * nbytes / (began.elapsed_time(ended) * 1e6)

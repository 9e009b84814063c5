"""The device that a dry run plans for, which need not be here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tightfit.device import host
from tightfit.device.backends import HOST, is_host, is_present
from tightfit.device.tiers import Extent, Move, Tier, Wait, tier_for

HOST_LINK_BYTES_PER_NS = 25.0  # about what 16 lanes of PCIe 4 carry


@dataclass(frozen=True)
class Machine:
    """Without CUDA, torch can neither index a fake CUDA tensor nor choose its attention kernel.

    So the CPU's tensors stand in for those of an absent GPU.
    """

    device: torch.device
    absent: bool

    @staticmethod
    def named(kind: str) -> "Machine":
        device = torch.device(kind)
        return Machine(device if is_host(device) else torch.device(kind, 0), not is_present(kind))

    @property
    def tensor_device(self) -> torch.device:
        return HOST if self.absent else self.device

    def tier(self, offload: Path | bool | None) -> Tier | None:
        if self.absent and offload is None:
            return _HollowTier(HOST_LINK_BYTES_PER_NS, in_host_memory=True)
        real = tier_for(offload, self.tensor_device, host.total_bytes())
        return None if real is None else _HollowTier(real.bytes_per_ns, real.in_host_memory)


class _HollowTier(Tier):
    """It has a speed, but takes no room and moves nothing."""

    def __init__(self, bytes_per_ns: float, in_host_memory: bool) -> None:
        super().__init__(torch.device("meta"))  # where the storages of fake tensors are
        self.bytes_per_ns, self.in_host_memory = bytes_per_ns, in_host_memory

    def _grow(self, nbytes: int) -> list[Extent]:
        return [Extent(0, self.pool_bytes, nbytes)]

    def copy(self, moves: Sequence[Move], outward: bool) -> Wait:
        return lambda: None

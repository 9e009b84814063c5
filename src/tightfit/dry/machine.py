"""The device that a dry run plans for, which need not be here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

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
        absent = kind == "cuda" and not torch.cuda.is_available()
        return Machine(torch.device("cuda", 0) if kind == "cuda" else torch.device(kind), absent)

    @property
    def tensor_device(self) -> torch.device:
        return torch.device("cpu") if self.absent else self.device

    def tier(self, offload: Path | bool | None) -> Tier | None:
        if self.absent and offload is None:
            return _HollowTier(HOST_LINK_BYTES_PER_NS)
        real = tier_for(offload, self.tensor_device)
        return None if real is None else _HollowTier(real.bytes_per_ns)


class _HollowTier(Tier):
    """It has a speed, but takes no room and moves nothing."""

    def __init__(self, bytes_per_ns: float) -> None:
        super().__init__()
        self.bytes_per_ns = bytes_per_ns

    def _grow(self, nbytes: int) -> list[Extent]:
        return [Extent(0, self.pool_bytes, nbytes)]

    def copy(self, moves: Sequence[Move], outward: bool) -> Wait:
        return lambda: None

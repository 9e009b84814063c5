"""Counts the storages that forwards have made and the user's code can reach, for as long as they live."""

import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor, UntypedStorage

from tightfit import _torch
from tightfit.device.backends import backend_of
from tightfit.device.tiers import Tier
from tightfit.memory.offload import OffloadHandle

# A loop that keeps each step's loss must not outgrow a budget that the first step met exactly.
_UNCOUNTED_BYTES = 1024


class Ledger:
    """All blocks on one device, by their storages' ids."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.nbytes = device, 0
        self.blocks: dict[int, Block] = {}

    def forget(self, key: int) -> None:
        if block := self.blocks.pop(key, None):
            del block.account.blocks[key]
            block.resize(0)
            block.handle = None


@dataclass(eq=False)
class Account:
    """The blocks of one forward. It can outlive the forward's scope."""

    ledger: Ledger
    nbytes: int = 0
    blocks: dict[int, "Block"] = field(default_factory=dict)

    def adopt(self, tensor: Tensor, born: int) -> None:
        storage, ledger = tensor.untyped_storage(), self.ledger
        key, nbytes = _torch.id_of_storage(storage), storage.nbytes()
        if nbytes >= _UNCOUNTED_BYTES and key not in ledger.blocks and tensor.device == ledger.device:
            block = Block(weakref.ref(storage, lambda _: ledger.forget(key)), self, born)
            ledger.blocks[key] = self.blocks[key] = block
            block.resize(nbytes + backend_of(ledger.device).rounding_bytes([nbytes]))


@dataclass(eq=False)
class Block:
    """One counted storage."""

    storage: "weakref.ref[UntypedStorage]"
    account: Account
    born: int  # the index of the call that made it
    nbytes: int = 0  # on the device
    maybe_saved: bool = False  # by an eager operation, for its backward
    handle: OffloadHandle | None = None  # while it is offloaded

    def resize(self, nbytes: int) -> None:
        self.account.ledger.nbytes += nbytes - self.nbytes
        self.account.nbytes += nbytes - self.nbytes
        self.nbytes = nbytes

    def offload(self, tier: Tier) -> None:
        storage = self.storage()
        assert storage is not None
        with _torch.without_dispatch_modes():
            handle = OffloadHandle(tier, [storage])
            handle.finish_leaving()
        self.handle = handle
        self.resize(0)

    def fetch(self) -> None:
        if self.handle is not None:
            with _torch.without_dispatch_modes():
                self.handle.finish_returning()
            self.resize(self.handle.nbytes)
            self.handle = None

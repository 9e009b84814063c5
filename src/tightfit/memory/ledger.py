"""Counts the storages that forwards have made and the user's code can reach, for as long as they live."""

import weakref
from dataclasses import dataclass, field

import torch
from torch import UntypedStorage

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
    cached_bytes: int = 0  # the part that only backward will use, and that can be computed again
    blocks: dict[int, "Block"] = field(default_factory=dict)

    @property
    def base_bytes(self) -> int:
        return self.nbytes - self.cached_bytes

    def adopt(self, storage: UntypedStorage, born: int, is_copy: bool = False) -> None:
        ledger, key, nbytes = self.ledger, _torch.id_of_storage(storage), storage.nbytes()
        if (
            nbytes >= _UNCOUNTED_BYTES
            and key not in ledger.blocks
            and _torch.device_of(storage) == ledger.device
        ):
            block = Block(weakref.ref(storage, lambda _: ledger.forget(key)), self, born, is_copy=is_copy)
            ledger.blocks[key] = self.blocks[key] = block
            block.resize(nbytes + backend_of(ledger.device).rounding_bytes([nbytes]))


@dataclass(eq=False)
class Block:
    """One counted storage."""

    storage: "weakref.ref[UntypedStorage]"
    account: Account
    born: int  # the position in the step at which it was made
    nbytes: int = 0  # on the device
    maybe_saved: bool = False  # by an eager operation, for its backward
    is_cached: bool = False
    is_copy: bool = False  # of an input, taken so that it may change
    handle: OffloadHandle | None = None  # while it is offloaded

    def resize(self, nbytes: int) -> None:
        self.account.ledger.nbytes += nbytes - self.nbytes
        self.account.nbytes += nbytes - self.nbytes
        self.account.cached_bytes += (nbytes - self.nbytes) * self.is_cached
        self.nbytes = nbytes

    def cache(self) -> None:
        self.account.cached_bytes += 0 if self.is_cached else self.nbytes
        self.is_cached = True

    def offload(self, tier: Tier, wait: bool = True) -> None:
        storage = self.storage()
        assert storage is not None
        with _torch.without_dispatch_modes():
            self.handle = OffloadHandle(tier, [storage])
        if wait:
            self.finish_leaving()

    def finish_leaving(self) -> None:
        if self.handle is not None:
            self.resize(self.nbytes - self.nbytes * bool(self.handle.nbytes))
            with _torch.without_dispatch_modes():
                self.handle.finish_leaving()

    def start_returning(self) -> None:
        if self.handle is not None:
            with _torch.without_dispatch_modes():
                self.handle.start_returning()

    def fetch(self) -> None:
        if self.handle is not None:
            storage = self.storage()  # or it could go meanwhile
            with _torch.without_dispatch_modes():
                self.handle.finish_returning()
            self.resize(0 if storage is None else storage.nbytes())
            self.handle = None

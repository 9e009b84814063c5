"""One device's account of the forwards in flight, and of the tensors that they have let out."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor, UntypedStorage

from tightfit import _torch
from tightfit.device.backends import backend_of
from tightfit.device.tiers import Tier
from tightfit.runtime.parcel import Parcel

if TYPE_CHECKING:
    from tightfit.runtime.recordings import Recordings
    from tightfit.runtime.scope import Scope

# A loop that keeps each step's loss must not outgrow a budget that the first step met exactly.
_UNCOUNTED_BYTES = 1024


@dataclass(eq=False)
class Account:
    """The blocks of one forward. It can outlive the forward's scope."""

    nbytes: int = 0
    blocks: dict[int, "Block"] = field(default_factory=dict)


@dataclass(eq=False)
class Block:
    """A storage that a forward made, and that the user's code can reach."""

    storage: "weakref.ref[UntypedStorage]"
    nbytes: int  # on the device
    account: Account
    born: int  # the index of the call that made it
    maybe_saved: bool = False  # by an eager operation, for its backward
    parcel: Parcel | None = None  # while it is away


class Ledger:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.blocks: dict[int, Block] = {}
        self.block_bytes = 0
        self.recordings: weakref.WeakSet[Recordings] = weakref.WeakSet()
        self._scopes: list[weakref.ref[Scope]] = []
        self._passed: tuple[int, set[int]] = (-1, set())

    def open(self, scope: "Scope") -> None:
        self._scopes = [*(ref for ref in self._scopes if ref() is not None), weakref.ref(scope)]

    def scopes(self) -> Iterator["Scope"]:
        """Oldest first."""
        return (scope for ref in self._scopes if (scope := ref()) is not None)

    def adopt(self, tensor: Tensor, account: Account, born: int) -> None:
        storage = tensor.untyped_storage()
        key, nbytes = _torch.id_of_storage(storage), storage.nbytes()
        if nbytes >= _UNCOUNTED_BYTES and key not in self.blocks and tensor.device == self.device:
            nbytes += backend_of(self.device).rounding_bytes([nbytes])
            block = Block(weakref.ref(storage, lambda _: self.forget(key)), nbytes, account, born)
            self.blocks[key] = account.blocks[key] = block
            self.block_bytes += nbytes
            account.nbytes += nbytes

    def forget(self, key: int) -> None:
        if block := self.blocks.pop(key, None):
            del block.account.blocks[key]
            self._resize(block, 0)
            block.parcel = None

    def _resize(self, block: Block, nbytes: int) -> None:
        self.block_bytes += nbytes - block.nbytes
        block.account.nbytes += nbytes - block.nbytes
        block.nbytes = nbytes

    def send_away(self, block: Block, tier: Tier) -> None:
        storage = block.storage()
        assert storage is not None
        with _torch.without_dispatch_modes():
            parcel = Parcel(tier, [storage])
            parcel.finish_leaving()
        block.parcel = parcel
        self._resize(block, 0)

    def bring_back(self, block: Block) -> None:
        if block.parcel is not None:
            with _torch.without_dispatch_modes():
                block.parcel.finish_returning()
            self._resize(block, block.parcel.nbytes)
            block.parcel = None

    def weights_passed(self) -> set[int]:
        """The ids of the weights for which the running backward pass has made some gradient already."""
        if self._passed[0] != _torch.backward_pass_id():
            self._passed = (_torch.backward_pass_id(), set())
        return self._passed[1]


@cache
def ledger_of(device: torch.device, thread: int) -> Ledger:
    """Each thread has its own, so that none evicts what another is using."""
    return Ledger(device)

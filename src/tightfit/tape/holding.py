"""Holds, drops and offloads a tape's activations as a schedule says. It decides nothing."""

import math
import weakref
from collections.abc import Iterator, Sequence

from torch import UntypedStorage

from tightfit import _torch
from tightfit.device.tiers import Tier
from tightfit.memory.ledger import Account, Block
from tightfit.planner.chain import Group, Offload, call_at
from tightfit.tape.activations import Activation, Life

_SPILLED_BYTES = 1 << 14  # less is not worth a wait


class Holding:
    """One forward's activations, under the groups that its calls have at the moment."""

    def __init__(self, account: Account, tier: Tier | None) -> None:
        self._account, self._tier = account, tier
        self.lives: list[Life] = []  # in the order of their births
        self.starts: list[int] = []  # the position at which each call began
        self.groups: list[Group] | None = None  # of each call; None without a schedule
        self.keeps = False  # without a schedule: all that backward reads, or else nothing
        self.spilled: list[Life] = []
        self._held: weakref.WeakSet[Activation] = weakref.WeakSet()
        self._leaving: list[Life] = []  # whose last reader may be in a group that offloads
        self._in_flight: list[Block] = []
        self._sent: list[tuple[Group, Block]] = []

    def call_at(self, position: int) -> int:
        return call_at(self.starts, position)

    def group_at(self, position: int) -> Group:
        assert self.groups is not None
        return self.groups[min(self.call_at(position), len(self.groups) - 1)]

    def is_planned(self, life: Life) -> bool:
        """Whether the schedule has room for it."""
        own = self.group_at(life.born)
        return own is not self.group_at(life.last_use) or (life.is_for_backward and not own.span)

    def is_needed(self, life: Life) -> bool:
        """Whether backward would miss it."""
        if life.is_weight or self.groups is None:
            return self.keeps and life.is_for_backward and not life.is_weight
        return self.is_planned(life) and (life.is_for_backward or self.group_at(life.last_use).span)

    def used(self, activation: Activation, position: int) -> None:
        activation.life.last_use = max(position, activation.life.last_use)
        if activation.held is None and self.is_needed(activation.life):
            self.hold(activation)

    def hold(self, activation: Activation, storage: UntypedStorage | None = None) -> None:
        """A `storage` takes the place of the one that it had."""
        activation.hold(storage)
        self._held.add(activation)
        if storage is not None:
            self._account.adopt(storage, activation.life.born)
            self.released(activation)

    def released(self, activation: Activation) -> None:
        """Nothing but backward will use it from now on."""
        if activation.life.droppable and (block := self._block_of(activation)):
            block.cache()
            if self._tier is not None and self.groups is not None:
                self._leaving.append(activation.life)

    def _block_of(self, activation: Activation | None) -> Block | None:
        storage = None if activation is None else activation.present()
        return None if storage is None else self._account.blocks.get(_torch.id_of_storage(storage))

    def follow(self, starts: Sequence[int], groups: list[Group] | None) -> None:
        self.starts, self.groups, self._leaving = list(starts), groups, []

    def drop(self, position: int = 0) -> None:
        """All that was made from there on."""
        for activation in [each for each in self._held if each.life.born >= position]:
            activation.drop()
            self._held.remove(activation)

    # Offloading

    def begin_call(self, index: int) -> None:
        """In a forward pass: send what the groups before this call were the last to read."""
        self.finish_leaving()
        waiting, self._leaving = self._leaving, []
        for life in waiting if self.groups is not None else ():
            group, activation = self.group_at(life.last_use), life.activation()
            if group.stop > index:
                self._leaving.append(life)
            elif group.offload is not Offload.NONE and activation is not None and activation.held is not None:
                self._send(activation, group, wait=group.offload is Offload.BLOCKING or group.stop < index)

    def _send(self, activation: Activation, group: Group, wait: bool) -> None:
        block, tier = self._block_of(activation), self._tier
        assert tier is not None
        # The plan has reserved its part of the host, and a guess at the sizes may have been too low.
        is_full = block and tier.in_host_memory and tier.used_bytes + block.nbytes > tier.pool_bytes
        if block is not None and block.handle is None and not is_full:
            activation.block = block
            self._sent.append((group, block))
            block.offload(tier, wait)
            self._in_flight += [] if wait else [block]

    def finish_leaving(self) -> None:
        while self._in_flight:
            self._in_flight.pop().finish_leaving()

    def fetch(self, index: int) -> None:
        """Backward has come to that call."""
        self.finish_leaving()
        for group, block in self._sent:
            if group.stop > index:
                block.fetch()
            elif group.stop == index and group.offload is Offload.OVERLAPPED:
                block.start_returning()
        self._sent = [(group, block) for group, block in self._sent if group.stop <= index]

    @property
    def sent_bytes(self) -> int:
        return sum(block.handle.nbytes for _, block in self._sent if block.handle is not None)

    def spillable(self) -> Iterator[Life]:
        fixed = (life for life in self.lives if not life.droppable and life.released is not None)
        return (life for life in fixed if life.nbytes >= _SPILLED_BYTES and life.activation() is not None)

    def spill(self, most_bytes: int | None, with_shared: bool) -> bool:
        """Offload what cannot be dropped, and wait. `with_shared`: also what a program holds itself."""
        room, before = math.inf if most_bytes is None else most_bytes, len(self.spilled)
        for life in self.spillable() if self._tier is not None else ():
            activation = life.activation()
            block = self._block_of(activation)
            if activation is None or block is None or block.handle is not None or life.nbytes > room:
                continue
            assert activation.held is not None
            if activation.held.resizable() and (with_shared or not _torch.tensors_using(activation.held)):
                self._spill(activation, block)
                self.spilled += [] if life in self.spilled else [life]
                room -= life.nbytes
        return len(self.spilled) > before

    def _spill(self, activation: Activation, block: Block) -> None:
        assert self._tier is not None
        activation.block = block
        block.offload(self._tier)

    def spill_again(self, index: int) -> None:
        """A replay of that call has fetched what it reads."""
        for life in (life for life in self.spilled if self.call_at(life.last_use) == index):
            if (activation := life.activation()) and activation.block and activation.block.handle is None:
                self._spill(activation, activation.block)

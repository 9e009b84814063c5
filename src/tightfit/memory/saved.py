"""Finds what can be offloaded outside a plan: what uncaptured code saves, and tensors between programs.

The step waits for these copies, so they are the last resort, called spilling. Hooks go onto autograd's saved
tensors only once memory is short. A block leaves when nothing but backward will use it, and comes back when
the first of its users runs.
"""

import bisect
import functools
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from tightfit import _torch
from tightfit.device.tiers import Tier
from tightfit.memory.ledger import Account, Block
from tightfit.memory.snapshot import TO_THE_END, Lifetime


class _Packed:
    """Stands in for a tensor that an eager operation saved."""

    def __init__(self, owner: "weakref.ref[SavedTensors]", block: Block, order: int, tensor: Tensor) -> None:
        self.block, self.order, self.tensor = block, order, _torch.detached(tensor)
        self._version = _torch.version(self.tensor)
        if (saved := owner()) is not None:
            saved.packed.add(self)

    def unpack(self) -> Tensor:
        # Autograd leaves this check to the hooks.
        if _torch.version(self.tensor) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor of shape {list(self.tensor.shape)} changed after it was saved"
            )
        self.block.fetch()
        return self.tensor


class _Spilled(NamedTuple):
    """An offloaded block, and who will need it back."""

    block: Block
    nbytes: int
    orders: range  # of the eager nodes that saved it; autograd runs them from last to first
    stops: set[int]  # of the calls of each program that holds it


class SavedTensors:
    """The blocks of one forward that wait for its backward."""

    def __init__(self, account: Account, tier: Tier | None) -> None:
        self._account, self._tier = account, tier
        self._first_order = _torch.next_node_order()
        self._ends: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._visited: set[int] = set()
        self.packed: weakref.WeakSet[_Packed] = weakref.WeakSet()
        self._programs: list[tuple[int, int]] = []  # the order of each one's first node, and its first call
        self._spilled: list[_Spilled] = []

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Autograd's graph is reached through those of these that stay alive."""
        if self._tier is not None:
            self._ends.update((id(tensor), tensor) for tensor in tensors)

    def program_begins(self, first_call: int) -> None:
        self._programs.append((_torch.next_node_order(), first_call))

    def _hook_new_nodes(self) -> None:
        waiting = [tensor.grad_fn for tensor in list(self._ends.values()) if _torch.is_differentiable(tensor)]
        while waiting:
            node = waiting.pop()
            if node is None or (order := _torch.order_of(node)) < self._first_order or order in self._visited:
                continue
            self._visited.add(order)
            waiting += [parent for parent, _ in node.next_functions]
            for tensor, register in _torch.saved_by(node):
                if block := self._account.blocks.get(_torch.storage_id(tensor)):
                    register(functools.partial(_Packed, weakref.ref(self), block, order), _Packed.unpack)

    def spill(self, held: Iterable[tuple[Tensor, int]], most_bytes: int | None) -> bool:
        """`held`: each tensor that a program holds, with its calls' stop. Returns whether anything left."""
        if self._tier is None:
            return False
        room = math.inf if most_bytes is None else most_bytes
        with _torch.without_dispatch_modes():
            self._hook_new_nodes()
        orders: dict[Block, list[int]] = {}
        for packed in self.packed:
            orders.setdefault(packed.block, []).append(packed.order)
        stops: dict[int, set[int]] = {}
        storages: dict[int, int] = {}
        for tensor, stop in held:
            storages[id(tensor)] = key = _torch.storage_id(tensor)
            stops.setdefault(key, set()).add(stop)
        ours, before = Counter(storages.values()), len(self._spilled)
        for key, block in list(self._account.blocks.items()):
            storage, found, nbytes = block.storage(), orders.get(block, []), block.nbytes
            if storage is None or not (0 < nbytes <= room and storage.resizable()):
                continue
            if _torch.tensors_using(storage) == ours[key] + len(found) > 0:
                block.offload(self._tier)
                room -= nbytes
                span = range(min(found), max(found) + 1) if found else range(0)
                self._spilled.append(_Spilled(block, nbytes, span, stops.get(key, set())))
        return len(self._spilled) > before

    def fetch_for(self, stop: int) -> None:
        """Backward has reached the program whose calls end there."""
        for each in self._spilled:
            if stop in each.stops:
                each.block.fetch()

    def _away(self) -> list[_Spilled]:
        return [each for each in self._spilled if each.block.handle is not None]

    def bytes_by_call(self) -> Counter[int]:
        found: Counter[int] = Counter()
        for each in self._away():
            found[each.block.born] += each.nbytes
        return found

    def _stop_of(self, order: int) -> int:
        """Of the stretch in which an eager node was made."""
        later = bisect.bisect_right(self._programs, (order, TO_THE_END))
        return self._programs[later][1] if later < len(self._programs) else TO_THE_END

    def lifetimes(self, retained: bool) -> Iterator[Lifetime]:
        """The room that the blocks take once backward has brought them back."""
        within: dict[int, list[_Spilled]] = {}
        for each in self._away():
            stops = {self._stop_of(order) for order in (*each.orders[:1], *each.orders[-1:])}
            if retained or each.stops or len(stops) > 1:
                yield Lifetime(each.nbytes, 0 if retained else each.block.born, max(stops | each.stops))
            else:
                within.setdefault(stops.pop(), []).append(each)
        for stop, members in within.items():
            changes = [(each.orders.start, each.nbytes) for each in members]
            changes += [(each.orders.stop, -each.nbytes) for each in members]
            most = max(itertools.accumulate(change for _, change in sorted(changes)))
            yield Lifetime(most, min(each.block.born for each in members), stop)

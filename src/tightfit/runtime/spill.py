"""Offloads what the planner cannot: tensors that uncaptured code has saved, and those between graphs.

The step waits for these copies, so they are the last resort. Nothing is set up in advance: hooks go onto
autograd's saved tensors only once the room is short. A block leaves when all its users are ours, and
comes back when the first of them runs its backward.
"""

import bisect
import functools
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from tightfit import _torch
from tightfit.device.tiers import Tier
from tightfit.runtime.ledger import Account, Block, Ledger
from tightfit.runtime.run import Run
from tightfit.runtime.script import TO_THE_END, Hold


class _Saved:
    """Stands in for a tensor that an eager operation saved."""

    def __init__(self, ledger: Ledger, block: Block, order: int, tensor: Tensor) -> None:
        self.ledger, self.block, self.order = ledger, block, order
        self.tensor = _torch.detached(tensor)
        self._version = _torch.version(self.tensor)

    def unpack(self) -> Tensor:
        # Autograd leaves this check to the hooks.
        if _torch.version(self.tensor) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor of shape {list(self.tensor.shape)} changed after it was saved"
            )
        self.ledger.bring_back(self.block)
        return self.tensor


@dataclass(frozen=True)
class _Absence:
    block: Block
    nbytes: int
    orders: range  # of the eager nodes that saved it; autograd runs them from last to first
    runs: dict[int, int]  # for the entry of each run that holds it, the stop of that run's calls


class Spill:
    def __init__(self, ledger: Ledger, account: Account, tier: Tier) -> None:
        self._ledger, self._account, self._tier = ledger, account, tier
        self._first_order = _torch.next_node_order()
        self._ends: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._visited: set[int] = set()
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._programs: list[tuple[int, int]] = []  # the order of each one's first node, and its first call
        self._absences: list[_Absence] = []

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Autograd's graph is reached through those of these that stay alive."""
        self._ends.update((id(tensor), tensor) for tensor in tensors)

    def program_begins(self, first_call: int) -> None:
        self._programs.append((_torch.next_node_order(), first_call))

    def _hook_new_nodes(self) -> None:
        waiting = [tensor.grad_fn for tensor in list(self._ends.values())]
        while waiting:
            node = waiting.pop()
            if node is None or (order := _torch.order_of(node)) < self._first_order or order in self._visited:
                continue
            self._visited.add(order)
            waiting += [parent for parent, _ in node.next_functions]
            for tensor, register in _torch.saved_by(node):
                if block := self._account.blocks.get(_torch.storage_id(tensor)):
                    register(functools.partial(self._pack, weakref.proxy(self), block, order), _Saved.unpack)

    @staticmethod
    def _pack(spill: "Spill", block: Block, order: int, tensor: Tensor) -> _Saved:
        saved = _Saved(spill._ledger, block, order, tensor)
        spill._saved.add(saved)
        return saved

    def send(self, runs: Sequence[Run], most_bytes: int | None) -> bool:
        """Returns whether anything left."""
        room = math.inf if most_bytes is None else most_bytes
        with _torch.without_dispatch_modes():
            self._hook_new_nodes()
        orders: dict[Block, list[int]] = {}
        for saved in self._saved:
            orders.setdefault(saved.block, []).append(saved.order)
        holders: dict[int, dict[int, int]] = {}
        held: dict[int, int] = {}
        for run in runs:
            for tensor in run.held():
                held[id(tensor)] = key = _torch.storage_id(tensor)
                holders.setdefault(key, {})[run.entry] = run.first + len(run.bound.sites)
        ours, before = Counter(held.values()), len(self._absences)
        for key, block in list(self._account.blocks.items()):
            storage, found, nbytes = block.storage(), orders.get(block, []), block.nbytes
            if storage is None or not (0 < nbytes <= room and storage.resizable()):
                continue
            if _torch.tensors_using(storage) == ours[key] + len(found) > 0:
                self._ledger.send_away(block, self._tier)
                room -= nbytes
                span = range(min(found), max(found) + 1) if found else range(0)
                self._absences.append(_Absence(block, nbytes, span, holders.get(key, {})))
        return len(self._absences) > before

    def fetch_for(self, run: Run) -> None:
        for absence in self._absences:
            if run.entry in absence.runs:
                self._ledger.bring_back(absence.block)

    def _away(self) -> list[_Absence]:
        return [absence for absence in self._absences if absence.block.parcel is not None]

    def bytes_by_call(self) -> Counter[int]:
        found: Counter[int] = Counter()
        for absence in self._away():
            found[absence.block.born] += absence.nbytes
        return found

    def _stop_of(self, order: int) -> int:
        """Of the stretch in which an eager node was made."""
        later = bisect.bisect_right(self._programs, (order, TO_THE_END))
        return self._programs[later][1] if later < len(self._programs) else TO_THE_END

    def holds(self, retained: bool) -> Iterator[Hold]:
        """The room that the blocks take once backward has brought them back."""
        within: dict[int, list[_Absence]] = {}
        for absence in self._away():
            stops = {self._stop_of(order) for order in (*absence.orders[:1], *absence.orders[-1:])}
            if retained or absence.runs or len(stops) > 1:
                start = 0 if retained else absence.block.born
                yield Hold(absence.nbytes, start, max(*stops, *absence.runs.values(), 0))
            else:
                within.setdefault(stops.pop(), []).append(absence)
        for stop, absences in within.items():
            changes = [(a.orders.start, a.nbytes) for a in absences]
            changes += [(a.orders.stop, -a.nbytes) for a in absences]
            most = max(itertools.accumulate(change for _, change in sorted(changes)))
            yield Hold(most, min(absence.block.born for absence in absences), stop)

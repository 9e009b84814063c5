"""One call of a program, from its forward to its last backward.

Everything but the program's inputs is a cache. Spans, eviction, a plan that changes between forward
and backward, and a second backward all come down to one thing: dropping caches, and replaying calls.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from tightfit import _torch
from tightfit.device.backends import backend_of
from tightfit.planner.chain import Group, Offload
from tightfit.runtime.bound import Bound
from tightfit.runtime.cells import Call, Cell, Watch, alive
from tightfit.runtime.node import attach
from tightfit.runtime.parcel import Parcel

if TYPE_CHECKING:
    from tightfit.runtime.scope import Scope

# Eager lets the caller change an input that backward does not read. Small ones are copied to allow that.
_COPIED_BYTES = 1 << 20


class Run:
    def __init__(self, scope: "Scope", bound: Bound, entry: int, first: int, groups: Sequence[Group]) -> None:
        self.scope, self.bound = scope, bound
        self.default_dtype = torch.get_default_dtype()  # which some of its operators read
        self.entry, self.first = entry, first  # its place among the step's entries, and among its calls
        self.released: dict[int, int] = {}  # the storage of each family that it returned
        self.pinned: Collection[int] = bound.shared  # families that dropping would not free
        self.roots: list[weakref.ref[Cell]] = []
        self._groups = [group for group in groups for _ in group.options]
        self._calls: list[weakref.ref[Call]] = []
        self._cells: list[weakref.ref[Cell] | None] = [None] * len(bound.owners)
        self._watches = {owner: Watch() for owner in bound.shared}
        self._parcels: dict[int, Parcel] = {}  # by the stop of the group that sent them
        self._intact = 0  # the calls before this one hold what their groups say
        self._given_up: Collection[int] = ()  # inputs that go with the call that first reads them
        self._reached = 0  # the last call that backward came to
        self._pass: int | None = None
        self._held_bytes: int | None = None

    def forward(self, inputs: list[Tensor], keep: bool) -> dict[int, Tensor]:
        """Returns the program's outputs by slot. Without `keep`, calls hold nothing that they can replay."""
        bound = self.bound
        live = dict(enumerate(inputs))
        inputs.clear()
        cells = {slot: self._root(slot, tensor) for slot, tensor in live.items()}
        for index, (site, menu) in enumerate(zip(bound.sites, bound.menus, strict=True)):
            call = Call(self, index, [cells[slot] for slot in site.inputs])
            self._calls.append(weakref.ref(call))
            if menu.traits.random:
                call.draws = self.scope.draws(menu.device, menu.traits.draws_on_cpu)
            results = self._try(call)
            if results is None:
                keep, results = False, self._try_with_less(call, list(cells.values()))
            outputs, updates = results
            for position, update in zip(menu.traits.updated_inputs, updates, strict=True):
                slot = site.inputs[position]
                self.scope.before_write(live[slot])
                with torch.no_grad():
                    (live[slot].data if position in menu.traits.quiet_updates else live[slot]).copy_(update)
                cells[slot] = self._root(slot, live[slot], updated=True)
            for slot, output in zip(site.outputs, outputs, strict=True):
                cells[slot] = self._inner(slot, output, call, cells)
            call.watches = [cells[slot].watch for slot in site.inputs + site.outputs]
            live.update(
                zip(site.outputs, attach(call, outputs, [live[slot] for slot in site.inputs]), strict=True)
            )
            results = outputs = updates = output = update = ()  # type: ignore[assignment]
            for slot in site.outputs:
                if slot in bound.program.outputs:
                    self._watches[bound.owners[slot]].follow(live[slot])
            for slot in bound.last_uses[index]:
                del cells[slot]
                if slot not in bound.program.outputs:
                    del live[slot]
            self._after_first_pass(index, keep)
        self._intact = len(bound.sites) if keep else 0
        self.released = {bound.owners[slot]: _torch.storage_id(live[slot]) for slot in bound.program.outputs}
        return {slot: live[slot] for slot in bound.program.outputs}

    def _try(self, call: Call) -> tuple[Sequence[Tensor], Sequence[Tensor]] | None:
        """None if the allocator ran out. By then the error's frames, and so their tensors, are gone."""
        try:
            return self._first_pass(call)
        except torch.OutOfMemoryError:
            if not (self.scope.may_go_on_with_less and self.bound.menus[call.index].traits.replayable):
                raise
        return None

    def _try_with_less(self, call: Call, needed: list[Cell]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """From here on this forward keeps nothing, but for the cells that its later calls read."""
        tensors = [cell.tensor for cell in needed]
        self.scope.go_on_with_less()
        for cell, tensor in zip(needed, tensors, strict=True):
            cell.tensor = tensor
        self._groups = [group for group in self.bound.keeping_nothing() for _ in group.options]
        call.variant = None
        return self._first_pass(call)

    def _first_pass(self, call: Call) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        with contextlib.nullcontext() if call.draws is None else call.draws.making():
            return self._execute(call, self._groups[call.index], replay=False)

    def _root(self, slot: int, tensor: Tensor, updated: bool = False) -> Cell:
        is_weight = type(tensor) is nn.Parameter or isinstance(tensor, nn.Parameter)  # the first is faster
        plain = tensor if is_weight else self.scope.alias(tensor)
        cell = Cell(plain, None, Watch(plain), self.first + self.bound.first_reader[slot])
        self.roots.append(weakref.ref(cell))
        will_be_updated = slot in self.bound.updated and not updated  # which copies it anyway
        exposed = not (is_weight or slot in self.bound.eager_reads or will_be_updated)
        if exposed and tensor.nbytes <= _COPIED_BYTES:
            self.scope.adopt(cell.copy(), cell.born)
        else:
            self.scope.hold(cell)
        return cell

    def _inner(self, slot: int, tensor: Tensor, call: Call, cells: dict[int, Cell]) -> Cell:
        owner = self.bound.owners[slot]
        cell = Cell(
            tensor,
            call,
            cells[owner].watch if owner < self.bound.roots else self._watches.get(owner),
            self.first + call.index,
        )
        self._cells[slot] = weakref.ref(cell)
        if owner < self.bound.roots:
            cell.copied = cells[owner].copied
            self.scope.hold(cell)
        return cell

    def _execute(self, call: Call, group: Group, replay: bool) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """A span's first pass saves nothing. `replay` is its second."""
        saves = replay or not group.span
        if call.variant is None or not self.bound.delicate:
            option = group.options[call.index - group.start] if saves else 0
            call.variant = self.bound.menus[call.index].variants[option]
        label = f"tightfit: {'replay' if replay else 'forward'} {self.bound.sites[call.index].name}"
        with _torch.named_in_traces(label), _torch.below_autograd(), _torch.without_autocast():
            outputs, updates, saved = call.variant.forward([cell.tensor for cell in call.inputs])  # type: ignore[misc]
        call.saved = saved if saves else None
        return outputs, updates

    def _after_first_pass(self, index: int, keep: bool = True) -> None:
        bound, group = self.bound, self._groups[index]
        if index in self._parcels:
            self._parcels[index].finish_leaving()
        for owner in bound.finishes[index]:
            if not keep or bound.is_transient(owner) or (group.span and bound.producer[owner] >= group.start):
                self._drop_family(owner)
        if group.offload is not Offload.NONE and index + 1 == group.stop:
            self._send(group)

    def _send(self, group: Group) -> None:
        bound, call = self.bound, self._calls[group.start]()
        moving = {}
        if call is not None and call.variant is not None and call.saved:
            ours = (call.saved[position] for position in call.variant.private_saved)
            moving = {_torch.storage_id(tensor): tensor.untyped_storage() for tensor in ours}
        for owner in (owner for index in range(group.start, group.stop) for owner in bound.finishes[index]):
            for cell in map(alive, (self._cells[slot] for slot in bound.families[owner])):
                if cell is not None and cell.tensor is not None and owner not in bound.shared:
                    moving[_torch.storage_id(cell.tensor)] = cell.tensor.untyped_storage()
        assert self.scope.tier is not None
        parcel = self._parcels[group.stop] = Parcel(self.scope.tier, moving.values())
        if group.offload is Offload.BLOCKING:
            parcel.finish_leaving()

    def _drop_family(self, owner: int) -> None:
        for slot in self.bound.families[owner]:
            self._drop_cell(slot)

    def _drop_cell(self, slot: int) -> None:
        cell = alive(self._cells[slot])
        replayable = self.bound.menus[self.bound.producer[slot]].traits.replayable
        if cell is not None and replayable and self.bound.owners[slot] not in self.pinned:
            cell.tensor = None

    def _drop_calls(self, start: int, stop: int) -> None:
        for index in range(start, stop):
            call = self._calls[index]()
            if call is not None and self.bound.menus[index].traits.replayable:
                call.saved = None
                for slot in self.bound.sites[index].outputs:
                    self._drop_cell(slot)

    def drop(self, start: int = 0) -> None:
        """Let go of all that the calls from `start` on can compute again."""
        start = 0 if self._parcels else start  # a later group may have sent an earlier one's outputs
        self._drop_calls(start, len(self._calls))
        self._intact, self._held_bytes = min(self._intact, start), None
        self._fetch(after=0)

    def _fetch(self, after: int) -> None:
        for stop in [stop for stop in self._parcels if stop > after]:
            self._parcels[stop].finish_returning()
            del self._parcels[stop]

    def held(self) -> Iterator[Tensor]:
        for cell in map(alive, (*self.roots, *self._cells)):
            if cell is not None and cell.tensor is not None:
                yield cell.tensor
        for call in (ref() for ref in self._calls):
            yield from (call.saved or ()) if call is not None else ()

    def held_in_common(self) -> Iterator[Tensor]:
        """Those of `held` whose storages the caller's code may have seen, but for weights."""
        cells = (*self.roots, *(self._cells[slot] for slot in self.bound.common_slots))
        for cell in map(alive, cells):
            if cell is not None and cell.tensor is not None and type(cell.tensor) is not nn.Parameter:
                yield cell.tensor
        for call in (ref() for ref in self._calls):
            if call is not None and call.saved and call.variant is not None and call.variant.saved_outputs:
                yield from call.saved

    @property
    def held_bytes(self) -> int:
        """Of the storages that only we know of."""
        if self._held_bytes is None or self._pass is not None:
            roots = {
                _torch.storage_id(c.tensor) for c in map(alive, self.roots) if c and c.tensor is not None
            }
            sizes = {_torch.storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in self.held()}
            known = self.scope.ledger.blocks
            own = [n for storage, n in sizes.items() if storage not in roots and storage not in known]
            self._held_bytes = sum(own) + backend_of(self.bound.device).rounding_bytes(own)
        return self._held_bytes

    @property
    def offloaded_bytes(self) -> int:
        return sum(parcel.nbytes for parcel in self._parcels.values())

    def fixed_options(self) -> Iterator[tuple[int, int]]:
        """The calls that must keep to the variant that they ran."""
        for index, (menu, ref) in enumerate(zip(self.bound.menus, self._calls, strict=False)):
            call = ref()
            if (self.bound.delicate or not menu.traits.replayable) and call and call.variant is not None:
                yield self.first + index, menu.variants.index(call.variant)

    def adopt(self, groups: Sequence[Group], pinned: Collection[int], given_up: Collection[int]) -> None:
        """Follow these groups in the coming backward pass."""
        bound, self._given_up = self.bound, given_up
        wanted = [group for group in groups for _ in group.options]
        differs = next(
            (old.start for old, new in zip(self._groups, wanted, strict=True) if old != new), len(wanted)
        )
        stale = {owner for owner, watch in self._watches.items() if watch.changed and self._relies_on(owner)}
        self._groups, self.pinned = wanted, set(pinned) - stale
        start = 0 if stale else min(differs, self._intact)
        if start < len(wanted):
            self.drop(wanted[start].start)
        for owner in bound.shared.intersection(bound.family_last_reader):
            group = wanted[bound.family_last_reader[owner]]
            if owner >= bound.roots and group.span and bound.producer[owner] >= group.start:
                self._drop_family(owner)
                # After `create_graph` they still hold what they saved, and so would not be replayed.
                for call in filter(None, (ref() for ref in self._calls[group.start : group.stop])):
                    call.saved = None

    def _relies_on(self, owner: int) -> bool:
        bound, index = self.bound, self.bound.producer[owner]
        call = self._calls[index]()
        saved = () if call is None or call.variant is None else call.variant.saved_outputs
        return owner in bound.family_last_reader or any(
            bound.owners[bound.sites[index].outputs[p]] == owner for p in saved
        )

    def reach(self, call: Call) -> None:
        """Backward has come to `call`: give it its inputs and saved tensors, and let go of what it
        has passed.
        """
        index, group = call.index, self._groups[call.index]
        if self._pass == self.scope.passes and index >= self._reached and not self.scope.keeps_caches:
            self.drop()  # the engine took another order than the reverse of forward's
            self._pass = None
        if self._pass != self.scope.passes:
            self._pass, self._reached = self.scope.passes, len(self._calls)
            if self._intact <= index:
                self._restore(group.start)
        if not self.scope.keeps_caches:
            self._drop_calls(index + 1, self._reached)
            self._intact = 0
        self._fetch(after=index)
        if call.saved is None:
            self._drop_calls(group.start, index + 1)
            for member in range(group.start, index + 1):
                self._replay(member, second_pass=True)
        self._reached = index
        if index in self._parcels and self._groups[index - 1].offload is Offload.OVERLAPPED:
            self._parcels[index].start_returning()

    def _restore(self, stop: int) -> None:
        """Run the first pass again, from where the calls stop holding what they should."""
        if self._intact <= self.bound.inert:
            self.drop()
        for index in range(self._intact, stop):
            self._replay(index, second_pass=False)
            self._after_first_pass(index)
        if stop in self._parcels:
            self._parcels[stop].finish_leaving()

    def _replay(self, index: int, second_pass: bool) -> None:
        call, menu = self._calls[index](), self.bound.menus[index]
        if call is None or not menu.traits.replayable:
            return
        self.check_unchanged(call, range(len(call.inputs)))
        if menu.traits.random and call.draws is None:
            raise RuntimeError(f"{self.bound.sites[index].name} would have to draw its random numbers again")
        with contextlib.nullcontext() if call.draws is None else call.draws.repeating():
            outputs, _ = self._execute(call, self._groups[index], second_pass)
        for slot, output in zip(self.bound.sites[index].outputs, outputs, strict=True):
            cell = alive(self._cells[slot])
            if cell is not None and cell.tensor is None:
                cell.tensor = output

    def check_unchanged(self, call: Call, positions: Collection[int]) -> None:
        bound, site = self.bound, self.bound.sites[call.index]
        for position in positions:
            cell, owner = call.inputs[position], bound.owners[site.inputs[position]]
            renewable = owner >= bound.roots and bound.menus[bound.producer[owner]].traits.replayable
            if cell.watch is not None and not cell.copied and not renewable and cell.watch.changed:
                assert cell.tensor is not None
                raise RuntimeError(
                    f"fit: backward recomputes {site.name} from {self.scope.name_of(cell.tensor)}, which was "
                    "modified by an inplace operation after forward; change it after backward, or "
                    "change a copy"
                )
        self.scope.rely_on([call.inputs[position] for position in positions], site.name)

    def can_repeat(self, call: Call) -> bool:
        """Whether holding `call` through its backward costs nothing, and lets that backward start again."""
        bound = self.bound
        frees_an_input = any(bound.first_reader[slot] == call.index for slot in self._given_up)
        return bound.menus[call.index].traits.replayable and not frees_an_input

    def hand_over(self, call: Call) -> tuple[list[Tensor | None], list[Tensor]]:
        """The inputs and saved tensors for a call's backward. From here only that holds what it may free."""
        assert call.saved is not None
        inputs, saved = [cell.tensor for cell in call.inputs], list(call.saved)
        if call.variant is not None and call.variant.spends_saved:
            call.saved = None
        if not self.scope.keeps_caches:
            self._drop_calls(call.index, call.index + 1)
            for position in self.bound.freed[call.index]:
                self._drop_cell(self.bound.sites[call.index].inputs[position])
        return inputs, saved

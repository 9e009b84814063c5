"""One forward in flight, and the decisions that keep it within the budget.

A step is known only once it has run. So a forward follows the plan for the step that it expects, and
checks at each graph that it still may. One that has nothing to go by keeps little or nothing. Either
way backward begins by planning for the step as it really went, and replays what that plan wants.
"""

import contextlib
import gc
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tightfit import _torch
from tightfit.capture.outputs import has_its_loss, tensors_in
from tightfit.device.backends import is_host
from tightfit.device.draws import Draws
from tightfit.planner.chain import Group
from tightfit.runtime.bound import Bound
from tightfit.runtime.cells import Cell, alive
from tightfit.runtime.errors import BudgetError
from tightfit.runtime.explain import Verdict
from tightfit.runtime.governor import Governor
from tightfit.runtime.ledger import ledger_of
from tightfit.runtime.notes import Notes, Scratch
from tightfit.runtime.run import Run
from tightfit.runtime.script import Record, part_of
from tightfit.runtime.turns import turn_of
from tightfit.runtime.writes import Comparison, Fingerprints, name_of
from tightfit.zero.reducer import end_step

if TYPE_CHECKING:
    from tightfit.runtime.fitted import Fitted
    from tightfit.runtime.probing import Prober, Reading

_WATCHED_STEPS = 1  # a loop that changes a weight too early does so from the start


class Scope:
    draws = Draws

    def __init__(
        self,
        fitted: "Fitted",
        device: torch.device,
        arguments: Sequence[Tensor],
        written: list[tuple[Tensor, Tensor]] | None,
    ) -> None:
        self.fitted, self._written, self.trial = fitted, written, written is not None
        self.thread = fitted.thread
        self._fingerprints: Fingerprints | None = None
        self.passes = 0  # of backward
        self.keeps_caches = False  # through this backward pass, for the next
        self.inputs = weakref.WeakValueDictionary({id(tensor): tensor for tensor in arguments})
        self._runs: list[weakref.ref[Run]] = []
        self._unsorted: list[weakref.ref[Cell]] = []
        self._holders: dict[int, list[weakref.ref[Cell]]] = {}
        self._pass_id: int | None = None
        self._reached: int | None = None
        self._backward: tuple[Record, Verdict] | None = None  # of the latest pass
        self.mask_readings: dict[Prober, Reading] = {}
        self._open(device)

    def _open(self, device: torch.device) -> None:
        self.fitted.prepare(device)
        self._under_autocast = torch.is_autocast_enabled(device.type)
        self.ledger, self.tier = ledger_of(device, self.thread), self.fitted.tier(device)
        self.notes = Notes(self.ledger, self.tier)
        self.governor = Governor(weakref.proxy(self))
        self.ledger.open(self)

    @property
    def pending(self) -> bool:
        return self.passes == 0

    def rivals(self) -> list["Scope"]:
        """The other forwards in flight on this device, oldest first."""
        return [scope for scope in self.ledger.scopes() if scope is not self]

    def runs(self) -> list[Run]:
        return [run for ref in self._runs if (run := ref()) is not None]

    @property
    def held_bytes(self) -> int:
        return sum(run.held_bytes for run in self.runs())

    @property
    def offloaded_bytes(self) -> int:
        return sum(run.offloaded_bytes for run in self.runs())

    def evict(self) -> None:
        runs = self.runs()
        pinned = self.notes.record(runs, caller_holds=True).pinned
        for run in runs:
            run.pinned = {owner for entry, owner in pinned if entry == run.entry}
            run.drop()
        self.governor.lose_plan()

    def spill(self) -> bool:
        """Returns whether that made room."""
        spill = self.notes.spill
        return spill is not None and spill.send(self.runs(), self.governor.spillable_bytes())

    @property
    def may_go_on_with_less(self) -> bool:
        """A step gets one second chance."""
        return not self.governor.ran_short

    def go_on_with_less(self) -> None:
        """The allocator has run out: drop all that can be computed again, and follow the leanest plan."""
        self.governor.after_shortage()
        if self._backward is not None:
            record, verdict = self._backward
            self._follow(record, self.governor.leanest(verdict))
            self.keeps_caches = False

    def as_refusal(self, error: torch.OutOfMemoryError) -> BudgetError:
        """The error to raise. Other ranks that share an optimizer with this one raise it too."""
        if isinstance(error, BudgetError):
            refusal = error
        else:
            refusal = self.governor.shortage_error()
            refusal.__cause__ = error
        if not self.trial:
            end_step(self.fitted.all_weights(), refusal)
        return refusal

    def adopt(self, tensor: Tensor, born: int) -> None:
        self.ledger.adopt(tensor, self.notes.account, born)

    def alias(self, tensor: Tensor) -> Tensor:
        """With a tensor of our own, the storage's count of users tells whether the caller still has one."""
        ours = tensor.detach()
        if id(tensor) in self.inputs:  # it must stay in the census when the caller lets go
            self.inputs[id(ours)] = ours
        return ours

    def hold(self, cell: Cell) -> None:
        """`cell` shows a tensor that others can write to."""
        self._unsorted.append(weakref.ref(cell))

    def before_write(self, tensor: Tensor) -> None:
        if not _torch.has_plain_storage(tensor):
            return
        key = _torch.storage_id(tensor)
        if self.mask_readings:
            self.mask_readings = {
                p: each for p, each in self.mask_readings.items() if key not in each.storages
            }
        if self.governor.is_gathered(key):
            return
        if self._written is not None and key not in self.notes.account.blocks:
            self._written.append((tensor.data, tensor.detach().to("cpu", copy=True)))
        for scope in self.ledger.scopes():
            scope._protect(key, tensor)

    def _protect(self, key: int, written: Tensor) -> None:
        for ref in self._unsorted:
            if (cell := ref()) is not None and cell.tensor is not None:
                self._holders.setdefault(_torch.storage_id(cell.tensor), []).append(ref)
        self._unsorted.clear()
        for cell in (ref() for ref in self._holders.get(key, ())):
            if (
                cell is not None
                and cell.tensor is not None
                and not cell.copied
                and overlap(cell.tensor, written)
            ):
                self.adopt(cell.copy(), cell.born)

    def note_read(self, tensors: Sequence[Tensor]) -> bool:
        """Returns whether any is new to the census."""
        known, blocks = self.fitted.weights, self.ledger.blocks
        new = [t for t in tensors if id(t) not in known and id(t) not in self.inputs]
        new = [t for t in new if _torch.data_bytes(t) >= 1024 or (t.requires_grad and t.is_leaf)]
        new = [
            t
            for t in new
            if isinstance(t, torch.nn.Parameter)
            or not all(_torch.storage_id(part) in blocks for part in _torch.dense_parts([t]))
        ]
        for tensor in new:
            if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)):
                known[id(tensor)] = tensor
            else:
                self.inputs[id(tensor)] = tensor
        return bool(new)

    def before_eager_operation(self, read: list[Tensor], nbytes: int) -> None:
        """Make room for what it will allocate, or refuse it."""
        new = self.note_read([tensor for tensor in read if _torch.base_of(tensor) is tensor])
        self.governor.make_room_in_eager_code(recount=new, coming_bytes=nbytes)

    def ran_eagerly(self, read: list[Tensor], made: list[Tensor], scratch: Scratch) -> None:
        plain_read, plain_made = (
            [t for t in ts if _torch.has_plain_storage(t)]
            + _torch.dense_parts(t for t in ts if t.layout is not torch.strided)
            for ts in (read, made)
        )
        new = self.note_read([tensor for tensor in read if _torch.base_of(tensor) is tensor])
        before = self.notes.account.nbytes
        self.notes.eager_operation(plain_read, plain_made, scratch)
        if any(tensor.requires_grad for tensor in read):
            self.fitted.note_eager_code()
        if new or self.notes.account.nbytes > before:
            self.governor.make_room_in_eager_code(recount=new)

    def run(self, bound: Bound, inputs: list[Tensor]) -> dict[int, Tensor]:
        if not is_host(bound.device) and is_host(self.ledger.device) and not self._runs:
            self.fitted.device = bound.device  # a function's weights have only now come to light
            self._open(bound.device)
        recount = self.note_read(inputs)
        self.governor.before_program(bound)
        self.notes.program(bound, inputs)
        groups, keep = self.governor.admit(bound, recount)
        run = Run(self, bound, len(self.notes.entries) - 1, self.notes.calls - len(bound.sites), groups)
        self._runs.append(weakref.ref(run))
        outputs = run.forward(inputs, keep)
        for slot, tensor in outputs.items():
            self.adopt(tensor, run.first + bound.producer[bound.owners[slot]])
        if self.notes.spill is not None:
            self.notes.spill.follow(outputs.values())
        return outputs

    def free_bytes(self, inputs: Sequence[Tensor]) -> int:
        """What is left of the budget at this moment."""
        recount = self.note_read(inputs)
        return self.governor.free_bytes(recount) - self.notes.account.nbytes - self.held_bytes

    def has(self, nbytes: int) -> bool:
        return nbytes <= self.free_bytes(())

    def played(self, bound: Bound, inputs: Sequence[Tensor], outputs: Sequence[Tensor], ns: int) -> None:
        self.notes.played(bound.name, inputs, outputs, ns)
        self.governor.after_playing()

    def finish(self, result: Any) -> None:
        tensors = list(filter(_torch.has_plain_storage, tensors_in(result)))
        self.notes.returned(tensors, has_its_loss(result))
        self.governor.after_forward()
        if not self.trial:
            with _torch.without_dispatch_modes(), _torch.without_autocast():
                self._fingerprints = Fingerprints(self._exposed(), self.ledger.device)
        if self.notes.eager_gradients:
            # Backward may begin in eager code, or never reach a node of ours.
            for tensor in tensors:
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(self._before_eager_backward)

    def _before_eager_backward(self, _: Any) -> None:
        try:
            self.backward_reaches(None)
        except torch.OutOfMemoryError as error:
            raise self.as_refusal(error)  # noqa: B904

    def _exposed(self) -> Iterator[Cell]:
        """Those that show the caller's own tensors: weights, buffers and inputs."""
        for cell in (alive(root) for run in self.runs() for root in run.roots):
            if cell is not None and cell.tensor is not None and not cell.copied and cell.tensor.numel():
                key, ours = _torch.storage_id(cell.tensor), self.ledger.blocks
                has_data = cell.tensor.untyped_storage().nbytes() and not cell.tensor.is_meta
                if has_data and key not in ours and not self.governor.is_gathered(key):
                    yield cell

    def name_of(self, tensor: Tensor) -> str:
        return name_of(tensor, self.fitted.module)

    def has_moved(self, cell: Cell) -> bool:
        return self._fingerprints is not None and self._fingerprints.has_moved(cell)

    def rely_on(self, cells: Sequence[Cell], reader: str) -> None:
        """`reader` is about to be recomputed from these. Raises if they are known to have changed."""
        if self._fingerprints is not None:
            self._fingerprints.rely_on(cells, reader, self.compare, wait=self.fitted.steps <= _WATCHED_STEPS)

    def compare(self, changed: Tensor, tensors: Sequence[Tensor]) -> Comparison:
        comparison = Comparison(changed, tensors, self.fitted.module)
        self.fitted.audit.add(comparison)
        return comparison

    def abandon(self) -> None:
        """Forward has raised. Its traceback may keep us alive for long, so give back what we can."""
        self.passes += 1
        for run in self.runs():
            run.pinned = ()
            with contextlib.suppress(torch.OutOfMemoryError):  # in bringing back what is offloaded
                run.drop()

    def backward_reaches(self, run: Run | None) -> None:
        with turn_of(self.thread):
            self._reach(run)

    def _refuse_late_autocast(self) -> None:
        late = torch.is_autocast_enabled(self.ledger.device.type) and not self._under_autocast
        menus = (menu for run in self.runs() for menu in run.bound.menus) if late else ()
        if any(menu.traits.autocast_matters for menu in menus) and not torch.is_grad_enabled():
            raise RuntimeError(
                "fit: backward runs under autocast and forward did not, so plain PyTorch would round the "
                "gradients in a way that was not planned; call backward outside the autocast block"
            )

    def _reach(self, run: Run | None) -> None:
        if self._pass_id != _torch.backward_pass_id():
            self._refuse_late_autocast()
            try:
                self._begin_backward()
            except BudgetError:
                gc.collect()  # the caller's garbage may be all that holds the outputs
                try:
                    self._begin_backward()
                except BudgetError:
                    if not self.spill():
                        raise
                    self._begin_backward()
        if run is not None and run.entry != self._reached:
            self._reached = run.entry
            for later in self.runs() if not self.keeps_caches else ():
                if later.entry > run.entry:
                    later.drop()
            if self.notes.spill is not None:
                self.notes.spill.fetch_for(run)

    def _begin_backward(self) -> None:
        runs = self.runs()
        record = self.notes.record(runs, caller_holds=True, retained=_torch.backward_keeps_graph())
        fixed = list(itertools.chain.from_iterable(run.fixed_options() for run in runs))
        self._follow(record, self.governor.before_backward(record, fixed))

    def _follow(self, record: Record, verdict: Verdict) -> None:
        schedule = verdict.decision.schedule
        for run in self.runs():
            groups: list[Group] = part_of(schedule, run.first, run.bound)
            pinned, given_up = (
                {slot for entry, slot in found if entry == run.entry}
                for found in (record.pinned, record.given_up)
            )
            run.adopt(groups, pinned, given_up)
        plain = not any(group.span or group.offload.value for group in schedule)
        ample = 2 * verdict.decision.outcome.peak_bytes <= verdict.room.free_bytes and not verdict.least
        # The graph that `create_graph` builds holds every input anyway.
        self.keeps_caches = _torch.backward_keeps_graph() and ((plain and ample) or torch.is_grad_enabled())
        self.fitted.stepped(verdict, first_pass=self.pending)
        self._pass_id, self._reached, self._backward = _torch.backward_pass_id(), None, (record, verdict)
        self.passes += 1


def overlap(one: Tensor, other: Tensor) -> bool:
    def reach(tensor: Tensor) -> tuple[int, int]:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        first = _torch.address(tensor)
        return first, first + (last + 1) * tensor.itemsize

    (start, stop), (other_start, other_stop) = reach(one), reach(other)
    return bool(one.numel() and other.numel()) and start < other_stop and other_start < stop

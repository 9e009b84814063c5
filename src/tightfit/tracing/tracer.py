"""Takes note of how one forward goes."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tightfit import _torch
from tightfit.device.backends import backend_of
from tightfit.executor.program import SizedProgram
from tightfit.memory.ledger import Account
from tightfit.memory.snapshot import Leaf, Lifetime
from tightfit.tape.tape import Tape
from tightfit.tracing.forecast import Cost
from tightfit.tracing.stretches import Operator, Stretch
from tightfit.tracing.trace import CALLERS_LOSS, EagerStretch, ProgramCall

# A loss outside the fitted call may hold this many tensors of its input's size, in forward and in
# backward, in at least fp32. A cross-entropy's backward takes three, and a mean square's four.
_LOSS_COPIES = (3, 4)


class StepTracer:
    """Is told of each program and eager operation. It counts in the tape's positions."""

    def __init__(self, account: Account, tape: Tape) -> None:
        self.account, self.tape, self._device = account, tape, account.ledger.device
        self.largest_step_bytes = 0  # that one eager operation has added
        self.entries: list[ProgramCall | EagerStretch | Stretch] = []
        self.starts: list[int] = []  # of the entries
        self.has_marks = self.has_programs = False
        self.leaves: dict[int, Leaf] = {}
        self.eager_gradients = False  # some of the step's backward is plain autograd's
        self.flows: dict[Any, Lifetime] = {}  # gradients that wait for their maker's turn
        self.returned_storages: set[int] = set()
        self.loss_reads: dict[int, int] = {}  # the bytes of each storage that the caller's loss may save
        self.notes: dict[str, None] = {}  # why something is not recomputed
        self._begin_stretch()

    def _begin_stretch(self) -> None:
        self.stretch, self._has_allocated = Stretch(self.tape.position), False
        self._visits: Counter[Hashable] = Counter()
        self._first_life = len(self.tape.holding.lives)

    def _add(self, entry: ProgramCall | EagerStretch | Stretch, start: int) -> None:
        self.entries.append(entry)
        self.starts.append(start)

    def end_stretch(self) -> None:
        lives = self.tape.holding.lives[self._first_life :]
        is_used = (life.droppable and life.activation() is not None for life in lives)
        if self.stretch.operators and (self._has_allocated or self.stretch.backward_bytes or any(is_used)):
            self._add(self.stretch, self.stretch.start)
        self._begin_stretch()

    def anchor(self, place: Hashable) -> Hashable:
        """For the next operator."""
        self._visits[place] += 1
        return place, self._visits[place]

    def eager_operation(
        self, read: Sequence[Tensor], made: Sequence[Tensor], cost: Cost, anchor: Hashable
    ) -> None:
        known, before = {_torch.storage_id(tensor) for tensor in read}, self.account.nbytes
        fresh = [tensor for tensor in made if _torch.storage_id(tensor) not in known]
        for tensor in fresh:
            self.account.adopt(_torch.storage_of(tensor), self.tape.position)
        if not made or made[0].device != self._device:
            cost = Cost()
        added = self.account.nbytes + cost.forward_bytes - before
        self._has_allocated |= added > 0
        self.largest_step_bytes = max(self.largest_step_bytes, added)
        only_views = not fresh and not any(tensor is source for tensor in made for source in read)
        backward_bytes = self._backward_of(read, made, cost, only_views)
        self._note(Operator(anchor, self.account.base_bytes, cost.forward_bytes, backward_bytes, cost.ns))

    def _note(self, operator: Operator) -> None:
        if self.tape.position != self.stretch.stop:  # a program has just run
            self._begin_stretch()
        self.stretch.operators.append(operator._replace(anchor=None) if self.tape.in_function else operator)
        self.tape.position += 1

    def _backward_of(
        self, read: Sequence[Tensor], made: Sequence[Tensor], cost: Cost, only_views: bool
    ) -> int:
        """Its gradients, and more for sums and copies. A weight's gradient is a leaf's."""
        sources = list(filter(_torch.is_differentiable, read))
        if not (sources and made and torch.is_grad_enabled()):
            return 0
        self.eager_gradients, position = True, self.tape.position
        for tensor in () if only_views else (*read, *made):
            if block := self.account.blocks.get(_torch.storage_id(tensor)):
                block.maybe_saved = True
        for tensor in sources:
            self._gradient(tensor, position, position + tensor.is_leaf)
        is_part = only_views and made[0].numel() < sources[0].numel()  # its gradient is made whole with zeros
        if only_views and not is_part:
            return 1
        own = self._bytes_of([tensor for tensor in sources if is_part or not _of_a_weight(tensor)])
        return max(
            1, own + max((own + self._bytes_of(made)) // 2 * cost.makes_temporaries, cost.backward_bytes)
        )

    def _bytes_of(self, tensors: Sequence[Tensor]) -> int:
        flowing = (tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex())
        return sum(tensor.nbytes for tensor in flowing if tensor.device == self._device)

    def function(self, read: Sequence[Tensor], made: Sequence[Tensor], start: int) -> None:
        """An `autograd.Function` began there. Its backward is thought to take twice what its forward did."""
        inner = self.stretch.operators[max(0, start - self.stretch.start) :]
        passing = (
            max((each.base_bytes + each.scratch_bytes for each in inner), default=0) - self.account.base_bytes
        )
        backward_bytes = self._backward_of(read, made, Cost(0, 2 * max(0, passing)), only_views=False)
        self._note(Operator(None, self.account.base_bytes, 0, backward_bytes))

    @property
    def passing_bytes(self) -> int:
        """The most that the present stretch has held beyond what it holds now."""
        return max(0, self.stretch.peak_bytes - self.account.base_bytes)

    def passed(self, nbytes: int) -> None:
        """Eager code held this much for a moment, unwatched."""
        if nbytes:
            self._note(Operator(None, self.account.base_bytes, nbytes))
            self._has_allocated = True

    def replayed(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], ns: int) -> None:
        """To the rest of the step, a CUDA graph is one eager operation."""
        self.end_stretch()
        self.eager_operation(inputs, outputs, Cost(), None)
        backward_bytes = self.stretch.backward_bytes + self._bytes_of(outputs)
        self._add(
            EagerStretch(name, self.account.base_bytes, backward_bytes, "CUDA graph", ns), self.stretch.start
        )
        self._begin_stretch()

    def _gradient(self, tensor: Tensor, start: int, stop: int) -> None:
        """The positions from `start` up to `stop` read `tensor`. Its gradient waits for its maker's turn."""
        if tensor.device != self._device:
            return
        if tensor.is_leaf:
            known = self.leaves.get(id(tensor))
            first = start if known is None else known.start
            is_plain = type(tensor) is nn.Parameter and not tensor.is_sparse
            nbytes = (not is_plain and _torch.data_bytes(tensor)) or tensor.numel() * tensor.itemsize
            nbytes += backend_of(tensor.device).rounding_bytes([nbytes])
            self.leaves[id(tensor)] = Leaf(id(tensor), nbytes, first, stop)
        elif _torch.has_plain_storage(tensor) and not _of_a_weight(tensor):
            live = self.tape.live(tensor)
            key, born = (_torch.storage_id(tensor), 0) if live is None else (live.first, live.first.born)
            if live is None or born < start:
                nbytes = max(tensor.nbytes, self.flows[key].nbytes if key in self.flows else 0)
                self.flows[key] = Lifetime(nbytes, born, stop)

    def program(self, program: SizedProgram, inputs: Sequence[Tensor]) -> None:
        self.end_stretch()
        first = self.tape.position
        for slot, readers in program.gradient_readers.items():
            if slot < program.roots:
                self._gradient(inputs[slot], first + readers[0], first + readers[-1])
        self.has_marks, self.has_programs = self.has_marks or program.marked, True
        follows = self.tape.may_replay and not program.needs_bitwise_replay
        self._add(ProgramCall(program, self.account.base_bytes, (), follows), first)

    def returned(self, tensors: Sequence[Tensor], with_loss: bool) -> None:
        self.end_stretch()
        self.returned_storages, position = (
            {_torch.storage_id(tensor) for tensor in tensors},
            self.tape.position,
        )
        outputs = [tensor for tensor in tensors if _torch.is_differentiable(tensor) and tensor.numel() > 1]
        if outputs and not with_loss:
            for tensor in outputs:
                self._gradient(tensor, position, position)
            largest = max(tensor.numel() * max(4, tensor.itemsize) for tensor in outputs)
            forward, backward = (count * largest for count in _LOSS_COPIES)
            backward += largest - max(tensor.nbytes for tensor in outputs)  # it saves a wider copy
            self.loss_reads = {_torch.storage_id(tensor): tensor.nbytes for tensor in outputs}
            self._add(EagerStretch(CALLERS_LOSS, self.account.base_bytes + forward, backward), position)


def _of_a_weight(tensor: Tensor) -> bool:
    base = _torch.base_of(tensor)
    return base.is_leaf and base.requires_grad

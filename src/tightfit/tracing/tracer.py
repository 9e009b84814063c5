"""Takes note of how one forward goes, and sums it up as a trace."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tightfit import _torch
from tightfit.device.backends import backend_of
from tightfit.executor.cells import alive
from tightfit.executor.program import SizedProgram
from tightfit.executor.run import ProgramRun
from tightfit.memory.ledger import Account
from tightfit.memory.saved import SavedTensors
from tightfit.memory.snapshot import TO_THE_END, Leaf, Lifetime
from tightfit.tracing.forecast import Scratch
from tightfit.tracing.trace import EagerStretch, Entry, ProgramCall, Trace

# A loss outside the fitted call may hold this many tensors of its input's size, in forward and in
# backward, in at least fp32. A cross-entropy's backward takes three, and a mean square's four.
_LOSS_COPIES = (3, 4)


class StepTracer:
    """Is told of each program and eager operation, and works out what the step holds around them."""

    def __init__(self, account: Account, saved: SavedTensors) -> None:
        self.account, self._saved, self._device = account, saved, account.ledger.device
        self.largest_step_bytes = 0  # that one eager operation has added
        self.entries: list[Entry] = []
        self.calls, self.has_marks = 0, False
        self.leaves: dict[int, Leaf] = {}
        self.eager_gradients = False  # some of the step's backward is plain autograd's
        self._flows: dict[Any, Lifetime] = {}  # gradients that pass between programs and eager code
        self._returned: set[int] = set()
        self._loss_reads: dict[int, int] = {}  # the bytes of each storage that the caller's loss may save
        self._peak_bytes = self._backward_bytes = 0

    def _add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.calls += entry.length
        self._peak_bytes = self._backward_bytes = 0

    def end_stretch(self) -> None:
        if self._peak_bytes or self._backward_bytes:
            most = max(self._peak_bytes, self.account.nbytes)
            self._add(EagerStretch("eager code", most, self._backward_bytes))

    def eager_operation(self, read: Sequence[Tensor], made: Sequence[Tensor], scratch: Scratch) -> None:
        known = {_torch.storage_id(tensor) for tensor in read}
        fresh = [tensor for tensor in made if _torch.storage_id(tensor) not in known]
        before = self.account.nbytes
        for tensor in fresh:
            self.account.adopt(tensor, self.calls)
        if not made or made[0].device != self._device:
            scratch = Scratch()
        if (peak_bytes := self.account.nbytes + scratch.forward_bytes) > before:
            self._peak_bytes = max(self._peak_bytes, peak_bytes)
            self.largest_step_bytes = max(self.largest_step_bytes, peak_bytes - before)
        self._saved.follow(made)
        sources = list(filter(_torch.is_differentiable, read))
        if sources and made and torch.is_grad_enabled():
            self.eager_gradients = True
            only_views = not fresh and not any(tensor is source for tensor in made for source in read)
            for tensor in () if only_views else (*read, *made):
                if block := self.account.blocks.get(_torch.storage_id(tensor)):
                    block.maybe_saved = True
            for tensor in sources:
                self._gradient(tensor, self.calls, self.calls + 1)
            # Its tangent, its gradients, and more for sums and copies. A weight's gradient is a leaf's.
            flowing = [t for t in (*sources, *made) if t.grad_fn is not None or not t.requires_grad]
            flowing = [t for t in flowing if t.is_floating_point() or t.is_complex()]
            own = sum(t.nbytes for t in flowing if t.device == self._device and not _of_a_weight(t))
            self._backward_bytes = max(self._backward_bytes, 1, own + max(own // 2, scratch.backward_bytes))

    @property
    def passing_bytes(self) -> int:
        """The most that the present stretch has held beyond what it holds now."""
        return max(0, self._peak_bytes - self.account.nbytes)

    def passed(self, nbytes: int) -> None:
        """Eager code held this much for a moment, unwatched."""
        if nbytes:
            self._peak_bytes = max(self._peak_bytes, self.account.nbytes + nbytes)

    def replayed(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], ns: int) -> None:
        """To the rest of the step, a CUDA graph is one eager operation."""
        self.end_stretch()
        self.eager_operation(inputs, outputs, Scratch())
        self._add(EagerStretch(name, self.account.nbytes, self._backward_bytes, "CUDA graph", ns))

    def _gradient(self, tensor: Tensor, start: int, stop: int) -> None:
        """The calls from `start` up to `stop` read `tensor`. Its gradient waits for its maker's turn."""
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
            key = _torch.storage_id(tensor)
            block = self.account.blocks.get(key)
            if block is None or block.born < start:
                self._flows[block or key] = Lifetime(tensor.nbytes, block.born if block else 0, stop)

    def program(self, program: SizedProgram, inputs: Sequence[Tensor]) -> None:
        self.end_stretch()
        for slot, readers in program.gradient_readers.items():
            if slot < program.roots:
                self._gradient(inputs[slot], self.calls + readers[0], self.calls + readers[-1])
        self._saved.program_begins(self.calls)
        self.has_marks |= program.marked
        self._add(ProgramCall(program, self.account.nbytes))

    def returned(self, tensors: Sequence[Tensor], with_loss: bool) -> None:
        self.end_stretch()
        self._returned = {_torch.storage_id(tensor) for tensor in tensors}
        outputs = [tensor for tensor in tensors if _torch.is_differentiable(tensor) and tensor.numel() > 1]
        if outputs and not with_loss:
            for tensor in outputs:
                self._gradient(tensor, self.calls, self.calls)
            largest = max(tensor.numel() * max(4, tensor.itemsize) for tensor in outputs)
            forward, backward = (count * largest for count in _LOSS_COPIES)
            self._loss_reads = {_torch.storage_id(tensor): tensor.nbytes for tensor in outputs}
            self._add(EagerStretch("the caller's loss", self.account.nbytes + forward, backward))

    def trace(self, runs: Sequence[ProgramRun], caller_holds: bool = True, retained: bool = False) -> Trace:
        """Without `caller_holds`, it is the best case: the caller keeps nothing that was returned."""
        ours: Counter[int] = Counter()
        for tensor in {id(tensor): tensor for run in runs for tensor in run.held_in_common()}.values():
            ours[_torch.storage_id(tensor)] += 1
        readers: dict[int, list[tuple[ProgramRun, int, int]]] = {}
        for run in runs:
            for slot, cell in enumerate(map(alive, run.roots)):
                if cell is not None and cell.tensor is not None and type(cell.tensor) is not nn.Parameter:
                    readers.setdefault(_torch.storage_id(cell.tensor), []).append((run, slot, cell.born))
        lifetimes, kept, given_up = list(self._flows.values()), set(), set()
        for key, block in list(self.account.blocks.items()):
            storage = block.storage()
            outside = storage is not None and _torch.tensors_using(storage) > ours[key]
            if outside and caller_holds and (key in self._returned or not block.maybe_saved):
                lifetimes.append(Lifetime(block.nbytes, 0, TO_THE_END))
                kept.add(key)
            elif outside and block.maybe_saved:
                lifetimes.append(Lifetime(block.nbytes, 0 if retained else block.born, TO_THE_END))
            elif key in readers:
                (run, slot, born), *others = readers[key]
                simple = run.program.is_simple_chain and not (others or retained)
                start = born if simple else 0 if retained else block.born
                lifetimes.append(Lifetime(block.nbytes, start, TO_THE_END))
                if simple and ours[key] == 1 and block.handle is None:
                    given_up.add((run.first, slot))
        # By the time that backward reaches us, that loss has let go of them.
        let_go = sum(nbytes for key, nbytes in self._loss_reads.items() if key not in kept)
        lifetimes.append(Lifetime(let_go, max(0, self.calls - 1), TO_THE_END))
        lifetimes += self._saved.lifetimes(retained)
        pinned = ((run.first, owner) for run in runs for owner, key in run.released.items() if key in kept)
        seen = tuple(self.entries), tuple(self.leaves.values()), tuple(lifetimes)
        return Trace(*seen, frozenset(pinned), frozenset(given_up), spilled=self._saved.bytes_by_call())


def _of_a_weight(tensor: Tensor) -> bool:
    base = _torch.base_of(tensor)
    return base.is_leaf and base.requires_grad

"""One program's forward and backward as two CUDA graphs, with the tensors that they read and write.

Weights are read where they lie. Other inputs are copied in, and all results are copied out, so nothing
that the caller holds is ever written again.
"""

import threading
import weakref
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tightfit import _torch
from tightfit.device.draws import drawing_again, random_state
from tightfit.device.fingerprints import fingerprints
from tightfit.device.graphs import Recorder
from tightfit.device.tiers import PinnedTier
from tightfit.planner.chain import Group
from tightfit.runtime.bound import Bound
from tightfit.runtime.cells import Cell, copy_with_strides, spanned
from tightfit.runtime.run import Run
from tightfit.runtime.scope import overlap


class _Stage:
    """What a run needs of its scope, when nothing is left to decide."""

    passes, keeps_caches, may_go_on_with_less = 1, False, False

    def __init__(self, tier: PinnedTier | None) -> None:
        self.tier, self.thread = tier, threading.get_ident()
        self._cells: weakref.WeakSet[Cell] = weakref.WeakSet()

    def draws(self, device: torch.device, on_host: bool) -> None:
        """A recording cannot read or set the generator, so its plan draws nothing twice."""

    def hold(self, cell: Cell) -> None:
        self._cells.add(cell)

    def before_write(self, tensor: Tensor) -> None:
        for cell in self._cells:
            if cell.tensor is not None and not cell.copied and overlap(cell.tensor, tensor):
                cell.copy()

    def backward_reaches(self, run: Run) -> None:
        pass

    def has_moved(self, cell: Cell) -> bool:
        return False

    def rely_on(self, cells: Sequence[Cell], reader: str) -> None:
        """The recording compares the weights itself."""

    def as_refusal(self, error: torch.OutOfMemoryError) -> torch.OutOfMemoryError:
        """It only ends the recording, and the step runs without one."""
        return error


class Recording:
    def __init__(
        self,
        bound: Bound,
        groups: Sequence[Group],
        inputs: Sequence[Tensor],
        without_tangent: Collection[int],
        planned_bytes: int,
        tier: PinnedTier | None,
    ) -> None:
        """`without_tangent`: the slots of the outputs that get no gradient.

        The graphs keep host addresses too, so `tier` must be theirs alone.
        """
        self.bound, self.without_tangent = bound, frozenset(without_tangent)
        self.taken_by: weakref.ref[Any] | None = None  # the forward whose saved tensors it holds
        self._recorder = recorder = Recorder(bound.device)
        self._tier = tier
        in_place = [
            isinstance(t, nn.Parameter) and slot not in bound.updated for slot, t in enumerate(inputs)
        ]
        self._addresses = {slot: t.data_ptr() for slot, t in enumerate(inputs) if in_place[slot]}
        # New leaves have none of the user's hooks, and no history on another stream.
        own = [
            nn.Parameter(t.detach() if stays else copy_with_strides(t), t.requires_grad)
            for t, stays in zip(inputs, in_place, strict=True)
        ]
        self.in_place = [slot for slot in self._addresses if inputs[slot].numel()]
        self._copies = {slot: t.data for slot, t in enumerate(own) if not in_place[slot]}
        self.differentiable = [slot for slot in bound.gradient_readers if slot < bound.roots]

        # Of the weights, before each pass. Whether they differ is read later.
        self._prints = torch.zeros(2, len(self.in_place), dtype=torch.int32, device=bound.device)

        def fingerprint(row: int) -> None:
            if self.in_place:
                self._prints[row] = fingerprints([own[slot] for slot in self.in_place], bound.device)

        def forward() -> dict[int, Tensor]:
            fingerprint(0)
            stage: Any = _Stage(self._tier)
            with torch.enable_grad():
                return Run(stage, bound, 0, 0, groups).forward(list(own), keep=True)

        def tangents_for(outputs: dict[int, Tensor]) -> dict[int, Tensor]:
            wanted = (s for s, t in outputs.items() if t.requires_grad and s not in self.without_tangent)
            return {slot: torch.zeros_like(outputs[slot]) for slot in wanted}

        def backward(outputs: dict[int, Tensor], tangents: dict[int, Tensor]) -> Sequence[Tensor | None]:
            fingerprint(1)
            ends, sources = [outputs[slot] for slot in tangents], [own[slot] for slot in self.differentiable]
            return torch.autograd.grad(ends, sources, list(tangents.values()), allow_unused=True)

        with _torch.untouched_by_caller(), drawing_again(random_state(bound.device)):
            with recorder.rehearsing():
                outputs = forward()
                backward(outputs, tangents_for(outputs))
                del outputs
            self._forward, outputs = recorder.record(forward)
            self._tangents = tangents_for(outputs)
            self._backward, self._gradients = recorder.record(partial(backward, outputs, self._tangents))
        self.constant_outputs = {slot for slot, tensor in outputs.items() if not tensor.requires_grad}
        self._outputs = {slot: tensor.detach() for slot, tensor in outputs.items()}
        del outputs
        pool_bytes, self.idle_bytes = recorder.pool_bytes()
        copies = (*self._copies.values(), *self._tangents.values())
        self.nbytes = max(pool_bytes, planned_bytes) + sum(t.untyped_storage().nbytes() for t in copies)
        self.idle_bytes += max(0, planned_bytes - pool_bytes)

    @property
    def is_taken(self) -> bool:
        return self.taken_by is not None and self.taken_by() is not None

    def reads(self, inputs: Sequence[Tensor]) -> bool:
        """Whether these weights lie where they did."""
        return all(inputs[slot].data_ptr() == address for slot, address in self._addresses.items())

    def forward(self, inputs: Sequence[Tensor]) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """Returns the outputs, and the new values of the inputs that it changes, by slot."""
        for slot, copy in self._copies.items():
            spanned(copy).copy_(spanned(inputs[slot]))
        self._forward()
        outputs = {slot: copy_with_strides(tensor) for slot, tensor in self._outputs.items()}
        return outputs, {slot: self._copies[slot] for slot in self.bound.updated if slot in self._copies}

    def backward(self, tangents: dict[int, Tensor]) -> list[Tensor | None]:
        for slot, tangent in tangents.items():
            self._tangents[slot].copy_(tangent.to_dense())
        self._backward()
        self.taken_by = None
        copies = iter(_torch.copies([gradient for gradient in self._gradients if gradient is not None]))
        return [None if gradient is None else next(copies) for gradient in self._gradients]

    def weights_changed(self) -> Tensor:
        """Between the latest forward and its backward, for each of `in_place`."""
        return self._prints[0] != self._prints[1]

    def finish(self) -> None:
        """Wait until its memory may go to other uses."""
        self._recorder.wait()

"""One program's forward and backward as two CUDA graphs, with the tensors that they read and write.

Weights are read where they lie. Other inputs are copied in, and all results are copied out, so nothing
that the caller holds is ever written again.
"""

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
from tightfit.executor.audit import Audit
from tightfit.executor.cells import copy_with_strides, spanned
from tightfit.executor.context import Callbacks, Context
from tightfit.executor.forward import run_forward
from tightfit.executor.program import SizedProgram
from tightfit.executor.run import ProgramRun
from tightfit.planner.chain import Group
from tightfit.planner.simulate import Outcome


class Recording:
    """The two graphs of one program under one schedule."""

    def __init__(
        self,
        program: SizedProgram,
        groups: Sequence[Group],
        planned: Outcome,
        inputs: Sequence[Tensor],
        without_tangent: Collection[int],
        tier: PinnedTier | None,
    ) -> None:
        """The graphs keep host addresses too, so `tier` must be theirs alone."""
        self.program, self.without_tangent = program, frozenset(without_tangent)  # slots of outputs
        self.taken_by: weakref.ref[Any] | None = None  # the forward whose saved tensors it holds
        recorder = Recorder(program.device)
        self._tier, self.ns = tier, planned.ns
        weights = (slot for slot, tensor in enumerate(inputs) if isinstance(tensor, nn.Parameter))
        self._addresses = {slot: inputs[slot].data_ptr() for slot in weights if slot not in program.updated}
        self.in_place = [slot for slot in self._addresses if inputs[slot].numel()]
        self._copies = {s: copy_with_strides(t) for s, t in enumerate(inputs) if s not in self._addresses}
        # New leaves have none of the user's hooks, and no history on another stream.
        own = [nn.Parameter(self._copies.get(s, t).data, t.requires_grad) for s, t in enumerate(inputs)]
        self.differentiable = [slot for slot in program.gradient_readers if slot < program.roots]
        prints = self._prints = torch.zeros(2, len(self.in_place), dtype=torch.int32, device=program.device)

        def fingerprint(row: int) -> None:
            if self.in_place:
                prints[row] = fingerprints([own[slot] for slot in self.in_place], program.device)

        def forward() -> dict[int, Tensor]:
            fingerprint(0)
            run = ProgramRun(Context(tier, Audit(None)), Callbacks(), program, groups, 0)
            with torch.enable_grad():
                return run_forward(run, list(own), keep=True)

        def tangents_for(outputs: dict[int, Tensor]) -> dict[int, Tensor]:
            wanted = (s for s, t in outputs.items() if t.requires_grad and s not in self.without_tangent)
            return {slot: torch.zeros_like(outputs[slot]) for slot in wanted}

        def backward(outputs: dict[int, Tensor], tangents: dict[int, Tensor]) -> Sequence[Tensor | None]:
            fingerprint(1)
            ends, sources = [outputs[slot] for slot in tangents], [own[slot] for slot in self.differentiable]
            return torch.autograd.grad(ends, sources, list(tangents.values()), allow_unused=True)

        with _torch.untouched_by_caller(), drawing_again(random_state(program.device)):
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
        self.nbytes = max(pool_bytes, planned.peak_bytes) + sum(t.untyped_storage().nbytes() for t in copies)
        self.idle_bytes += max(0, planned.peak_bytes - pool_bytes)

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
        return outputs, {slot: self._copies[slot] for slot in self.program.updated if slot in self._copies}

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

"""One playing of a recording, as one node in eager autograd.

The recording serves one plain backward. For anything else (a second pass, `create_graph`, other outputs
in use, a recording that was evicted) the program runs again from its inputs, unrecorded and in budget.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tightfit import _torch
from tightfit.device.draws import drawing_again, own_random_state
from tightfit.runtime.cells import Watch, copy_with_strides
from tightfit.runtime.node import FREED, MODIFIED
from tightfit.runtime.recording import Recording
from tightfit.runtime.scope import Scope
from tightfit.runtime.turns import turn_of


def play(scope: Scope, recording: Recording, inputs: list[Tensor]) -> dict[int, Tensor]:
    take = _Take(scope, recording, inputs)
    with torch.no_grad():
        outputs, updates = recording.forward(inputs)
        for slot, update in updates.items():
            take.inputs[slot] = copy_with_strides(inputs[slot])
            scope.before_write(inputs[slot])
            (inputs[slot].data if slot in take.bound.quietly_updated else inputs[slot]).copy_(update)
    take.versions = [_torch.version(tensor) for tensor in take.inputs]
    with torch.enable_grad():
        results = _Node.apply((take, outputs), *(inputs[slot] for slot in take.sources))
    outputs.update(zip(take.ends, results, strict=True))
    for slot in take.bound.eagerly_saved_outputs:
        take.watches.append(Watch())
        take.watches[-1].follow(outputs[slot])
    recording.taken_by = weakref.ref(take)
    return outputs


class _Take:
    def __init__(self, scope: Scope, recording: Recording, inputs: Sequence[Tensor]) -> None:
        self.scope, self.bound, self.inputs = scope, recording.bound, list(inputs)
        self.sources = recording.differentiable
        self.ends = [slot for slot in self.bound.program.outputs if slot not in recording.constant_outputs]
        self.versions: list[int] = []
        self.watches: list[Watch] = []
        self._recording = weakref.ref(recording)
        random = any(menu.traits.random for menu in self.bound.menus)
        self._random_state = own_random_state(self.bound.device) if random else {}

    def backward(self, tangents: dict[int, Tensor]) -> Sequence[Tensor | None]:
        changed = [s for s, t in enumerate(self.inputs) if _torch.version(t) != self.versions[s]]
        read = (s in self.bound.eager_reads or isinstance(self.inputs[s], nn.Parameter) for s in changed)
        if any(read) or any(watch.changed for watch in self.watches):
            raise RuntimeError(MODIFIED.format(name=self.bound.name))
        self.scope.backward_reaches(None)
        recording, unused = self._recording(), frozenset(self.ends).difference(tangents)
        if recording is not None and recording.taken_by is not None and recording.taken_by() is self:
            if unused == recording.without_tangent and not torch.is_grad_enabled():
                gradients = recording.backward(tangents)
                weights = [self.inputs[slot] for slot in recording.in_place]
                comparison = self.scope.compare(recording.weights_changed(), weights)
                comparison.readers = dict.fromkeys(range(len(weights)), self.bound.name)
                return gradients
            recording.taken_by = None
            del recording
            self.scope.fitted.recordings.missed(self.bound, unused)
        if changed:
            raise RuntimeError(MODIFIED.format(name=self.bound.name))
        return self._unrecorded(tangents)

    def _unrecorded(self, tangents: dict[int, Tensor]) -> Sequence[Tensor | None]:
        differentiably, device = torch.is_grad_enabled(), self.bound.device
        with torch.enable_grad(), drawing_again(self._random_state):
            inputs = [self._again(slot, differentiably) for slot in range(len(self.inputs))]
            scope = Scope(self.scope.fitted, device, inputs, None)
            scope.passes = 1  # it is no step of its own
            outputs = scope.run(self.bound, list(inputs))
            scope.finish(list(outputs.values()))
        return torch.autograd.grad(
            [outputs[slot] for slot in tangents],
            [inputs[slot] for slot in self.sources],
            list(tangents.values()),
            create_graph=differentiably,
            allow_unused=True,
        )

    def _again(self, slot: int, with_history: bool) -> Tensor:
        """A tensor at which the gradient stops, and that fires none of the user's hooks."""
        tensor = self.inputs[slot]
        if slot in self.bound.updated:
            return copy_with_strides(tensor)
        return tensor.view_as(tensor) if with_history else nn.Parameter(tensor.detach(), tensor.requires_grad)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: tuple[_Take, dict[int, Tensor]], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.take, outputs = work
        ctx.set_materialize_grads(False)
        return tuple(outputs[slot] for slot in ctx.take.ends)

    @staticmethod
    @_torch.uncaptured
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(tangent is None for tangent in given):
            return (None,) * len(ctx.needs_input_grad)
        take: _Take | None = ctx.take
        if take is None:
            raise RuntimeError(FREED)
        if not _torch.backward_keeps_graph():
            ctx.take = None
        tangents = {slot: t for slot, t in zip(take.ends, given, strict=True) if t is not None}
        try:
            with turn_of(take.scope.thread):
                return (None, *take.backward(tangents))
        except torch.OutOfMemoryError as error:
            raise take.scope.as_refusal(error)  # noqa: B904

"""Decides which programs are recorded as CUDA graphs, within how much memory, and when they go.

A step has settled once it repeats with no more memory resident than before. Its programs then share the
room that the rest of the step leaves. A recording that is lost waits twice as long each time before it
is made again, so that recording never becomes the step's main cost.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor

from tightfit.device.backends import backend_of, is_host
from tightfit.device.progress import say
from tightfit.device.sizes import format_size
from tightfit.device.tiers import PinnedTier
from tightfit.planner.chain import Chain
from tightfit.planner.choose import Planner
from tightfit.runtime.bound import Bound
from tightfit.runtime.explain import Verdict
from tightfit.runtime.recent import Recent
from tightfit.runtime.recording import Recording
from tightfit.runtime.scope import Scope
from tightfit.runtime.script import Stretch
from tightfit.runtime.take import play

if TYPE_CHECKING:
    from tightfit.runtime.fitted import Fitted

_REMEMBERED = 256
_PLANNED_SHARE = 0.85  # of an allowance: a pool cannot pack its blocks perfectly


@dataclass
class _History:
    """Of one program at one size."""

    resident_bytes: int = 0  # the most so far
    repeats: int = 0  # since that grew, or since a recording was lost
    patience: int = 1
    allowance_bytes: int = 0
    step: frozenset[Bound] = frozenset()
    without_tangent: frozenset[int] = frozenset()
    seconds: float = 0
    refused: bool = False


class Recordings:
    def __init__(self) -> None:
        self.kept: dict[Bound, Recording] = {}
        self._histories: Recent[Bound, _History] = Recent(_REMEMBERED)

    def _history(self, bound: Bound) -> _History:
        return self._histories.get(bound) or self._histories.put(bound, _History())

    def settle(self, verdict: Verdict) -> None:
        """Called with each step's plan."""
        room, script = verdict.room, verdict.decision.script
        bounds = list(dict.fromkeys(bound for _, bound in script.visits()))
        stretches = [entry for entry in script.entries if isinstance(entry, Stretch)]
        outside = max(script.backward_bytes, default=0)
        outside += max((max(s.forward_bytes, s.backward_bytes) for s in stretches), default=0)
        outside += sum(_copied_bytes(bound) for bound in bounds)
        spare = min(room.free_bytes - outside, room.budget - verdict.step_bytes)
        shares = [bound.least_forward_bytes + bound.gradient_bytes + 1 for bound in bounds]
        resident = room.residents.total + room.loose_bytes
        for bound, share in zip(bounds, shares, strict=True):
            history = self._history(bound)
            history.repeats = history.repeats + 1 if resident <= history.resident_bytes else 0
            history.resident_bytes = max(history.resident_bytes, resident)
            history.allowance_bytes, history.step = spare * share // sum(shares), frozenset(bounds)

    def run(self, scope: Scope, bound: Bound, inputs: list[Tensor]) -> dict[int, Tensor] | None:
        """The program's outputs, or None if it must run unrecorded."""
        history, recording = self._history(bound), self.kept.get(bound)
        due = history.repeats >= history.patience and not history.refused
        if scope.trial or (not due if recording is None else recording.is_taken):
            return None
        free_bytes = scope.free_bytes(inputs) - _copied_bytes(bound)
        if recording is None:
            recording = self._record(scope, bound, inputs, min(history.allowance_bytes, free_bytes))
        elif free_bytes < 0 or not recording.reads(inputs):
            del recording
            self.discard(bound)
            return None
        if recording is None:
            return None
        scope.ledger.recordings.add(self)
        outputs = play(scope, recording, inputs)
        scope.played(bound, inputs, list(outputs.values()), round(history.seconds * 1e9))
        return outputs

    def _record(self, scope: Scope, bound: Bound, inputs: list[Tensor], allowance: int) -> Recording | None:
        fitted = scope.fitted
        history, why = self._history(bound), _obstacle(fitted, bound, inputs)
        history.refused = why is not None or not any(slot < bound.roots for slot in bound.gradient_readers)
        if not history.refused:
            try:
                self.kept[bound] = self._within(scope, bound, inputs, allowance)
            except _NoRoom as error:
                why, history.repeats, history.patience = str(error), 0, 2 * history.patience
            except RuntimeError as error:
                why, history.refused = f"recording failed: {str(error).strip().splitlines()[0]}", True
        if why is not None:
            backend_of(bound.device).empty_cache()  # a pool may have been made in vain
            fitted.note_region(bound.name, f"it runs without a CUDA graph, because {why}")
        return self.kept.get(bound)

    def _within(self, scope: Scope, bound: Bound, inputs: list[Tensor], allowance: int) -> Recording:
        fitted, history = scope.fitted, self._history(bound)
        # Threads copy to files, and no graph can hold that.
        tier = scope.tier if isinstance(scope.tier, PinnedTier) else None
        link = None if tier is None else tier.bytes_per_ns
        host_bytes = max(0, scope.governor.spillable_bytes() or 0)
        room = int(_PLANNED_SHARE * allowance) - _copied_bytes(bound) + bound.gradient_bytes
        while True:
            planner = _planner(bound, link, host_bytes, fitted.options.manual)
            least = fitted.options.budget.least and planner.floor_bytes <= room
            schedule = planner.leanest if least else planner.within(room)
            if schedule is None:
                raise _NoRoom(f"its pool needs {format_size(planner.floor_bytes)}, which the budget lacks")
            chosen = (bound.menus[i].variants[o] for g in schedule for i, o in enumerate(g.options, g.start))
            waiting = [variant for variant in chosen if not variant.is_ready]
            if not waiting:
                break
            for variant in waiting:
                variant.prepare()
        say("recording %s as CUDA graphs", bound.name)
        outcome = planner.outcome(schedule)
        loan = tier and tier.lend(outcome.host_bytes)
        recording = Recording(bound, schedule, inputs, history.without_tangent, outcome.peak_bytes, loan)
        if recording.nbytes > allowance:
            raise _NoRoom(f"its pool took {format_size(recording.nbytes)}, which the budget lacks")
        history.seconds = outcome.ns / 1e9
        return recording

    def missed(self, bound: Bound, without_tangent: frozenset[int]) -> None:
        """A backward came that the recording could not serve."""
        self._history(bound).without_tangent = without_tangent
        self.discard(bound)

    def discard(self, bound: Bound) -> None:
        history = self._history(bound)
        history.repeats, history.patience = 0, 2 * history.patience
        if bound in self.kept:
            self.kept.pop(bound).finish()
            backend_of(bound.device).empty_cache()  # or its pool would be freed only by running out

    def evict(self, sparing: Bound | None) -> bool:
        """The oldest. With `sparing`, none that is in use or that belongs to that program's step."""
        for bound in sorted(self.kept, key=lambda each: self.kept[each].is_taken):
            if sparing is None or not (self.kept[bound].is_taken or sparing in self._history(bound).step):
                self.discard(bound)
                return True
        return False


class _NoRoom(Exception):
    pass


def _obstacle(fitted: "Fitted", bound: Bound, inputs: list[Tensor]) -> str | None:
    if fitted.wrapping().covered:
        return "FSDP2 moves its weights"
    if not all(menu.traits.replayable for menu in bound.menus):
        return "it has a custom operator"
    on_host = any(menu.traits.draws_on_cpu for menu in bound.menus) and not is_host(bound.device)
    if on_host or any(tensor.device != bound.device for tensor in inputs):
        return "part of it runs on the CPU"
    if any(slot >= bound.roots for slot in bound.updated):
        return "it changes a tensor that an earlier segment made"
    return None


def _copied_bytes(bound: Bound) -> int:
    """A playing makes these outside the pool: its outputs, their tangents, and all its gradients at once."""
    return 2 * bound.shared_bytes + bound.gradient_bytes


def _planner(bound: Bound, link: float | None, host_bytes: int, manual: bool) -> Planner:
    """For the program alone, with all its gradients staying to the end."""
    pinned = {owner for owner in bound.shared if owner >= bound.roots}
    backward = [bound.shared_bytes + made for made in bound.gradients_made_bytes]
    calls = [
        replace(call, replayable=call.replayable and not menu.traits.random)
        for call, menu in zip(bound.calls(0, pinned, (), 0, backward), bound.menus, strict=True)
    ]
    marked = bound.as_marked(offload=False) if manual else None
    usable = marked is not None and all(
        calls[index].replayable for group in marked if group.span for index in range(group.start, group.stop)
    )
    return Planner(Chain(tuple(calls), link, host_bytes), tuple(marked) if marked and usable else None)

"""Decides which programs are recorded as CUDA graphs, within how much memory, and when they go.

A step has settled once it repeats with no more memory resident than before. Its programs then share the
room that the rest of the step leaves. A recording that is lost waits twice as long each time before it
is made again, so that recording never becomes the step's main cost.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from tightfit._recent import Recent
from tightfit.cuda_graphs.recording import Recording
from tightfit.device.backends import backend_of, is_host
from tightfit.device.progress import say
from tightfit.device.sizes import format_size
from tightfit.device.tiers import PinnedTier
from tightfit.executor.program import SizedProgram
from tightfit.planner.chain import Chain
from tightfit.planner.choose import Planner

_REMEMBERED = 256
_PLANNED_SHARE = 0.85  # of an allowance: a pool cannot pack its blocks perfectly


class RecordingTerms(NamedTuple):
    """How a program may be recorded."""

    free_bytes: int
    tier: PinnedTier | None
    host_bytes: int
    manual: bool
    least: bool
    under_fsdp: bool


@dataclass
class _Standing:
    """How near one program at one size is to being recorded."""

    resident_bytes: int = 0  # the most so far
    repeats: int = 0  # since that grew, or since a recording was lost
    patience: int = 1
    allowance_bytes: int = 0
    step: frozenset[SizedProgram] = frozenset()
    without_tangent: frozenset[int] = frozenset()
    refused: bool = False


class _NoRoom(Exception):
    """The budget cannot hold a recording's pool."""


class Recordings:
    """A fitted model's recordings."""

    def __init__(self, note: Callable[[str, str], None]) -> None:
        """`note` is told which program runs unrecorded, and why."""
        self.kept: dict[SizedProgram, Recording] = {}
        self._standings: Recent[SizedProgram, _Standing] = Recent(_REMEMBERED)
        self._note = note

    def _standing(self, program: SizedProgram) -> _Standing:
        return self._standings.get(program) or self._standings.put(program, _Standing())

    def settle(self, programs: Sequence[SizedProgram], spare_bytes: int, resident_bytes: int) -> None:
        """After each step, with its distinct programs and what the rest of it left of the budget."""
        shares = [program.least_forward_bytes + program.gradient_bytes + 1 for program in programs]
        for program, share in zip(programs, shares, strict=True):
            standing = self._standing(program)
            standing.repeats = standing.repeats + 1 if resident_bytes <= standing.resident_bytes else 0
            standing.resident_bytes = max(standing.resident_bytes, resident_bytes)
            standing.allowance_bytes, standing.step = spare_bytes * share // sum(shares), frozenset(programs)

    def is_due(self, program: SizedProgram) -> bool:
        """Whether it has a recording that is free, or should get one now."""
        standing, recording = self._standing(program), self.kept.get(program)
        is_settled = standing.repeats >= standing.patience and not standing.refused
        return not recording.is_taken if recording else is_settled

    def obtain(self, program: SizedProgram, inputs: list[Tensor], terms: RecordingTerms) -> Recording | None:
        """None if the program must run unrecorded."""
        if program not in self.kept:
            self._record(program, inputs, terms)
        elif terms.free_bytes < copied_bytes(program) or not self.kept[program].reads(inputs):
            self._discard(program)
        return self.kept.get(program)

    def _record(self, program: SizedProgram, inputs: list[Tensor], terms: RecordingTerms) -> None:
        standing, why = self._standing(program), _obstacle(program, inputs, terms)
        trains = any(slot < program.roots for slot in program.gradient_readers)
        standing.refused = why is not None or not trains
        if not standing.refused:
            try:
                allowance = min(standing.allowance_bytes, terms.free_bytes - copied_bytes(program))
                self.kept[program] = _recorded(program, inputs, standing.without_tangent, allowance, terms)
            except _NoRoom as error:
                why, standing.repeats, standing.patience = str(error), 0, 2 * standing.patience
            except RuntimeError as error:
                why, standing.refused = f"recording failed: {str(error).strip().splitlines()[0]}", True
        if why is not None:
            backend_of(program.device).empty_cache()  # a pool may have been made in vain
            self._note(program.name, f"it runs without a CUDA graph, because {why}")

    def missed(self, program: SizedProgram, without_tangent: frozenset[int]) -> None:
        """A backward came that the recording could not serve."""
        self._standing(program).without_tangent = without_tangent
        self._discard(program)

    def _discard(self, program: SizedProgram) -> None:
        standing = self._standing(program)
        standing.repeats, standing.patience = 0, 2 * standing.patience
        if program in self.kept:
            backend_of(program.device).synchronize()  # before its memory goes to other uses
            del self.kept[program]
            backend_of(program.device).empty_cache()  # or its pool would be freed only by running out

    def evict(self, sparing: SizedProgram | None) -> bool:
        """The oldest. With `sparing`, none that is in use or that belongs to that program's step."""
        for program in sorted(self.kept, key=lambda each: self.kept[each].is_taken):
            is_spared = self.kept[program].is_taken or sparing in self._standing(program).step
            if sparing is None or not is_spared:
                self._discard(program)
                return True
        return False


def copied_bytes(program: SizedProgram) -> int:
    """A replay makes these outside the pool: its outputs, their tangents, and all its gradients at once."""
    return 2 * program.shared_bytes + program.gradient_bytes


def _obstacle(program: SizedProgram, inputs: list[Tensor], terms: RecordingTerms) -> str | None:
    if terms.under_fsdp:
        return "FSDP2 moves its weights"
    if any(menu.traits.has_custom_operator for menu in program.menus):
        return "it has a custom operator"
    on_host = any(menu.traits.draws_on_cpu for menu in program.menus) and not is_host(program.device)
    if on_host or any(tensor.device != program.device for tensor in inputs):
        return "part of it runs on the CPU"
    if any(slot >= program.roots for slot in program.updated):
        return "it changes a tensor that an earlier segment made"
    return None


def _recorded(
    program: SizedProgram, inputs: list[Tensor], unused: frozenset[int], allowance: int, terms: RecordingTerms
) -> Recording:
    room = int(_PLANNED_SHARE * allowance) - copied_bytes(program) + program.gradient_bytes
    while True:
        planner = _planner(program, terms)
        schedule = planner.leanest if terms.least and planner.floor_bytes <= room else planner.within(room)
        if schedule is None:
            raise _NoRoom(f"its pool needs {format_size(planner.floor_bytes)}, which the budget lacks")
        if not (waiting := list(program.unready(schedule))):
            break
        for _, variant in waiting:
            variant.prepare()
    say("recording %s as CUDA graphs", program.name)
    outcome = planner.outcome(schedule)
    loan = terms.tier and terms.tier.lend(outcome.host_bytes)
    recording = Recording(program, schedule, outcome, inputs, unused, loan)
    if recording.nbytes > allowance:
        raise _NoRoom(f"its pool took {format_size(recording.nbytes)}, which the budget lacks")
    return recording


def _planner(program: SizedProgram, terms: RecordingTerms) -> Planner:
    """For the program alone, with all its gradients staying to the end."""
    pinned = {owner for owner in program.shared if owner >= program.roots}
    backward = [program.shared_bytes + made for made in program.gradients_made_bytes]
    calls = [
        replace(call, replayable=call.replayable and not menu.traits.random)
        for call, menu in zip(program.calls(0, pinned, {}, 0, backward), program.menus, strict=True)
    ]
    marked = tuple(program.as_marked(offload=False)) if terms.manual else ()
    usable = all(call.replayable for g in marked if g.span for call in calls[g.start : g.stop])
    chain = Chain(tuple(calls), None if terms.tier is None else terms.tier.bytes_per_ns, terms.host_bytes)
    return Planner(chain, marked if marked and usable else None)

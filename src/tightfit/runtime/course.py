"""Keeps a forward's place in the plan that it follows."""

import itertools
from collections.abc import Hashable

from tightfit.executor.program import SizedProgram
from tightfit.executor.run import by_call
from tightfit.planner.chain import Group, part_of
from tightfit.runtime.policy import StepPlan
from tightfit.tracing.trace import ProgramCall, TapedStretch
from tightfit.tracing.tracer import StepTracer

_ALIKE = 1.25  # a stretch that has grown by more is cut anew


class Course:
    """Tells the tape which call of the plan each position belongs to."""

    def __init__(self, plan: StepPlan, tracer: StepTracer) -> None:
        self.plan, self._tracer, self._holding = plan, tracer, tracer.tape.holding
        self._firsts = [0, *itertools.accumulate(entry.length for entry in plan.trace.entries)]
        self._holding.follow([], by_call(plan.schedule) or None)
        self._stretch: object = None
        self._anchors: dict[Hashable, int] = {}
        self._expected: TapedStretch | None = None
        self._cuts: list[int] = []

    def _come_to(self, call: int, position: int) -> None:
        starts = self._holding.starts
        if len(starts) <= call:
            starts += [position if starts else 0] * (call - len(starts)) + [position]
            self._holding.begin_call(call)

    def operator(self, anchor: Hashable) -> None:
        """Before an uncaptured operator."""
        tracer, entries = self._tracer, self.plan.trace.entries
        stretch, number, position = tracer.stretch, len(tracer.entries), tracer.tape.position
        if stretch is not self._stretch and number < len(entries):
            expected, first = entries[number], self._firsts[number]
            self._stretch, self._anchors, self._cuts, self._expected = stretch, {}, [], None
            if isinstance(expected, TapedStretch):
                self._expected, self._anchors = (
                    expected,
                    dict(zip(expected.anchors, itertools.count(first + 1))),
                )
                self._come_to(first, position)
        elif not tracer.tape.in_function and self._anchors.get(anchor, -1) >= len(self._holding.starts):
            self._come_to(self._anchors[anchor], position)
            self._cuts.append(position)
        if self._expected is not None and stretch is self._stretch:
            is_alike = len(stretch.operators) <= _ALIKE * self._expected.operators
            stretch.cuts = self._cuts if is_alike and len(self._cuts) == len(self._anchors) else None

    def passing_outputs(self) -> set[int]:
        """Those of the program that was traced last which the user's code is expected to let go of."""
        expected = self.plan.trace.entries[len(self._tracer.entries) - 1]
        assert isinstance(expected, ProgramCall)
        return {slot for slot, value in expected.handed if not value.shared}

    def program(self, program: SizedProgram) -> list[Group]:
        """Before the program that was traced last. Returns its groups."""
        first, position = self._firsts[len(self._tracer.entries) - 1], self._tracer.tape.position
        self._come_to(first, position)
        self._holding.starts += range(position + 1, position + program.length)
        return part_of(self.plan.schedule, first, program.length)

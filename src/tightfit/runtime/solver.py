"""Turns a trace into the planner's chain, and remembers the planner's answers."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tightfit._recent import Recent
from tightfit.device.progress import say
from tightfit.executor.program import SizedProgram
from tightfit.memory.snapshot import MemorySnapshot
from tightfit.planner.chain import Call, Chain, Group, Option, Schedule
from tightfit.planner.choose import Planner
from tightfit.tracing.trace import Entry, ProgramCall, Trace, slots_of

_PLANNERS = 64
_START = operator.attrgetter("start")


class Terms(NamedTuple):
    """How a step may be planned."""

    manual: bool = False  # the user's marks decide
    link_bytes_per_ns: float | None = None  # None: nothing can be offloaded
    host_bytes: int | None = None  # None: any amount can


class Solver:
    """Gives the planner for a step. Equal steps share one, so a settled loop never searches."""

    def __init__(self) -> None:
        self.plans = self.builds = 0
        self._planners: Recent[tuple[object, ...], Planner] = Recent(_PLANNERS)

    def planner(self, snapshot: MemorySnapshot, trace: Trace, terms: Terms) -> Planner:
        forward, backward = snapshot.forward_bytes, backward_bytes(snapshot, trace)
        key = (trace.entries, trace.pinned, trace.given_up, trace.fixed, backward, forward, terms)
        if (planner := self._planners.get(key)) is None:
            chain = Chain(_calls(trace, forward, backward), *terms[1:])
            only = _as_marked(trace, terms.link_bytes_per_ns is not None) if terms.manual else None
            planner = self._planners.put(key, Planner(chain, only))
            self.plans += 1
        return planner

    def had_to_compile(self, trace: Trace, schedule: Schedule) -> bool:
        """Compile the schedule's variants. Only then is their cost known, which may change the plan."""
        fixed = dict(trace.fixed)
        waiting = {
            variant: program.sites[index].name
            for first, program in placed(trace.entries)
            for index, variant in program.unready(part_of(schedule, first, program))
            if first + index not in fixed
        }
        for number, (variant, name) in enumerate(waiting.items(), 1):
            say("compiling %d of %d: %s, to %s", number, len(waiting), name, variant.name)
            variant.prepare()
        if waiting:
            self.builds, self._planners = self.builds + 1, Recent(_PLANNERS)
        return bool(waiting)


def backward_bytes(snapshot: MemorySnapshot, trace: Trace) -> tuple[int, ...]:
    """What is held during each call's backward, whatever the plan."""
    count = sum(entry.length for entry in trace.entries)
    changes = [0] * (count + 1)
    for nbytes, start, stop in (*trace.lifetimes, *snapshot.gradients(trace.leaves)):
        if start < min(stop, count):
            changes[start] += nbytes
            changes[min(stop, count)] -= nbytes
    return tuple(itertools.accumulate(changes[:-1]))


def placed(entries: Iterable[Entry]) -> Iterator[tuple[int, SizedProgram]]:
    """Each program, with the index of its first call."""
    first = 0
    for entry in entries:
        if isinstance(entry, ProgramCall):
            yield first, entry.program
        first += entry.length


def part_of(schedule: Schedule, first: int, program: SizedProgram) -> list[Group]:
    """One program's groups, numbered as in that program."""
    start, stop = (bisect.bisect_left(schedule, at, key=_START) for at in (first, first + program.length))
    return [Group(g.start - first, g.options, g.span, g.offload) for g in schedule[start:stop]]


def _calls(trace: Trace, forward_bytes: int, bases: tuple[int, ...]) -> tuple[Call, ...]:
    calls: list[Call] = []
    for entry in trace.entries:
        backward = list(bases[len(calls) : len(calls) + entry.length])
        if isinstance(entry, ProgramCall):
            held = slots_of(trace.pinned, len(calls)), slots_of(trace.given_up, len(calls))
            calls += entry.program.calls(len(calls), *held, forward_bytes + entry.base_bytes, backward)
        else:
            option = Option(entry.action, entry.ns, 0, 0, entry.forward_bytes, entry.backward_bytes)
            calls.append(Call(entry.name, (option,), (), forward_bytes, backward[0], False, False))
    for index, choice in trace.fixed:
        calls[index] = replace(calls[index], options=(calls[index].options[choice],))
    return tuple(calls)


def _as_marked(trace: Trace, offload: bool) -> Schedule:
    schedule, fixed = list[Group](), dict(trace.fixed)
    for entry in trace.entries:
        first = schedule[-1].stop if schedule else 0
        for group in entry.program.as_marked(offload) if isinstance(entry, ProgramCall) else [Group(0, (0,))]:
            options = tuple(0 if i in fixed else o for i, o in enumerate(group.options, first + group.start))
            schedule.append(replace(group, start=first + group.start, options=options))
    return tuple(schedule)

"""A step as it was seen to go, and the planner's chain for it."""

import bisect
import itertools
import operator
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from tightfit.planner.chain import Call, Chain, Group, Option, Schedule
from tightfit.runtime.bound import Bound

TO_THE_END = 1 << 60  # a stop beyond any call
_START = operator.attrgetter("start")


@dataclass(frozen=True)
class Visit:
    """A call of a program."""

    bound: Bound
    base_bytes: int  # what the step had made, and still held, when it began


@dataclass(frozen=True)
class Stretch:
    """Code that ran eagerly."""

    name: str
    forward_bytes: int  # the most that the step held meanwhile
    backward_bytes: int  # what its backward is thought to add
    action: str = "eager"
    ns: int = 0


Entry = Visit | Stretch


def length(entry: Entry) -> int:
    return len(entry.bound.sites) if isinstance(entry, Visit) else 1


class Hold(NamedTuple):
    """Bytes that are held during the backward of the calls from `start` up to `stop`."""

    nbytes: int
    start: int
    stop: int


class Leaf(NamedTuple):
    """A weight. Its gradient waits during the calls from `start` up to `stop`, and is whole after that."""

    tensor: "weakref.ref[Tensor]"
    nbytes: int
    start: int
    stop: int


@dataclass(frozen=True)
class Script:
    """All that the planner's answer depends on, but for the room."""

    entries: tuple[Entry, ...]
    pinned: frozenset[tuple[int, int]]  # families that the caller holds, by entry and owner
    given_up: frozenset[tuple[int, int]]  # inputs that only their program holds, by entry and slot
    backward_bytes: tuple[int, ...]  # for each call
    forward_bytes: int  # held throughout forward, but not in backward
    fixed: tuple[tuple[int, int], ...] = ()  # calls that are left with one of their options

    def chain(self, link_bytes_per_ns: float | None, host_bytes: int | None) -> Chain:
        calls: list[Call] = []
        for position, entry in enumerate(self.entries):
            backward = list(self.backward_bytes[len(calls) : len(calls) + length(entry)])
            if isinstance(entry, Visit):
                pinned, given_up = (
                    {s for at, s in found if at == position} for found in (self.pinned, self.given_up)
                )
                forward = self.forward_bytes + entry.base_bytes
                calls += entry.bound.calls(len(calls), pinned, given_up, forward, backward)
            else:
                option = Option(entry.action, entry.ns, 0, 0, entry.forward_bytes, entry.backward_bytes)
                calls.append(Call(entry.name, (option,), (), self.forward_bytes, backward[0], False, False))
        for index, choice in self.fixed:
            calls[index] = replace(calls[index], options=(calls[index].options[choice],))
        return Chain(tuple(calls), link_bytes_per_ns, host_bytes)

    def visits(self) -> list[tuple[int, Bound]]:
        """Each program, with the index of its first call."""
        firsts = itertools.accumulate(map(length, self.entries), initial=0)
        return [
            (first, e.bound) for first, e in zip(firsts, self.entries, strict=False) if isinstance(e, Visit)
        ]

    def joined(self, groups: Iterable[Iterable[Group]]) -> Schedule:
        """The schedule that has these groups for the programs, in their order."""
        remaining, schedule = iter(groups), list[Group]()
        for entry in self.entries:
            first = schedule[-1].stop if schedule else 0
            own = next(remaining) if isinstance(entry, Visit) else [Group(0, (0,))]
            schedule += [replace(group, start=first + group.start) for group in own]
        fixed = dict(self.fixed)
        return tuple(
            replace(g, options=tuple(0 if i in fixed else o for i, o in enumerate(g.options, g.start)))
            for g in schedule
        )


def part_of(schedule: Schedule, first: int, bound: Bound) -> list[Group]:
    """One program's groups, numbered as in that program."""
    start, stop = (bisect.bisect_left(schedule, at, key=_START) for at in (first, first + len(bound.sites)))
    return [Group(g.start - first, g.options, g.span, g.offload) for g in schedule[start:stop]]


@dataclass(frozen=True)
class Record:
    """What one step showed, and so the best guess at the next."""

    entries: tuple[Entry, ...]
    pinned: frozenset[tuple[int, int]]
    holds: tuple[Hold, ...]
    leaves: tuple[Leaf, ...]
    given_up: frozenset[tuple[int, int]] = frozenset()
    drift_bytes: int = 0  # how much more was resident when backward began than when forward did

    def script(
        self, gradients: Iterable[Hold], forward_bytes: int, fixed: Iterable[tuple[int, int]] = ()
    ) -> Script:
        count = sum(map(length, self.entries))
        changes = [0] * (count + 1)
        for nbytes, start, stop in (*self.holds, *gradients):
            if start < min(stop, count):
                changes[start] += nbytes
                changes[min(stop, count)] -= nbytes
        backward = tuple(itertools.accumulate(changes[:-1]))
        return Script(self.entries, self.pinned, self.given_up, backward, forward_bytes, tuple(fixed))

    def scaled(self, bounds: list[Bound]) -> "Record":
        """A guess for the same programs at other sizes: what lies around them grows as their outputs do."""
        visits = [entry for entry in self.entries if isinstance(entry, Visit)]
        old, new = sum(v.bound.shared_bytes for v in visits), sum(bound.shared_bytes for bound in bounds)
        remaining = iter(bounds)

        def scale(nbytes: int) -> int:
            return -(-nbytes * max(new, 1) // max(old, 1))

        entries = tuple(
            Visit(next(remaining), scale(entry.base_bytes))
            if isinstance(entry, Visit)
            else replace(
                entry, forward_bytes=scale(entry.forward_bytes), backward_bytes=scale(entry.backward_bytes)
            )
            for entry in self.entries
        )
        return replace(
            self, entries=entries, holds=tuple(h._replace(nbytes=scale(h.nbytes)) for h in self.holds)
        )

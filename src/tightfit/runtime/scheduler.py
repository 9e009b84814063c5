"""A fitted model's memory of its steps, and the schedules for them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tightfit.capture.programs import Program
from tightfit.device.progress import say
from tightfit.planner.chain import Schedule
from tightfit.planner.choose import Planner
from tightfit.planner.simulate import Outcome
from tightfit.runtime.bound import Bound, SiteUntraceable
from tightfit.runtime.recent import Recent
from tightfit.runtime.script import Record, Script, Visit, part_of
from tightfit.variants.library import Library
from tightfit.variants.variant import Variant

if TYPE_CHECKING:
    from tightfit.capture.ops import Expr

_SIZES = 512
_PLANNERS = 64


@dataclass(frozen=True)
class Decision:
    script: Script
    planner: Planner
    schedule: Schedule

    @property
    def outcome(self) -> Outcome:
        return self.planner.outcome(self.schedule)


@dataclass(frozen=True)
class Terms:
    """How a step may be planned."""

    manual: bool
    link_bytes_per_ns: float | None
    host_bytes: int | None


class Scheduler:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.plans = self.builds = 0
        self._bounds: Recent[tuple[Program, tuple[int, ...]], Bound] = Recent(_SIZES)
        self._records: Recent[tuple[Program, tuple[int, ...]], Record] = Recent(_SIZES)
        self._latest: Recent[Program, Record] = Recent(_PLANNERS)
        self._planners: Recent[tuple[Script, Terms], Planner] = Recent(_PLANNERS)

    def bound(self, program: Program, sizes: "dict[Expr, int]") -> Bound:
        key = (program, tuple(sizes.values()))
        return self._bounds.get(key) or self._bounds.put(key, Bound(program, sizes, self.library))

    def remember(self, record: Record) -> None:
        first = next((entry.bound for entry in record.entries if isinstance(entry, Visit)), None)
        if first is not None:
            self._records.put((first.program, tuple(first.sizes.values())), record)
            self._latest.put(first.program, record)

    def guess(self, first: Bound) -> Record | None:
        """How a step that begins with this program will probably go."""
        record = self._records.get((first.program, tuple(first.sizes.values())))
        other = self._latest.get(first.program)
        if record is not None or other is None:
            return record
        old = [entry.bound for entry in other.entries if isinstance(entry, Visit)]
        changed = dict(zip(old[0].sizes.values(), first.sizes.values(), strict=True))
        try:
            rest = [
                self.bound(b.program, {s: changed.get(n, n) for s, n in b.sizes.items()}) for b in old[1:]
            ]
        except SiteUntraceable:  # the guessed sizes make no sense
            return None
        return other.scaled([first, *rest])

    def planner(self, script: Script, terms: Terms) -> Planner:
        planner = self._planners.get((script, terms))
        if planner is None:
            offload = terms.link_bytes_per_ns is not None
            only = script.joined(b.as_marked(offload) for _, b in script.visits()) if terms.manual else None
            chain = script.chain(terms.link_bytes_per_ns, terms.host_bytes)
            planner = self._planners.put((script, terms), Planner(chain, only))
            self.plans += 1
        return planner

    def decide(self, script: Script, terms: Terms, room_bytes: int | None) -> Decision | None:
        """The fastest schedule within the room, or the leanest if the room is None.

        Its variants are ready.
        """
        while True:
            planner = self.planner(script, terms)
            schedule = planner.leanest if room_bytes is None else planner.within(room_bytes)
            if schedule is None:
                return None
            waiting = {variant: name for variant, name in _variants(script, schedule) if not variant.is_ready}
            if not waiting:
                return Decision(script, planner, schedule)
            # A variant's true cost is known only once it is compiled, and may change the answer.
            for number, (variant, name) in enumerate(waiting.items(), 1):
                say("compiling %d of %d: %s, to %s", number, len(waiting), name, variant.name)
                variant.prepare()
            self.builds += 1
            self._planners.clear()


def _variants(script: Script, schedule: Schedule) -> Iterator[tuple[Variant, str]]:
    """Each with the name of its call."""
    fixed = dict(script.fixed)
    for first, bound in script.visits():
        for group in part_of(schedule, first, bound):
            for index, option in enumerate(group.options, group.start):
                if first + index not in fixed:
                    yield bound.menus[index].variants[option], bound.sites[index].name

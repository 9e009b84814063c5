"""A step as it was seen to go. It holds no tensor."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

from tightfit.executor.program import SizedProgram
from tightfit.memory.snapshot import Leaf, Lifetime


@dataclass(frozen=True)
class ProgramCall:
    """A call of a program."""

    program: SizedProgram
    base_bytes: int  # what the step had made, and still held, when it began

    @property
    def length(self) -> int:
        return self.program.length


@dataclass(frozen=True)
class EagerStretch:
    """Code that ran outside any program. To the planner it is one call, with no choice."""

    name: str
    forward_bytes: int  # the most that the step held meanwhile
    backward_bytes: int  # what its backward is thought to add
    action: str = "eager"
    ns: int = 0
    length: ClassVar[int] = 1


Entry = ProgramCall | EagerStretch


@dataclass(frozen=True)
class Trace:
    """What one step showed, and so the best guess at the next."""

    entries: tuple[Entry, ...]
    leaves: tuple[Leaf, ...] = ()
    lifetimes: tuple[Lifetime, ...] = ()  # of the tensors that no plan can drop
    pinned: frozenset[tuple[int, int]] = frozenset()  # families that the caller has, by first call and owner
    given_up: frozenset[tuple[int, int]] = frozenset()  # inputs that only a program holds, likewise
    fixed: tuple[tuple[int, int], ...] = ()  # calls that must keep to the option that they ran
    spilled: dict[int, int] = field(default_factory=dict)  # bytes, by the call that made them
    drift_bytes: int = 0  # how much more was resident when backward began than when forward did

    @property
    def programs(self) -> list[SizedProgram]:
        return [entry.program for entry in self.entries if isinstance(entry, ProgramCall)]

    def scaled(self, programs: list[SizedProgram]) -> "Trace":
        """A guess for the same programs at other sizes: what lies around them grows as their outputs do."""
        old, new = (max(1, sum(each.shared_bytes for each in some)) for some in (self.programs, programs))
        remaining = iter(programs)

        def scale(nbytes: int) -> int:
            return -(-nbytes * new // old)

        entries = tuple(
            ProgramCall(next(remaining), scale(e.base_bytes))
            if isinstance(e, ProgramCall)
            else replace(e, forward_bytes=scale(e.forward_bytes), backward_bytes=scale(e.backward_bytes))
            for e in self.entries
        )
        lifetimes = tuple(each._replace(nbytes=scale(each.nbytes)) for each in self.lifetimes)
        return replace(self, entries=entries, lifetimes=lifetimes)


def slots_of(found: frozenset[tuple[int, int]], first: int) -> set[int]:
    """One program's part of `pinned` or `given_up`."""
    return {slot for at, slot in found if at == first}

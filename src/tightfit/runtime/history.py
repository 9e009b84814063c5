"""What a fitted model has learnt from its steps, and its guess at the next one."""

from collections.abc import Mapping
from dataclasses import replace

from tightfit._recent import Recent
from tightfit.capture.ops import Expr
from tightfit.capture.programs import Program, Site
from tightfit.device.progress import say
from tightfit.executor.program import SizedProgram
from tightfit.runtime.policy import StepPlan
from tightfit.tracing.trace import Trace
from tightfit.variants.joint import Untraceable
from tightfit.variants.library import Library

_SIZES, _PROGRAMS = 512, 64


class SiteUntraceable(Exception):
    """One of a program's segments can only run eagerly."""

    def __init__(self, site: Site, reason: str) -> None:
        self.site, self.reason = site, reason


class History:
    """The programs that have run, at each size, and the latest step that began with each."""

    def __init__(self, library: Library) -> None:
        self.library, self.steps = library, 0
        self.plan: StepPlan | None = None  # of the latest backward
        self._programs: Recent[tuple[object, ...], SizedProgram] = Recent(_SIZES)
        self._traces: Recent[tuple[object, ...], Trace] = Recent(_SIZES)
        self._latest: Recent[Program, Trace] = Recent(_PROGRAMS)

    def sized(self, program: Program, sizes: Mapping[Expr, int]) -> SizedProgram:
        """Raises SiteUntraceable."""
        key, library = (program, *sizes.values()), self.library
        if known := self._programs.get(key):
            return known
        menus, new = [], {site.segment for site in program.sites if not library.has_traced(site.segment)}
        for site in program.sites:
            if new and not library.has_traced(site.segment):
                number = 1 + sum(map(library.has_traced, new))
                say("compiling segment %d of %d: %s", number, len(new), site.name)
            try:
                menus.append(library.menu(site.segment, tuple(sizes[s] for s in site.symbols), site.tiling))
            except Untraceable as error:
                raise SiteUntraceable(site, str(error)) from error
        return self._programs.put(key, SizedProgram(program, sizes, menus))

    def remember(self, plan: StepPlan, first_resident_bytes: int) -> None:
        drift_bytes = max(0, plan.snapshot.residents.total + plan.snapshot.loose_bytes - first_resident_bytes)
        self.plan, trace = plan, replace(plan.trace, fixed=(), drift_bytes=drift_bytes)
        for first in trace.programs[:1]:
            self._traces.put((first.program, *first.sizes.values()), trace)
            self._latest.put(first.program, trace)

    def guess(self, first: SizedProgram) -> Trace | None:
        """How a step that begins with this program will probably go."""
        trace = self._traces.get((first.program, *first.sizes.values()))
        if trace is not None or (other := self._latest.get(first.program)) is None:
            return trace
        old, *later = other.programs
        changed = dict(zip(old.sizes.values(), first.sizes.values(), strict=True))
        try:
            rest = [self.sized(p.program, {s: changed.get(n, n) for s, n in p.sizes.items()}) for p in later]
        except SiteUntraceable:  # the guessed sizes make no sense
            return None
        return other.scaled([first, *rest])

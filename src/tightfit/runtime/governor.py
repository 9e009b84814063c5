"""Makes one scope's decisions: what each program keeps, whom to evict, and when to refuse."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tightfit import _torch
from tightfit.planner.chain import Group
from tightfit.runtime.bound import Bound
from tightfit.runtime.errors import BudgetError
from tightfit.runtime.explain import Verdict, budget_error, shortage_error
from tightfit.runtime.room import Room
from tightfit.runtime.scheduler import Decision, Terms
from tightfit.runtime.script import Entry, Hold, Leaf, Record, Script, Visit, part_of
from tightfit.runtime.survey import allocated_bytes, pool_bytes, survey

if TYPE_CHECKING:
    from tightfit.runtime.scope import Scope

# With no step to go by, a forward keeps everything only while that takes less than this share of the room.
_BLIND_SHARE = 0.25


class Governor:
    def __init__(self, scope: "Scope") -> None:
        self._scope, self._fitted = scope, scope.fitted
        self._room: Room | None = None
        self._first_resident_bytes: int | None = None
        self._expected: Verdict | None = None
        self._keeping = True
        self._manual = self._fitted.options.manual
        self._spilling = self._fitted.had_to_spill or self._fitted.options.budget.least
        self._unspilled_bytes = 0  # what was left after the last spill
        self._pressed = False  # it takes all that the device can give, having no plan that fits in less
        self.ran_short = False  # the allocator did, so the rest of the step is as lean as it can be

    def lose_plan(self) -> None:
        self._expected, self._keeping = None, False

    @property
    def _terms(self) -> Terms:
        """A new plan replaces the old one, so what that has offloaded is not in its way."""
        tier, left = self._scope.tier, self.host_bytes_left()
        host_bytes = None if left is None else max(0, left + self._scope.offloaded_bytes)
        return Terms(self._manual, None if tier is None else tier.bytes_per_ns, host_bytes)

    def host_bytes_left(self) -> int | None:
        """None if the tier has no limit."""
        limit, tier = (self._room or self._measure()).host_bytes, self._scope.tier
        return None if limit is None or tier is None else limit - tier.used_bytes

    def spillable_bytes(self) -> int | None:
        """What the host has left beyond all that the plan is yet to send."""
        left = self.host_bytes_left()
        if left is None or self._expected is None:
            return left
        return left - max(0, self._expected.decision.outcome.host_bytes - self._scope.offloaded_bytes)

    def is_gathered(self, storage: int) -> bool:
        """FSDP2 fills these again and again with the same weights."""
        return storage in (self._room or self._measure()).wrapping.covered

    def _measure(self) -> Room:
        room = survey(self._scope, self._pressed)
        # A limit that a shortage has lowered is for later steps. This one may as well try to finish.
        self._room = replace(room, budget=self._room.budget) if self.ran_short and self._room else room
        if self._first_resident_bytes is None:
            self._first_resident_bytes = self._room.residents.total
        return self._room

    def _find_room(self) -> bool:
        """Evict the oldest rival, since its backward is likely the furthest off. Or else a recording."""
        for rival in self._scope.rivals():
            if held := rival.held_bytes + rival.offloaded_bytes:
                rival.evict()
                if rival.held_bytes + rival.offloaded_bytes < held:
                    self._measure()
                    return True
        return self._evict_a_recording(sparing=None) or self._reconsider()

    def _reconsider(self) -> bool:
        if self._pressed or self._room is None:
            return False
        self._pressed, before = True, self._room.budget
        self._fitted.limit(self._scope.ledger.device).reconsider()
        return self._measure().budget > before

    def after_shortage(self) -> None:
        self._fitted.limit(self._scope.ledger.device).lower((self._room or self._measure()).budget)
        self.ran_short = True
        for rival in self._scope.rivals():
            rival.evict()
        while self._evict_a_recording(sparing=None):
            pass
        self._scope.evict()
        self._measure()

    def shortage_error(self) -> BudgetError:
        room = self._room or self._measure()
        return shortage_error(room, self._fitted.limit(self._scope.ledger.device).lower(room.budget))

    def leanest(self, verdict: Verdict) -> Verdict:
        """For the same step, whatever the room."""
        decision = self._fitted.scheduler.decide(verdict.decision.script, self._terms, None)
        assert decision is not None
        self._reserve(verdict := replace(verdict, decision=decision))
        return verdict

    def _evict_a_recording(self, sparing: Bound | None) -> bool:
        evicted = any(owner.evict(sparing) for owner in self._scope.ledger.recordings)
        if evicted:
            self._measure()
        return evicted

    def free_bytes(self, recount: bool) -> int:
        return (self._measure() if recount or self._room is None else self._room).free_bytes

    def after_playing(self) -> None:
        if self._room is not None and self._room.pool_bytes != pool_bytes(self._scope.ledger):
            self._measure()

    def _spill(self, short_of_room: bool) -> None:
        """Once a step has had to, it spills all that it can, whenever a fair amount has come together."""
        account = self._scope.notes.account
        if short_of_room or (self._spilling and 8 * account.nbytes > 9 * self._unspilled_bytes):
            self._spilling |= self._scope.spill()
            self._unspilled_bytes = account.nbytes

    def before_program(self, bound: Bound) -> None:
        own_bytes = self._scope.notes.account.nbytes
        if self._scope.tier is not None and own_bytes:
            self._unspilled_bytes = 0
            room = self._room or self._measure()
            self._spill(own_bytes + bound.least_forward_bytes > room.free_bytes)

    def _detained(self) -> bool:
        """Autograd sums a weight's gradients over all forwards before it adds them to `.grad`."""
        return any(rival.pending and rival.fitted is self._fitted for rival in self._scope.rivals())

    def _judge(
        self,
        record: Record,
        room: Room,
        gradients: Sequence[Hold],
        forward_bytes: int = 0,
        fixed: Collection[tuple[int, int]] = (),
        leanest: bool = False,
    ) -> Verdict | None:
        script = record.script(gradients, forward_bytes, fixed)
        least = self._fitted.options.budget.least
        decision = self._fitted.scheduler.decide(
            script, self._terms, None if least or leanest or self.ran_short else room.free_bytes
        )
        if decision is None:
            return None
        verdict = Verdict(decision, room, tuple(gradients), room.step_bytes(record.leaves), least)
        verdict = self._with_spill(verdict)
        return verdict if leanest or verdict.total(decision.outcome.peak_bytes) <= room.budget else None

    def _with_spill(self, verdict: Verdict) -> Verdict:
        spill = self._scope.notes.spill
        return verdict if spill is None else replace(verdict, spilled_bytes=spill.bytes_by_call())

    def _refusal(self, record: Record, room: Room, gradients: Sequence[Hold], partial: bool) -> BudgetError:
        verdict = self._judge(record, room, gradients, leanest=True)
        assert verdict is not None
        return verdict.refusal(self._fitted.remedies(verdict), partial)

    def _reserve(self, verdict: Verdict) -> None:
        if self._scope.tier is not None:
            self._scope.tier.reserve(verdict.decision.outcome.host_bytes - self._scope.offloaded_bytes)

    def _expect(self, first: Bound) -> None:
        record = self._fitted.scheduler.guess(first)
        while record is not None and self._expected is None:
            room = self._room
            assert room is not None
            # Outputs of the last step are often let go between forward and backward. The record knows.
            forward_bytes = max(0, room.loose_bytes - record.drift_bytes)
            later = replace(room, loose_bytes=record.drift_bytes)
            gradients = list(room.gradients(record.leaves, self._detained()))
            self._expected = self._judge(record, later, gradients, forward_bytes)
            if self._expected is not None:
                decision = self._expected.decision
                slowed = decision.schedule != decision.planner.fastest and not self._expected.least
                if slowed and self._evict_a_recording(sparing=first):
                    self._expected = None
                    continue
                self._reserve(self._expected)
            elif not self._find_room():
                self._keeping = False
                return

    def _is_expected(self, entries: Sequence[Entry]) -> bool:
        """Whether the step so far is the expected one, and no larger than the plan can bear."""
        verdict, room = self._expected, self._room
        if verdict is None or room is None:
            return False
        script = verdict.decision.script
        seen, expected = entries[-1], script.entries[len(entries) - 1 : len(entries)]
        if not (expected and isinstance(seen, Visit) and isinstance(expected[0], Visit)):
            return False
        if seen.bound is not expected[0].bound or [type(e) for e in entries] != [
            type(e) for e in script.entries[: len(entries)]
        ]:
            return False
        more = seen.base_bytes - expected[0].base_bytes + room.loose_bytes - script.forward_bytes
        return room.fixed_bytes + verdict.decision.outcome.peak_bytes + more <= room.budget

    def admit(self, bound: Bound, recount: bool) -> tuple[list[Group], bool]:
        """The groups for the program that was noted last, and whether its calls may keep anything."""
        scope, notes = self._scope, self._scope.notes
        is_first = not any(isinstance(entry, Visit) for entry in notes.entries[:-1])
        self._manual |= bound.marked and not self._fitted.options.budget.given
        if recount or is_first:
            self._measure()
        if is_first and not scope.trial:
            residents = (self._room or self._measure()).residents
            limit = self._fitted.limit(scope.ledger.device)
            limit.notice_state(residents.optimizer_state - residents.foreseen)
            self._expect(bound)
        first = notes.calls - len(bound.sites)
        if self._expected is not None and self._is_expected(notes.entries):
            return part_of(self._expected.decision.schedule, first, bound), True
        self._expected = None
        needed, alone = self._check_alone(bound, first)
        room = self._room
        assert room is not None
        if self._manual and not (scope.trial or self.ran_short):
            left = self.host_bytes_left()
            terms = replace(self._terms, host_bytes=left and max(0, left))
            return part_of(self._fitted.scheduler.planner(alone, terms).fastest, 0, bound), True
        share = 1 if self._fitted.had_ample_room else _BLIND_SHARE
        unforced = not (self._fitted.options.budget.least or scope.trial)
        self._keeping &= unforced and scope.held_bytes + needed <= share * room.free_bytes
        if self._keeping:
            return bound.keeping_all(), True
        scope.evict()
        return bound.keeping_nothing(), False

    def _check_alone(self, bound: Bound, first: int) -> tuple[int, Script]:
        """Refuse a program that could not run even if it were the whole step.

        Returns its unconstrained peak, and its script as such a step.
        """
        notes = self._scope.notes
        entry = notes.entries[-1]
        assert isinstance(entry, Visit)
        own = [leaf for leaf in notes.leaves.values() if leaf.stop >= first]
        leaves = tuple(
            Leaf(ref, nbytes, max(0, start - first), stop - first) for ref, nbytes, start, stop in own
        )
        # Its script leaves out what came before, so that a program that is called often is planned once.
        record = Record((Visit(bound, 0),), frozenset(), (), leaves)
        while True:
            assert self._room is not None
            room = self._room
            gradients = list(room.gradients(leaves, self._detained()))
            script = record.script(gradients, 0)
            planner = self._fitted.scheduler.planner(script, self._terms)
            unconstrained = planner.outcome(planner.unconstrained).peak_bytes
            if unconstrained + entry.base_bytes <= room.free_bytes:
                return unconstrained + entry.base_bytes, script
            lasting = replace(room, loose_bytes=0)
            if max(planner.floor_bytes, room.step_bytes(leaves) - room.fixed_bytes) > lasting.free_bytes:
                error = self._refusal(record, lasting, gradients, partial=True)
            elif bound.least_forward_bytes + entry.base_bytes > room.free_bytes:
                error = self._overdrawn(room, entry.base_bytes + bound.least_forward_bytes)
            else:
                return unconstrained + entry.base_bytes, script
            if not self._find_room():
                raise error

    def _overdrawn(self, room: Room, own_bytes: int) -> BudgetError:
        parts = {
            "weights": room.residents.weights,
            "gradients": room.residents.gradients,
            "optimizer state": room.residents.optimizer_state,
            "forward so far": own_bytes,
            "other forwards in flight": room.rival_bytes,
            "outputs of earlier steps": room.loose_bytes,
            "inputs and other": room.residents.other,
            "a margin for the allocator": room.margin_bytes,
        }
        return budget_error(room, sum(parts.values()), parts, self._fitted.remedies(None), partial=True)

    def make_room_in_eager_code(self, recount: bool, coming_bytes: int = 0) -> None:
        """After an uncaptured operation, or before one that will allocate `coming_bytes`."""
        scope = self._scope
        room = self._room or self._measure()
        if recount and allocated_bytes(scope) is None:
            room = self._measure()

        def own_bytes() -> int:
            return scope.notes.account.nbytes + coming_bytes

        # Some operations' sizes are known only when they have run, so keep room for a few like the largest.
        ahead = 0 if self._expected is not None else max(0, 2 * scope.notes.largest_step_bytes - coming_bytes)
        if self._expected is None and own_bytes() + scope.held_bytes + ahead > room.free_bytes:
            scope.evict()
        self._spill(own_bytes() + ahead > room.free_bytes)
        while own_bytes() + scope.held_bytes > room.free_bytes:
            held = scope.held_bytes
            if not self._find_room():
                scope.evict()
                if scope.held_bytes == held and held + own_bytes() > self._measure().free_bytes:
                    raise self._overdrawn(room, own_bytes() + held)
            room = self._measure()

    def after_forward(self) -> None:
        """Refuse now what could not fit even if the caller kept nothing."""
        scope = self._scope
        if self._expected is None or scope.trial:
            record = scope.notes.record(scope.runs(), caller_holds=False)
            room = self._measure()
            room = replace(room, loose_bytes=0, rival_bytes=0, pool_bytes=0)
            gradients = list(room.gradients(record.leaves, detained=False))
            planner = self._fitted.scheduler.planner(record.script(gradients, 0), self._terms)
            if planner.within(room.free_bytes) is None or room.step_bytes(record.leaves) > room.budget:
                if not (scope.spill() or self._reconsider()):
                    raise self._refusal(record, room, gradients, partial=False)
                self.after_forward()

    def foresee(self) -> Verdict:
        """For a trial: the plan that backward would make, if the caller kept what it holds now."""
        record, room = self._scope.notes.record(self._scope.runs(), caller_holds=True), self._measure()
        gradients = list(room.gradients(record.leaves, detained=False))
        verdict = self._judge(record, room, gradients)
        if verdict is None and not (self._scope.spill() or self._reconsider()):
            raise self._refusal(record, room, gradients, partial=False)
        return verdict or self.foresee()

    def before_backward(self, record: Record, fixed: Collection[tuple[int, int]]) -> Verdict:
        scope, room = self._scope, self._measure()
        leaves = {id(tensor): leaf for leaf in record.leaves if (tensor := leaf.tensor()) is not None}
        passed = scope.ledger.weights_passed()
        waiting = passed.intersection(leaves)
        waiting_bytes = sum(leaves[key].nbytes for key in waiting)
        if allocated_bytes(scope) is not None:
            waiting_bytes = 0  # the allocator has counted them
        sample = next((leaf.tensor() for leaf in leaves.values()), None)
        detained = self._detained() or (sample is not None and not _torch.will_accumulate(sample))
        gradients = list(room.gradients(record.leaves, detained, waiting))
        while True:
            assert self._room is not None
            room = replace(self._room, loose_bytes=self._room.loose_bytes + waiting_bytes)
            verdict = self._continued(record, room, gradients) or self._judge(
                record, room, gradients, 0, fixed
            )
            if verdict is not None:
                break
            if not self._find_room():
                raise self._refusal(record, room, gradients, partial=False)
        if verdict.decision.schedule != (self._expected and self._expected.decision.schedule):
            self._reserve(verdict)
        self._expected = verdict if not fixed else None
        passed.update(leaves)
        drift_bytes = room.residents.total + room.loose_bytes - (self._first_resident_bytes or 0)
        self._fitted.scheduler.remember(replace(record, drift_bytes=max(0, drift_bytes)))
        return verdict

    def _continued(self, record: Record, room: Room, gradients: Sequence[Hold]) -> Verdict | None:
        """The schedule that forward followed, if it is still good for the step as it went."""
        if self._expected is None:
            return None
        guessed, script = self._expected.decision, record.script(gradients, 0)
        if guessed.script.visits() != script.visits() or len(guessed.script.backward_bytes) != len(
            script.backward_bytes
        ):
            return None
        decision = Decision(script, self._fitted.scheduler.planner(script, self._terms), guessed.schedule)
        verdict = replace(self._expected, decision=decision, room=room, gradients=tuple(gradients))
        verdict = self._with_spill(replace(verdict, step_bytes=room.step_bytes(record.leaves)))
        host_bytes, outcome = decision.planner.chain.host_bytes, decision.outcome
        fits = host_bytes is None or outcome.host_bytes <= host_bytes
        return verdict if fits and verdict.total(outcome.peak_bytes) <= room.budget else None

"""Puts a decision into words: the plan, or the reason that there is none."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tightfit.device.sizes import format_size
from tightfit.planner.outlook import Outlook, Usage
from tightfit.planner.plan import Plan, PlannedSegment, listed
from tightfit.runtime.errors import BudgetError
from tightfit.runtime.room import Room
from tightfit.runtime.scheduler import Decision
from tightfit.runtime.script import Hold


@dataclass(frozen=True)
class Verdict:
    """A decision, and the room in which it was made."""

    decision: Decision
    room: Room
    gradients: tuple[Hold, ...]
    step_bytes: int
    least: bool
    spilled_bytes: Mapping[int, int] = field(default_factory=dict)  # by the call that made them

    def total(self, step_peak_bytes: int) -> int:
        return max(self.room.fixed_bytes + self.room.loose_bytes + step_peak_bytes, self.step_bytes)

    def _outlook(self) -> Outlook:
        room, residents = self.room, self.room.residents
        named = residents.weights + residents.optimizer_state + residents.gradients
        resident = Usage(
            residents.weights,
            residents.optimizer_state,
            room.fixed_bytes + room.loose_bytes - named,
            residents.gradients,
        )
        gradients = tuple((nbytes, start, stop) for nbytes, start, stop in self.gradients)
        return Outlook(self.decision.planner, self.decision.schedule, resident, gradients, self.step_bytes)

    def at_peak(self) -> dict[str, int]:
        room, peak = self.room, self.decision.outcome.peak
        usage, call = self._outlook().usage_at(peak), self.decision.planner.chain.calls[peak.call]
        return {
            "weights": usage.weights,
            "gradients": usage.gradients,
            "optimizer state": usage.optimizer_state,
            "kept activations": usage.activations,
            f"{peak.phase} of {call.name}, with outputs": usage.scratch,
            "other forwards in flight": room.rival_bytes,
            "CUDA graphs": room.pool_bytes,
            "outputs of earlier steps": room.loose_bytes,
            "inputs and other": room.residents.other,
            "a margin for the allocator": room.margin_bytes,
        }

    def plan(self) -> Plan:
        planner, outcome = self.decision.planner, self.decision.outcome
        segments = []
        for number, (group, offloaded) in enumerate(
            zip(self.decision.schedule, outcome.offloaded_bytes, strict=True)
        ):
            for index, choice in enumerate(group.options, group.start):
                call = planner.chain.calls[index]
                option, last = call.options[choice], index + 1 == group.stop
                held = sum(v.nbytes for v in call.outputs if not group.span or v.last_reader >= group.stop)
                held += 0 if group.span else option.saved_bytes
                ns = (
                    option.forward_ns + option.backward_ns + (call.options[0].forward_ns if group.span else 0)
                )
                moved = offloaded if last else 0
                span = number if group.span else None
                segments.append(
                    PlannedSegment(
                        call.name,
                        option.name,
                        span,
                        max(0, held - moved),
                        moved + self.spilled_bytes.get(index, 0),
                        ns / 1e9,
                    )
                )
        fastest, peak = planner.outcome(planner.unconstrained), self.total(outcome.peak_bytes)
        at_peak = self.at_peak()
        if peak > sum(at_peak.values()):
            at_peak["optimizer.step(), beyond that"] = peak - sum(at_peak.values())
        return Plan(
            budget=peak if self.least else self.room.budget,
            peak=peak,
            floor=self.total(planner.floor_bytes),
            unconstrained=self.total(fastest.peak_bytes),
            seconds=outcome.ns / 1e9,
            segments=tuple(segments),
            _unconstrained_seconds=fastest.ns / 1e9,
            _at_peak=at_peak,
            _outlook=self._outlook(),
        )

    def refusal(self, remedies: list[str], partial: bool) -> BudgetError:
        """For the leanest decision, which still does not fit.

        `partial`: the step has only been seen in part.
        """
        needed, parts = self.total(self.decision.outcome.peak_bytes), self.at_peak()
        if needed == self.step_bytes:
            weights = parts["weights"]
            parts = {"weights": weights, "optimizer.step(), with state and gradients": needed - weights}
        elif self.decision.planner.is_short_of_host:
            host = format_size(self.room.host_bytes or 0)
            remedies = [f"raise host_budget, which leaves {host} for offloading", *remedies]
        return budget_error(self.room, needed, parts, remedies, partial)


def budget_error(
    room: Room, needed: int, parts: dict[str, int], remedies: list[str], partial: bool
) -> BudgetError:
    advice = list(remedies)
    if room.loose_bytes > needed - room.budget:
        advice.insert(0, "let go of earlier steps' outputs before the next forward")
    if room.residents.foreseen > needed - room.budget:
        advice.append("if an optimizer that will not be used is counted, pass the right one as optimizer=")
    if room.residents.optimizer_state and not room.residents.sharded:
        advice.append("shard the optimizer's state across ranks or to the host with tightfit.shard")
    advice.append("use a smaller batch" if room.residents.total < room.budget else "use lower precision")
    amount, budget = format_size(needed), format_size(room.budget)
    if amount == budget:
        amount, budget = f"{needed:,} bytes", f"{room.budget:,} bytes"
    return BudgetError(
        f"fit: the step needs {'at least ' if partial else ''}{amount} but the budget is {budget} "
        f"({listed(parts)}); raise the budget, or {', or '.join(advice)} [{room.out_of_memory}]",
        room.budget,
        needed,
    )


def shortage_error(room: Room, limit_bytes: int) -> BudgetError:
    """The allocator ran out within `room.budget`, and no leaner way was left."""
    return BudgetError(
        f"fit: the device ran out of memory within a budget of {format_size(room.budget)}, and the step "
        "could not go on with less; another program may be using the device. The step's gradients may be "
        f"incomplete, so zero them, and repeat it or use a smaller batch [{room.out_of_memory}]",
        limit_bytes,
        max(room.budget, limit_bytes + 1),
    )

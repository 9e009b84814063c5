"""Puts a decision into words: the plan that the user sees, or the reason that there is none."""

from collections.abc import Iterable, Iterator

from tightfit.device.sizes import format_size
from tightfit.memory.budget import BudgetError
from tightfit.memory.snapshot import MemorySnapshot
from tightfit.planner.outlook import Outlook, Usage
from tightfit.planner.plan import Plan, PlannedSegment, listed
from tightfit.runtime import advice
from tightfit.runtime.policy import StepPlan


def described(plan: StepPlan) -> Plan:
    at_peak, fastest, peak = _at_peak(plan), plan.unconstrained, plan.peak_bytes
    if peak > sum(at_peak.values()):
        at_peak["optimizer.step(), beyond that"] = peak - sum(at_peak.values())
    return Plan(
        budget=peak if plan.least else plan.snapshot.budget,
        peak=peak,
        floor=plan.total(plan.planner.floor_bytes),
        unconstrained=plan.total(fastest.peak_bytes),
        seconds=plan.outcome.ns / 1e9,
        segments=tuple(_segments(plan)),
        _unconstrained_seconds=fastest.ns / 1e9,
        _at_peak=at_peak,
        _outlook=_outlook(plan),
        _notes=tuple(dict.fromkeys(advice.notes_on(plan))),
    )


def _segments(plan: StepPlan) -> Iterator[PlannedSegment]:
    for number, group in enumerate(plan.schedule):
        offloaded = plan.outcome.offloaded_bytes[number]
        for index, choice in enumerate(group.options, group.start):
            call = plan.planner.chain.calls[index]
            option, moved = call.options[choice], offloaded if index + 1 == group.stop else 0
            held = sum(v.nbytes for v in call.outputs if not group.span or v.last_reader >= group.stop)
            held = max(0, held - moved + (0 if group.span else option.saved_bytes))
            ns = option.forward_ns + option.backward_ns + (call.options[0].forward_ns if group.span else 0)
            span = number if group.span else None
            moved += sum(nbytes for reader, nbytes in plan.trace.spilled if reader == index)
            yield PlannedSegment(call.name, option.name, span, held, moved, ns / 1e9)


def _outlook(plan: StepPlan) -> Outlook:
    snapshot, residents = plan.snapshot, plan.snapshot.residents
    other = snapshot.fixed_bytes + snapshot.loose_bytes - residents.total + residents.other
    resident = Usage(residents.weights, residents.optimizer_state, other, residents.gradients)
    gradients = tuple(snapshot.gradients(plan.trace.leaves))
    return Outlook(plan.planner, plan.schedule, resident, gradients, plan.optimizer_peak_bytes)


def _parts(snapshot: MemorySnapshot, gradient_bytes: int, own: dict[str, int]) -> dict[str, int]:
    return {
        "weights": snapshot.residents.weights,
        "gradients": gradient_bytes,
        "optimizer state": snapshot.residents.optimizer_state,
        **own,
        "other forwards in flight": snapshot.rival_bytes,
        "CUDA graphs": snapshot.pool_bytes,
        "outputs of earlier steps": snapshot.loose_bytes,
        "inputs and other": snapshot.residents.other,
        "a margin for the allocator": snapshot.margin_bytes,
    }


def _at_peak(plan: StepPlan) -> dict[str, int]:
    peak = plan.outcome.peak
    usage, call = _outlook(plan).usage_at(peak), plan.planner.chain.calls[peak.call]
    own = {"kept activations": usage.activations, f"{peak.phase} of {call.name}, with outputs": usage.scratch}
    return _parts(plan.snapshot, usage.gradients, own)


def refusal(leanest: StepPlan, situation: advice.Situation, partial: bool, footnote: str) -> BudgetError:
    """`partial`: the step has only been seen in part."""
    needed, parts = leanest.peak_bytes, _at_peak(leanest)
    if needed == leanest.optimizer_peak_bytes:
        weights = parts["weights"]
        parts = {"weights": weights, "optimizer.step(), with state and gradients": needed - weights}
    return _error(leanest.snapshot, needed, parts, advice.for_a_plan(leanest, situation), partial, footnote)


def overdrawn(
    snapshot: MemorySnapshot, own_bytes: int, situation: advice.Situation, footnote: str
) -> BudgetError:
    """The forward alone needs too much."""
    parts = _parts(snapshot, snapshot.residents.gradients, {"forward so far": own_bytes})
    remedies = advice.for_a_forward(snapshot, own_bytes, situation)
    return _error(snapshot, sum(parts.values()), parts, remedies, True, footnote)


def _error(
    snapshot: MemorySnapshot,
    needed: int,
    parts: dict[str, int],
    remedies: Iterable[advice.Remedy],
    partial: bool,
    footnote: str,
) -> BudgetError:
    amount, budget = format_size(needed), format_size(snapshot.budget)
    if amount == budget:
        amount, budget = f"{needed:,} bytes", f"{snapshot.budget:,} bytes"
    message = (
        f"fit: the step needs {'at least ' if partial else ''}{amount} but the budget is {budget} "
        f"({listed(parts)}); {advice.worded(list(remedies), needed - snapshot.budget)}{footnote} "
        f"[{snapshot.out_of_memory}]"
    )
    return BudgetError(message, snapshot.budget, needed)


def shortage(snapshot: MemorySnapshot, limit_bytes: int) -> BudgetError:
    """The allocator ran out within `snapshot.budget`, and no leaner way was left."""
    message = (
        f"fit: the device ran out of memory within a budget of {format_size(snapshot.budget)}, and the step "
        "could not go on with less; another program may be using the device. The step's gradients may be "
        f"incomplete, so zero them, and repeat it or use a smaller batch [{snapshot.out_of_memory}]"
    )
    return BudgetError(message, limit_bytes, max(snapshot.budget, limit_bytes + 1))

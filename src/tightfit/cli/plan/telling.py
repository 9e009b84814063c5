"""Puts an answer into words, or into JSON."""

import json
from dataclasses import asdict

from tightfit.checkpoint.dtypes import short_name
from tightfit.cli.plan.answer import Answer
from tightfit.cli.plan.steps import Measured
from tightfit.device.backends import backend_of
from tightfit.device.sizes import format_size
from tightfit.dry.routing import CROWDED, EVEN
from tightfit.dry.values import Assumption
from tightfit.planner.plan import Plan, listed

_ROUTINGS = {
    CROWDED: "each expert gets a token, and all other tokens go to the same experts",
    EVEN: "the tokens are shared evenly among the experts",
}
_FILLING = "the tokens go to as few experts as have the capacity for them"
_ABOUT_VALUES = {
    Assumption.SELECTION: "a mask that depends on the weights or the features selects everything",
    Assumption.DRAW: "a random number that decides a branch is nearly 1, so LayerDrop skips no layer",
    Assumption.FINITE: "no value is NaN or infinite",
    Assumption.INPUTS: "sizes and branches that depend on integer inputs are as for the example batch",
}


def headline(answer: Answer) -> str:
    plan, name = answer.plan, answer.job.model
    peak, budget = format_size(answer.needed), format_size(plan.budget)
    if answer.job.options.budget.least:
        return f"{name} fits in {peak} at the least"
    if peak == budget and not answer.fits:
        peak, budget = f"{answer.needed:,} bytes", f"{plan.budget:,} bytes"
    if answer.fits:
        return f"{name} fits: peak {peak} in a budget of {budget}"
    return f"{name} does not fit: it needs {peak}, and the budget is {budget}"


def summary(answer: Answer, measured: Measured | None) -> list[str]:
    return [f"{name}: {text}" for name, text in _facts(answer) + _measurements(answer.plan, measured)]


def as_text(answer: Answer, measured: Measured | None) -> str:
    facts, measurements = _facts(answer), _measurements(answer.plan, measured)
    width = max(len(name) for name, _ in facts + measurements)
    told, after = ([f"{name:<{width}}  {text}" for name, text in rows] for rows in (facts, measurements))
    table = ([] if answer.fits else ["The leanest plan:"]) + answer.plan._table()
    return "\n\n".join("\n".join(lines) for lines in ([headline(answer)], told, table, after) if lines)


def as_json(answer: Answer, measured: Measured | None) -> str:
    job = answer.job
    data = {
        "model": job.model,
        "fits": answer.fits,
        "batch": job.batch,
        "length": job.length,
        "device": job.machine.device.type,
        "ranks": job.ranks,
        "parameters": answer.parameters,
        "trainable": answer.trainable,
        "quantized": answer.quantized,
        "memory": answer.at_peak._asdict(),
        "slowdown": answer.plan._slowdown,
        "largest_batch": answer.largest_batch,
        "assumptions": _assumptions(answer),
        "eager_regions": [{"where": where, "why": why} for where, why in answer.eager_regions.items()],
        "plan": json.loads(answer.plan.to_json()),
        "measured": measured and asdict(measured),
    }
    return json.dumps(data, indent=2)


def _facts(answer: Answer) -> list[tuple[str, str]]:
    job, plan = answer.job, answer.plan
    model = f"{answer.parameters:,} parameters in {short_name(answer.dtype)} on {job.machine.device.type}"
    model += "".join(f", {count:,} of them in {name}" for name, count in answer.quantized.items())
    model += f", {answer.trainable:,} of them trained" if answer.trainable < answer.parameters else ""
    model += f", under {short_name(job.autocast)} autocast" if job.autocast else ""
    step = ", ".join(f"{name} {list(shape)}" for name, shape in answer.inputs.items())
    step += f"; outputs={json.dumps(answer.outputs)}" if answer.outputs else ""
    if job.ranks is None:
        optimizer = f"{job.optimizer}, whose step() is outside the budget"
    else:
        ranks = "1 rank" if job.ranks == 1 else f"{job.ranks} ranks; sizes are for the fullest"
        optimizer = f"{job.optimizer}, sharded over {ranks}"
    facts = [
        ("model", model),
        ("step", step),
        ("optimizer", optimizer),
        ("at the peak", listed(answer.at_peak.by_name())),
        ("range", f"{format_size(plan.floor)} at the least, {format_size(plan.unconstrained)} unconstrained"),
        ("segments", _actions(plan)),
        ("time", f"about {_cost(plan)} (estimates, for forward and backward)"),
    ]
    if answer.largest_batch is not None:
        facts.append(("largest batch", _largest(answer)))
    if not answer.fits:
        facts.append(("would help", _remedies(answer)))
    facts += [("not captured", f"{where}: {why}") for where, why in answer.eager_regions.items()]
    return facts + [("assumed", assumption) for assumption in _assumptions(answer)]


def _cost(plan: Plan) -> str:
    return f"{plan.seconds:.3g} s, {plan._slowdown:.2f} times the unconstrained step"


def _offloaded_bytes(plan: Plan) -> int:
    return sum(segment.offloaded_bytes for segment in plan.segments)


def _actions(plan: Plan) -> str:
    planned = [segment for segment in plan.segments if segment.variant != "eager"]
    tiled = sum(segment.variant.startswith("tile") for segment in planned)
    kept = sum(segment.variant == "keep" and segment.span is None for segment in planned)
    moved = sum(segment.offloaded_bytes > 0 for segment in plan.segments)
    size = f" ({format_size(_offloaded_bytes(plan))})" if moved else ""
    recomputed = len(planned) - kept - tiled
    return f"{kept} kept, {recomputed} recomputed in whole or part, {tiled} tiled; {moved} offloaded{size}"


def _largest(answer: Answer) -> str:
    plan = answer.largest_plan
    if plan is None:
        return "none"
    moved = f", offloading {format_size(_offloaded_bytes(plan))}" if _offloaded_bytes(plan) else ""
    more = " or more" if answer.search_ended_early else ""
    return f"{answer.largest_batch}{more}, at about {_cost(plan)}{moved}"


def _remedies(answer: Answer) -> str:
    job, usage = answer.job, answer.at_peak
    passing = usage.activations + usage.scratch >= answer.needed - answer.plan.budget
    trained = 4 * (usage.optimizer_state + usage.gradients) > answer.plan.peak
    helpful = {
        "a larger --budget": True,
        "a larger --host-budget": answer.plan._outlook.planner.is_short_of_host,
        f"--batch {answer.largest_batch}": bool(answer.largest_batch),
        "a shorter --length": job.length is not None and passing,
        "--offload": answer.link_bytes_per_ns is None and passing,
        "more --ranks": trained,
        "--lora": trained and job.lora is None,
        "--dtype bfloat16": answer.dtype.itemsize > 2,
    }
    return ", ".join(remedy for remedy, helps in helpful.items() if helps)


def _assumptions(answer: Answer) -> list[str]:
    machine, found = answer.job.machine, []
    if machine.absent:
        rates = backend_of(machine.device).nominal_rates
        found += [
            "no GPU is here, so sizes are those of the CPU's operators, unfused, plus a margin for CUDA",
            f"a GPU of {rates.half_flops_per_ns / 1e3:g} TFLOP/s in half precision, "
            f"{rates.flops_per_ns / 1e3:g} in single, and {rates.bytes_per_ns / 1e3:g} TB/s",
        ]
    if answer.link_bytes_per_ns is not None:
        place = answer.job.options.offload or "host memory"
        limit = answer.plan._outlook.planner.chain.host_bytes
        room = "all of it" if limit is None else format_size(limit)
        found.append(f"offload to {place} at {answer.link_bytes_per_ns:.3g} GB/s, with room for {room}")
    if Assumption.ROUTING in answer.assumed:
        found.append(f"the routing that needs the most memory: {_ROUTINGS.get(answer.routing, _FILLING)}")
    found += [words for assumption, words in _ABOUT_VALUES.items() if assumption in answer.assumed]
    if answer.eager_regions:
        found.append("code that is not captured takes no time, and its kernels need no workspace")
    if (answer.job.ranks or 1) > 1:
        found.append("communication between ranks takes no time")
    return found


def _measurements(plan: Plan, measured: Measured | None) -> list[tuple[str, str]]:
    if measured is None:
        return []
    rows = [
        (f"step {number}", f"loss {loss:.4f}, {seconds:.3g} s{', with capture' * (number == 1)}")
        for number, (loss, seconds) in enumerate(zip(measured.losses, measured.seconds, strict=True), 1)
    ]
    return [
        *rows,
        ("peak", f"measured {format_size(measured.peak_bytes)}, predicted {format_size(plan.peak)}"),
        ("fastest step", f"measured {min(measured.seconds):.3g} s, predicted {plan.seconds:.3g} s"),
    ]

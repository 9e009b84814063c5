"""Runs one program under `fit` at its budgets, and judges it against eager PyTorch."""

import dataclasses
import re
import tempfile
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import tightfit
from fuzz.compare import first_difference
from fuzz.eager import eager_log
from fuzz.program import load
from fuzz.rounding import jittered_logs
from tightfit.api import Stats
from tightfit.memory.budget import Budget

_AMPLE = 1 << 32
_REFUSALS = 16
# Errors that the docs promise in place of eager's result, each with the code that may cause it.
_DOCUMENTED = {
    "fit: create_graph=True must run": "create_graph=True",
    "fit: the gradient of .* overwritten through .data": r"\.data\b",
    "fit: backward recomputes .* which was": r"loop\.inputs\[\d\]\.|self\.w\d+(\.data)?\.(clamp|mul)_",
}


@dataclass
class Outcome:
    failure: str | None = None  # one line, which stays the same as the program shrinks
    details: str = ""
    facts: set[str] = field(default_factory=set)  # what the run exercised, for the tally
    budgets: list[int | str] = field(default_factory=list)  # as they were passed to `fit`


def check(source: str, compile: bool = False) -> Outcome:
    expected, module, outcome = eager_log(source), load(source), Outcome()
    loop = module.build()
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            loop.forward = tightfit.fit(loop.forward, "min", compile=compile, **module.options(folder))
            _train_until_it_fits(module, loop, outcome)
    except Exception as error:
        known = (text for text, cause in _DOCUMENTED.items() if re.search(cause, source))
        if refusal := next((text for text in known if re.match(text, str(error))), None):
            outcome.facts.add(f"stopped at a documented error ({refusal})")
        else:
            outcome.failure, outcome.details = _crash(error), traceback.format_exc()
    else:
        if len(loop.log) != len(expected):
            outcome.failure = "difference in the length of the log"
    if difference := first_difference(loop.log, expected, lambda: jittered_logs(source)):
        what = re.sub(r"^.*\.(?=grad$|own_)|\d+", "", difference.partition(":")[0])
        outcome.failure, outcome.details = f"difference in {what}", difference
    return outcome


def _train_until_it_fits(module: ModuleType, loop: Any, outcome: Outcome) -> None:
    """The budget in between comes from the plans so far, and a plan's floor is that of one forward.

    A step may rightly need more. Then training starts over with more room, and the same captured graphs.
    """
    least_bytes = 0
    for _ in range(_REFUSALS):
        try:
            return _train(module, loop, least_bytes, outcome)
        except tightfit.BudgetError as error:
            if outcome.budgets[-1] in ("min", _AMPLE):
                raise
            least_bytes = error.needed + error.needed // 8
        outcome.facts.add("needed more than the first budget in between")
        outcome.budgets.clear()
        fresh = module.build()
        vars(loop.model).update(vars(fresh.model))
        vars(loop).update(vars(fresh), model=loop.model, forward=loop.forward)
    return _train(module, loop, least_bytes, outcome)


def _train(module: ModuleType, loop: Any, least_bytes: int, outcome: Outcome) -> None:
    plans: list[tightfit.Plan] = []
    rounds = set()
    for given in module.BUDGETS:
        budget = _budget(given, plans, least_bytes)
        outcome.budgets.append(budget)
        _rebudget(loop.forward, budget)
        first = len(plans)
        for step in module.STEPS:
            step(loop, loop.model)
            loop.observe()
            if tightfit.stats_of(loop.forward).steps:
                plans.append(tightfit.plan_of(loop.forward))
                outcome.facts |= _facts(plans[-1], tightfit.stats_of(loop.forward))
        rounds.add(tuple(segment.action for plan in plans[first:] for segment in plan.segments))
    if len(rounds) > 1:
        outcome.facts.add("plans differed between budgets")


def _budget(given: str | float, plans: list[tightfit.Plan], least_bytes: int) -> int | str:
    if isinstance(given, str) or not plans:
        return "min" if given == "min" else _AMPLE
    floor, most = max(plan.floor for plan in plans), max(plan.unconstrained for plan in plans)
    return max(least_bytes, floor + int(given * (most - floor)))


def _rebudget(fitted: Any, budget: int | str) -> None:
    """Another `fit` would capture the graphs again, which takes most of the time."""
    state = tightfit.api._state(fitted, "rebudget")
    state.options = dataclasses.replace(state.options, budget=Budget.parse(budget))


def _facts(plan: tightfit.Plan, stats: Stats) -> set[str]:
    actions = " ".join(segment.action for segment in plan.segments)
    facts = {
        "captured": stats.compiles > 0,
        "had several graphs": stats.captures > 1,
        "partly eager": bool(stats.eager_regions),
        "recomputed": "recompute" in actions or "replay" in actions,
        "replayed a span": "replay" in actions,
        "tiled": "tile" in actions,
        "offloaded": "offload" in actions,
    }
    return {fact for fact, holds in facts.items() if holds}


def _crash(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    package = Path(tightfit.__file__).parent
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(package)] or frames
    words = re.sub(r"\d+", "N", str(error).strip().partition("\n")[0])[:60]
    return f"{type(error).__name__} in {Path(ours[-1].filename).name}, {ours[-1].name}: {words}"

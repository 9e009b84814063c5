"""The oracle: a fitted model beside a copy that plain PyTorch runs."""

import copy
import dataclasses

import torch

import tightfit
from tightfit.memory.budget import Budget


def relative_error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def assert_close(actual, expected, tolerance=1e-4, name="value", scale=0.0):
    """`scale` is the size of its peers: a value that is zero but for rounding is compared with that."""
    assert (actual is None) == (expected is None), f"{name}: {actual} where eager has {expected}"
    if expected is not None:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
        error = (actual.detach().double() - expected.detach().double()).norm().item()
        assert error <= tolerance * max(expected.detach().double().norm().item(), scale), (
            f"{name}: off by {error}"
        )


def assert_same_state(model, twin, tolerance=1e-4):
    norms = [p.grad.double().norm().item() for p in twin.parameters() if p.grad is not None]
    scale = max(norms, default=0) * 1e-2
    for (name, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, tolerance, f"{name}.grad", scale)
    for (name, ours), theirs in zip(model.named_buffers(), twin.buffers(), strict=True):
        assert_close(ours, theirs, tolerance, name)


def twins(model, *args, **options):
    """Returns the model, fitted, and its eager twin."""
    twin = copy.deepcopy(model)
    return tightfit.fit(model, *args, **options), twin


def gpu_random_state():
    return [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []


def both(model, twin, work, seed=0, tolerance=1e-4, captured=True):
    """Does `work` to each from the same random state, and compares all that it returns and leaves.

    Eager always agrees with eager. So the fitted model must have run segments, unless `captured` is off,
    and under `budget="min"` it must have saved some of the memory that it could.
    """
    state = tightfit.api._state(model, "both")
    steps = state.history.steps
    results, states = [], []
    for each in (model, twin):
        torch.manual_seed(seed)
        result = work(each)
        results.append(list(result) if isinstance(result, (tuple, list)) else [result])
        states.append(torch.cat([torch.get_rng_state(), *gpu_random_state()]))
    for position, (ours, theirs) in enumerate(zip(*results, strict=True)):
        assert_close(ours, theirs, tolerance, f"result {position}")
    assert torch.equal(*states), "the generator is not where eager leaves it"
    assert_same_state(model, twin, tolerance)
    if captured and (
        state.history.steps > steps or any(weight.grad is not None for weight in twin.parameters())
    ):
        assert tightfit.stats_of(model).compiles, f"nothing was captured: {eager_reasons(model)}"
    if state.history.steps > steps and state.options.budget.least:
        plan = tightfit.plan_of(model)
        assert plan.floor == plan.unconstrained or actions(model) - {"keep", "eager"} or offloaded(plan)
    return results[0]


def offloaded(plan):
    return sum(segment.offloaded_bytes for segment in plan.segments)


def step_of(loss_of, seed=0):
    def step(model):
        model.zero_grad()
        loss = loss_of(model, seed)
        loss.backward()
        return loss

    return step


def actions(model):
    return {segment.action for segment in tightfit.plan_of(model).segments}


def eager_reasons(model):
    return " ".join(region.why for region in tightfit.stats_of(model).eager_regions)


def rebudget(model, budget):
    """Another budget for the same captured graphs, which saves the tests from tracing them again."""
    state = tightfit.api._state(model, "rebudget")
    state.options = dataclasses.replace(state.options, budget=Budget.parse(budget))

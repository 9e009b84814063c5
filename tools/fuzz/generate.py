"""Draws a program from a seed. Whatever eager PyTorch rejects is drawn again."""

import contextlib
import faulthandler
import multiprocessing
import random
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import replace

from fuzz import statements, steps
from fuzz.compare import first_difference
from fuzz.eager import accepts, eager_log
from fuzz.program import Program
from fuzz.rounding import jittered_logs
from fuzz.templates import expand

_TRIES = 8
_TRIAL_STEP = steps.PLAIN.replace("$one", "loop(batch(2, 4, 0.5, 2))")


def generate_apart(seed: int) -> Program:
    """In another process, since eager PyTorch rejects a few programs with a segfault."""
    context = multiprocessing.get_context("fork")
    for attempt in range(_TRIES):
        with (
            contextlib.suppress(BrokenProcessPool),
            ProcessPoolExecutor(1, context, faulthandler.disable) as pool,
        ):
            return pool.submit(generate, f"{seed}, {attempt}" if attempt else seed).result()
    raise RuntimeError(f"eager PyTorch died on {_TRIES} programs in a row for seed {seed}")


def generate(seed: int | str) -> Program:
    rng = random.Random(seed)
    while True:
        program = _with_statements(_outline(rng), rng)
        for _ in range(_TRIES):
            candidate = replace(program, steps=_steps(rng))
            if accepts(candidate.source()) and not _checkpoint_changes_the_result(candidate.source()):
                return candidate


def _outline(rng: random.Random) -> Program:
    fields = rng.choice([("h",), ("h", "loss"), ("h", "a", "loss"), ("a", "h"), ("loss",)])
    options = [(f"outputs={list(fields)}", 0.4), ("offload=folder", 0.15)]
    target = rng.choice(steps.TARGETS)
    if target == "model":
        options.append(('checkpoints=["blocks.*"]', 0.1))
    share = round(rng.uniform(0.1, 0.7), 2)
    return Program(
        width=rng.choice([16, 24, 32]),
        dtype=rng.choice(["float32", "float32", "float64"]),
        first_input=expand(rng.choice(steps.INPUTS), rng, {}, {}),
        opening=rng.choice(steps.OPENINGS),
        stem=(),
        block=(),
        depth=rng.choice([1, 2, 2, 3]),
        tail=(),
        fields=fields,
        target=target,
        options=tuple(option for option, chance in options if rng.random() < chance),
        budgets=rng.choice([("min", share, "ample"), ("min", "ample", share), ("ample", share, "min")]),
        steps=(_TRIAL_STEP,),
    )


def _with_statements(program: Program, rng: random.Random) -> Program:
    """Each is tried as it is added, or few of the programs that eager accepts would write in place."""
    places = ["stem"] * rng.randint(0, 2) + ["block"] * rng.randint(1, 5 - program.depth)
    for number, place in enumerate(places + ["tail"] * rng.randint(0, 2)):
        family = rng.choice(statements.FAMILIES)
        for _ in range(_TRIES):
            values = {"n": number, "d": rng.choice("hhha"), "s": rng.choice("hhha"), "r": rng.choice("haa")}
            statement = expand(rng.choice(family), rng, statements.RULES, values)
            candidate = replace(program, **{place: (*getattr(program, place), statement)})
            if accepts(replace(candidate, budgets=("ample",)).source()):
                program = candidate
                break
    return program


def _steps(rng: random.Random) -> tuple[str, ...]:
    """Each new kind of shape is another capture, which is most of a program's time. So there are few."""
    rows, length = rng.randint(2, 6), rng.randint(12, 48)
    others = [(rng.randint(2, 6), rng.randint(2, 48)), (rows, rng.randint(2, 48)), (rows - 1, length)]
    shapes = [(rows, length), *rng.sample([*others, (1, length), (rows, 1)], rng.choice([0, 1, 1, 1, 2]))]
    scales = rng.choice([[0.5], [0.25, 0.5, 0.75, 1.0]])
    counts = rng.choice([[2], [0, 1, 2, 3, 5]])

    def call(position: int) -> str:
        rows, length = shapes[position % len(shapes)]
        return f"loop(batch({rows}, {length}, {rng.choice(scales)}, {rng.choice(counts)}))"

    return tuple(
        expand(rng.choice(steps.STEPS), rng, {}, {"one": call(number), "two": call(rng.randrange(6))})
        for number in range(rng.randint(2, 4))
    )


def _checkpoint_changes_the_result(source: str) -> bool:
    """It does after `train()` between forward and backward, or if it is reentrant under `autograd.grad`.

    Then there is no oracle: `fit` treats a `checkpoint` that it captures as a plain call, and not others.
    """
    if "= checkpoint(" not in source:
        return False
    try:
        plain = eager_log(f"{source}\ncheckpoint = lambda function, x, use_reentrant: function(x)")
    except Exception:
        return True
    return first_difference(plain, eager_log(source), lambda: jittered_logs(source)) is not None

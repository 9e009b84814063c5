"""The quick part of `python -m fuzz`, and checks that it can fail."""

import os
import random
import signal
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from fuzz.check import Outcome, check
from fuzz.compare import first_difference
from fuzz.generate import generate, generate_apart
from fuzz.program import Program
from fuzz.shrink import shrink
from fuzz.templates import expand, listed
from fuzz.workers import outcomes

from tightfit.executor import node

SEEDS = [3, 4, 6, 201, 216, 227, 233, 245, 250, 299, 304, 335]
SMALL = Program(
    width=16,
    dtype="float32",
    first_input="x",
    opening="h, a = x * self.gain, x",
    stem=(),
    block=("init self.m = nn.Linear(D, D)\nh = self.m(h).sin()",),
    depth=1,
    tail=(),
    fields=("h",),
    target="model",
    options=(),
    budgets=("min",),
    steps=("loss_of(loop(batch(2, 8, 0.5, 2))).backward()",),
)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_program_matches_eager(seed):
    outcome = check(generate(seed).source())
    assert outcome.failure is None, outcome.details
    assert {"captured", "recomputed", "plans differed between budgets"} <= outcome.facts


def test_a_gradient_that_is_off_by_a_thousandth_is_caught(monkeypatch):
    assert check(SMALL.source()).failure is None
    right = node._run
    monkeypatch.setattr(node, "_run", lambda *args: [gradient * 1.001 for gradient in right(*args)])
    assert check(SMALL.source()).failure == "difference in grad"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (torch.zeros(2), None),
        (torch.tensor([1.0, torch.nan]), torch.ones(2)),
        (torch.ones(2).double(), torch.ones(2)),
        (torch.tensor([1, 2]), torch.tensor([1, 3])),
        ([torch.ones(2)], [torch.ones(2), torch.ones(2)]),
        (2.0, 2),
    ],
)
def test_values_that_only_look_alike_differ(ours, theirs):
    assert first_difference([("value", theirs)], [("value", theirs)], list) is None
    assert first_difference([("value", ours)], [("value", theirs)], list) is not None


def test_a_seed_always_gives_the_same_source():
    first = generate(7).source()
    torch.rand(1), random.random(), np.random.rand()
    assert generate(7).source() == first != generate(8).source()


def test_a_program_that_kills_eager_is_drawn_again(monkeypatch, tmp_path):
    def accepts(source):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return True

    monkeypatch.setattr("fuzz.generate.accepts", accepts)
    assert generate_apart(7) != generate_apart(7) == generate(7)


def test_templates_continue_over_lines_and_nest():
    (_, template) = listed("""
        first
        t = $s;
        if t:
            @rule
    """)
    code = expand(template, random.Random(0), {"rule": ["{{$s|$s}}.sin()"]}, {"s": "h"})
    assert code == "t = h\nif t:\n    h.sin()"


def test_a_printed_program_runs_by_itself():
    exec(SMALL.script(["min"], compile=False), {"__name__": "__main__"})


def test_shrinking_leaves_only_what_the_failure_needs():
    large = replace(SMALL, stem=("a", "b"), block=("c", "d"), depth=3, steps=("e", "f", "g"))
    small = shrink(large, lambda program: "d" in program.block and {"e", "g"} <= set(program.steps))
    assert small == replace(SMALL, block=("d",), steps=("e", "g"))


def test_a_worker_that_dies_or_hangs_fails_its_own_task_alone():
    def work(task):
        if task == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60 if task == "hangs" else 0)
        return Outcome()

    found = {task: outcome.failure for task, outcome in outcomes(work, ["hangs", "dies", "passes"], 2, 4)}
    assert found == {"dies": "the process died with exit code -9", "hangs": "hang", "passes": None}

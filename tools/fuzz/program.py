"""A generated program, and its source text."""

import itertools
import linecache
import re
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

_FOLDER = Path(__file__).parent
_NAMES = (f"fuzzed_{number}" for number in itertools.count())

_SOURCE = """\
import dataclasses
import math
import tempfile
{prelude}
import torch.nn.functional as F
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import tightfit
from tightfit.memory.budget import Budget

D, V, DTYPE = {width}, 200, torch.{dtype}
BUDGETS = {budgets}
{definitions}

class Block(nn.Module):
    def __init__(self):
        super().__init__()
{block_init}
    def forward(self, h, a, ids, mask, scale, count, extra):
        B, T, _ = h.shape
{block}        return h, a


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(D) + 0.5)
        self.blocks = nn.ModuleList(Block() for _ in range({depth}))
{model_init}
    def forward(self, x, ids, mask, scale, count):
        B, T, _ = x.shape
        extra = []
        {opening}
{stem}        for block in self.blocks:
            h, a = block(h, a, ids, mask, scale, count, extra)
{tail}        return dict(h=h, a=a, loss=sum(extra, h.square().mean()))


def batch(B, T, scale, count):
    x, mask = torch.randn(B, T, D, dtype=DTYPE), torch.rand(B, T) < 0.7
    mask[:, 0] = True
    return dict(x={first_input}, ids=torch.randint(V, (B, T)), mask=mask, scale=scale, count=count)


def build():
    seed_all(0)
    model = Model().to(DTYPE)
    return Loop(model, {target}, {fields})


def options(folder):
    return dict({options})

{steps}
STEPS = [{step_names}]
"""

_MAIN = """

if __name__ == "__main__":
    logs = []
    for fitted in (False, True):
        loop = build()
        with tempfile.TemporaryDirectory() as folder:
            if fitted:
                loop.forward = tightfit.fit(loop.forward, "min", compile={compile}, **options(folder))
            for budget in {budgets}:
                if fitted:  # not another `fit`, which would forget the steps so far
                    state = tightfit.api._state(loop.forward, "rebudget")
                    state.options = dataclasses.replace(state.options, budget=Budget.parse(budget))
                for step in STEPS:
                    step(loop, loop.model)
                    loop.observe()
        logs.append(loop.log)
    for (name, expected), (_, actual) in zip(*logs, strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, msg=f"{{name}}: {{{{}}}}".format)
"""


@dataclass(frozen=True)
class Program:
    width: int
    dtype: str
    first_input: str
    opening: str
    stem: tuple[str, ...]  # statements before the blocks
    block: tuple[str, ...]
    depth: int
    tail: tuple[str, ...]
    fields: tuple[str, ...]  # of the result, which the loop reads
    target: str
    options: tuple[str, ...]  # keyword arguments of `fit`
    budgets: tuple[str | float, ...]  # a number is a share of the way from the floor to unconstrained
    steps: tuple[str, ...]

    def source(self) -> str:
        code = "\n".join([*self.stem, *self.block, *self.tail])
        steps = [
            f"\ndef step_{number}(loop, model):\n{_indented(step.splitlines(), 4)}\n"
            for number, step in enumerate(self.steps)
        ]
        return _SOURCE.format(
            **vars(self)
            | {
                "prelude": (_FOLDER / "prelude.py").read_text().split("\n\n", 1)[1] + "\n",
                "definitions": "".join(f"\n\n{text}\n" for text in _definitions_named_in(code)),
                "block_init": _init_lines(self.block),
                "model_init": _init_lines(self.stem + self.tail),
                "stem": _forward_lines(self.stem),
                "block": _forward_lines(self.block),
                "tail": _forward_lines(self.tail),
                "fields": list(self.fields),
                "options": ", ".join(self.options),
                "steps": "".join(steps),
                "step_names": ", ".join(f"step_{number}" for number in range(len(steps))),
            }
        )

    def script(self, budgets: Iterable[int | str], compile: bool) -> str:
        """The source, ending in a comparison that needs nothing from this package."""
        return self.source() + _MAIN.format(budgets=list(budgets), compile=compile)


def load(source: str) -> ModuleType:
    """A new module each time, since Dynamo remembers code objects."""
    module = ModuleType(next(_NAMES))
    filename = f"{module.__name__}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    sys.modules[module.__name__] = module
    exec(compile(source, filename, "exec"), vars(module))
    return module


def _indented(lines: Iterable[str], columns: int) -> str:
    return "".join(textwrap.indent(line, " " * columns) + "\n" for line in lines)


def _init_lines(statements: Iterable[str]) -> str:
    lines = "\n".join(statements).splitlines()
    return _indented((line.removeprefix("init ") for line in lines if line.startswith("init ")), 8)


def _forward_lines(statements: Iterable[str]) -> str:
    return _indented((line for line in "\n".join(statements).splitlines() if not line.startswith("init ")), 8)


def _definitions_named_in(code: str) -> list[str]:
    """Each is a paragraph of its file, and goes by the first name that it defines or uses."""
    _, *paragraphs = (_FOLDER / "definitions.py").read_text().strip().split("\n\n\n")
    words = set(re.findall(r"\w+", code))
    return [text for text in paragraphs if re.findall(r"(?m)^(?:class |def )?(\w+)", text)[0] in words]

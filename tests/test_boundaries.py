"""Each rule of tools/boundaries.py can fail, and lets through what only looks alike."""

import subprocess
import sys

import boundaries
import pytest
from boundaries import breaches

DEVICES = [
    "torch.cuda.synchronize()",
    "import torch.xpu",
    "from torch import mps",
    "from torch.cuda import Stream",
    "import torch as t; t.cuda.Stream()",
    "f(x).is_cuda",
    "torch.get_device_module(device)",
    "from torch import get_device_module",
    "x.device.type == 'cuda'",
    "'cpu' != self._device.type",
    "device.type in ('meta', 'cpu')",
    "device.type == kind",
    "match device.type:\n    case 'cuda': pass",
    "from tightfit._torch import allocator",
    "from .._torch.allocator import settings",
]
PRIVATE = [
    "import torch._dynamo",
    "from torch import _C",
    "from torch.utils._pytree import tree_leaves",
    "torch._C._autograd.anything()",
    "aten._to_copy.default",
    "ops = torch.ops.aten; ops._to_copy",
    "Tensor._anything",
    "nn.Module._anything",
    "dist._anything",
    "import torch.nn.functional as F; F._anything",
    "from torch.optim import Optimizer; Optimizer._anything",
    "getattr(torch, '_anything')",
    "x._version",
    "f(x)._base",
    "self.module._modules",
    "operator._schema",
    "getattr(entries, '_metadata', None)",
    "self._optimizer_state_dict_pre_hooks",
]
OUTCOMES = [
    "Outcome(1, 2)",
    "simulate.Outcome(1, 2)",
    "from tightfit.planner.simulate import Outcome as Result; Result(1, 2)",
]


@pytest.mark.parametrize(
    ("text", "remedy", "homes"),
    [
        *((text, "only device/", ["device/cuda.py", "_torch/allocator.py"]) for text in DEVICES),
        *((text, "in _torch/", ["_torch/tensors.py"]) for text in PRIVATE),
        *((text, "call simulate()", ["planner/simulate.py"]) for text in OUTCOMES),
    ],
)
def test_it_is_refused_outside_its_home(text, remedy, homes):
    ((line, message),) = breaches("planner/search.py", f"\n{text}")
    assert line == 2 and remedy in message
    assert not any(breaches(home, text) for home in homes)


def test_one_rules_home_is_not_anothers():
    assert breaches("_torch/tensors.py", "torch.cuda.Stream()")
    assert breaches("device/cuda.py", "torch.cuda.memory._snapshot()")


def test_every_class_needs_a_docstring():
    text = "class A:\n    'For this.'\n    class B: pass\ndef f():\n    class _C: pass"
    assert [line for line, _ in breaches("_torch/tensors.py", text)] == [3, 5]


@pytest.mark.parametrize(
    "text",
    [
        "device.type == 'meta' or 'meta' != x.device.type",
        "torch.autocast(device.type)",
        "argument.type == 'Tensor'",
        "'torch.cuda'  # torch._C",
        "torch.__version__, Tensor.__torch_dispatch__",
        "from tightfit import _torch; _torch.version(x)",
        "self._version = 0; self._version == other._version",
        "sys._getframe(), usage._replace(other=0), trainer._signal_connector",
        "def f(outcome: Outcome) -> Outcome: return outcome",
    ],
)
def test_what_only_looks_alike_passes(text):
    assert breaches("runtime/step.py", text) == []


def test_the_command_names_the_file_and_the_line(tmp_path):
    def run():
        command = [sys.executable, "-S", boundaries.__file__, "."]  # without site-packages, so without torch
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "no Python files" in run().stderr
    (tmp_path / "step.py").write_text("x = 1\n")
    assert run().returncode == 0
    (tmp_path / "step.py").write_text("x = 1\nx._version\n")
    failed = run()
    assert failed.returncode == 1 and failed.stdout.startswith("step.py:2: _version is private")

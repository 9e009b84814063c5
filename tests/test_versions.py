"""A release of torch that is newer than any that has been tried."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import tightfit
from tightfit import _versions


@pytest.fixture
def newer(monkeypatch):
    monkeypatch.setattr(_versions, "NEWEST_TRIED", (2, 0))
    _versions.check_torch.cache_clear()
    yield
    _versions.check_torch.cache_clear()


def test_it_gets_one_warning_and_trains(newer):
    model = nn.Linear(4, 4)
    with pytest.warns(UserWarning, match=r"fit: tightfit has not been tried with torch 2\.\d+"):
        tightfit.fit(model)
    with pytest.warns(UserWarning, match="shard: tightfit has not been tried"):
        tightfit.shard(torch.optim.SGD(nn.Linear(4, 4).parameters()))
    with warnings.catch_warnings(action="error", category=UserWarning):
        tightfit.fit(model)
    model(torch.ones(4)).sum().backward()
    assert model.bias.grad.tolist() == [1] * 4


@pytest.mark.parametrize("name", ["torch._C._storage_Use_Count", "torch._inductor.utils.clear_caches"])
def test_a_private_name_that_it_lacks_is_named(newer, monkeypatch, name):
    monkeypatch.delattr(name)
    with pytest.raises(ImportError, match=rf'lacks \({name}\); upgrade tightfit, or install "torch<2\.1"'):
        tightfit.fit(nn.Linear(4, 4))


def test_also_one_that_importing_needs():
    script = "import torch; torch.__version__ = '3.0.0'; del torch._C._has_storage; import tightfit"
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "torch 3.0.0 lacks" in child.stderr and "_has_storage" in child.stderr.splitlines()[-1]

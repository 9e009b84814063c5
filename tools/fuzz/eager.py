"""The oracle: a program in plain PyTorch."""

import warnings

import torch

from fuzz.prelude import Log
from fuzz.program import load

_LARGEST = 1e6


def eager_log(source: str) -> Log:
    """The steps run once for each budget, and training goes on from one round to the next."""
    module = load(source)
    with warnings.catch_warnings(action="ignore"):
        loop = module.build()
        for _ in module.BUDGETS:
            for step in module.STEPS:
                step(loop, loop.model)
                loop.observe()
    return loop.log


def accepts(source: str) -> bool:
    """Whether it runs, and stays clear of overflow, where all wrong results look alike."""
    try:
        log = eager_log(source)
    except (SyntaxError, NameError):
        raise  # a mistake in a template
    except Exception:
        return False
    tensors = (value for _, value in log if isinstance(value, torch.Tensor) and value.is_floating_point())
    return all(bool((tensor.abs() < _LARGEST).all()) for tensor in tensors)

"""Runs a part of a fitted module, such as its backbone, within the budget when other code calls it alone."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from tightfit import _torch
from tightfit.runtime.frontend import Invocation
from tightfit.runtime.step import current


class PartCall:
    """Takes the place of one part's `__call__`."""

    def __init__(self, part: nn.Module, run: Callable[[Invocation], Any]) -> None:
        self.part = part
        self._run: Callable[[Invocation], Any] | None = run
        self.called_alone = False  # the last time, outside any backward
        if _torch.replaced_call(part) is None:  # or it is fitted or compiled by itself
            _torch.replace_call(part, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._run is None or _torch.replaced_call(self.part) is not self or _is_left_plain():
            return _torch.plain_call(self.part)(*args, **kwargs)
        # `torch.utils.checkpoint` calls it again in backward, and needs it to run as it did in forward.
        alone = self.called_alone or _torch.backward_pass_id() < 0
        try:
            if alone and torch.is_grad_enabled():
                return self._run(Invocation(self.part, args, kwargs, whole=True))
            return _torch.plain_call(self.part)(*args, **kwargs)
        finally:
            self.called_alone = alone

    def remove(self) -> None:
        self._run = None
        if _torch.replaced_call(self.part) is self:
            _torch.replace_call(self.part, None)


def _is_left_plain() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or current.get() is not None


@contextlib.contextmanager
def called_plainly(modules: Sequence[nn.Module], *_: Any) -> Iterator[None]:
    """For the length of a step's forward, so that Dynamo meets no frame of ours after a graph break."""
    calls = [call for call in map(_torch.replaced_call, modules) if isinstance(call, PartCall)]
    for call in calls:
        call.called_alone = False
        _torch.replace_call(call.part, None)
    try:
        yield
    finally:
        for call in calls:
            _torch.replace_call(call.part, call)

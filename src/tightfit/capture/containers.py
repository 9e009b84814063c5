"""Lets capture resume at torch's own containers after a graph break.

Dynamo never starts a trace in torch.nn's code. So below a break, such as FSDP2 makes at each block, a
`Sequential` or a `TransformerEncoderLayer` would run eagerly. During a fitted call, each is entered
through a function of ours.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

from torch import nn

from tightfit import _torch


def own_copy(function: Any) -> Any:
    """Dynamo keeps its cache and its verdicts on the code object, so a copy has its own."""
    return type(function)(function.__code__.replace(), function.__globals__, function.__name__)


def _enter(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


class Entrances:
    """The functions through which one fitted model's containers are entered."""

    def __init__(self) -> None:
        # One for each make of container: if Dynamo gives up on one, it goes on with the others.
        self._functions: dict[tuple[type, ...], Callable[..., Any]] = {}

    @contextlib.contextmanager
    def opened(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        theirs = {
            kind
            for kind in {type(module) for module in modules}
            if kind.forward is not nn.Module.forward
            and getattr(kind.forward, "__module__", "").startswith("torch.nn.modules.")
        }
        entered = []
        for module in modules:
            if type(module) in theirs and (make := _make_of(module)) and "forward" not in vars(module):
                if make not in self._functions:
                    self._functions[make] = own_copy(_enter)
                vars(module)["forward"] = MethodType(self._functions[make], module)
                entered.append(module)
        try:
            yield
        finally:
            for module in entered:
                vars(module).pop("forward", None)


def _make_of(module: nn.Module) -> tuple[type, ...]:
    children = _torch.children(module)
    return (type(module), *map(type, children)) if children else ()

"""`autograd.Function`: notices each call of `apply`, and runs a forward without autograd."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import function as functions

from tightfit._torch.tensors import tensor_leaves

_here = threading.local()
Around = Callable[[Any, Any, Any, Callable[[], Any]], Any]  # the class, its arguments, and the call itself


@contextlib.contextmanager
def around_functions(around: Around | None) -> Iterator[None]:
    """On this thread, `around` makes each call that is not captured."""
    _install()
    outer, _here.around = getattr(_here, "around", None), around
    try:
        yield
    finally:
        _here.around = outer


@functools.cache
def _install() -> None:
    """Below `Function.apply`, which Dynamo knows by its identity."""
    from torch._dynamo.eval_frame import skip_code

    base: Any = functions._SingleLevelFunction

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(_here, "around", None) is None:
            return super(base, cls).apply(*args, **kwargs)
        return watched(cls, args, kwargs)

    @torch._disable_dynamo
    def watched(cls: Any, args: Any, kwargs: Any) -> Any:
        return _here.around(cls, args, kwargs, lambda: super(base, cls).apply(*args, **kwargs))

    skip_code(apply.__code__)
    base.apply = classmethod(apply)


def forward_alone(function: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any, Sequence[Tensor | None]]:
    """Returns its result, and what it saves for backward."""
    context: Any = functions.FunctionCtx()
    context.needs_input_grad = tuple(isinstance(each, Tensor) and each.requires_grad for each in args)
    with torch.no_grad():
        if functions._is_setup_context_defined(function.setup_context):
            result = function.forward(*args, **kwargs)
            function.setup_context(context, tuple(args), result)
        else:
            result = function.forward(context, *args, **kwargs)
    return result, getattr(context, "to_save", ())


def saved_in_python(result: Any) -> list[Tensor | None]:
    """What the function that has just returned this has saved, in its order. Hooks of others hide it."""
    nodes = (tensor.grad_fn for tensor in tensor_leaves(result))
    node: Any = next((each for each in nodes if isinstance(each, functions.FunctionCtx)), None)
    return [] if node is None else [None if s.unpack_hook else s.data for s in node._raw_saved_tensors]

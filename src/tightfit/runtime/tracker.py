"""Watches the code that runs eagerly inside a fitted forward, so that its memory is counted."""

import os
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tightfit import _torch
from tightfit.device.backends import is_host, main_device
from tightfit.runtime import forecast
from tightfit.runtime.notes import Scratch
from tightfit.variants.scratch import backward_scratch_of, scratch_of

if TYPE_CHECKING:
    from tightfit.runtime.scope import Scope

_SMALL_BYTES = 1 << 16  # below this, estimating a kernel's scratch takes longer than running it
_LARGE_BYTES = 1 << 20  # from here, room is made before an operator runs
_NOT_THE_USERS = (
    os.path.dirname(os.path.dirname(__file__)),
    *(f"{torch.__path__[0]}{os.sep}{p}" for p in ("_", "utils", "autograd", "nn/functional")),
)


def users_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _scratch(func: Any, args: Any, read: list[Tensor], made: list[Tensor]) -> Scratch:
    tensors = (*read, *made)
    if sparse_bytes := forecast.sparse_scratch_bytes(func, read):
        return Scratch(sparse_bytes, sparse_bytes)
    if not (made and isinstance(func, _torch.OpOverload) and all(map(_torch.has_plain_storage, tensors))):
        return Scratch()
    if func.is_view or sum(tensor.nbytes for tensor in tensors) < _SMALL_BYTES:
        return Scratch()
    forward_bytes = scratch_of(func, args, read, made, torch.Tag.pointwise in func.tags)
    return Scratch(forward_bytes, backward_scratch_of(func, args, made[0], forward_bytes))


def _has_no_effect(func: Any) -> bool:
    own = isinstance(func, _torch.OpOverload) and func.namespace == "aten"
    return own and torch.Tag.nondeterministic_seeded not in func.tags


class Tracker(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, scope: "Scope") -> None:
        super().__init__()
        self._scope = scope

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would capture nothing

    def _is_tracing(self, func: Any, read: list[Tensor]) -> bool:
        """A dry run's own fake tensors count as real ones, but for the operators that only describe them."""
        modes = {tensor.fake_mode for tensor in read if isinstance(tensor, _torch.FakeTensor)}
        return bool(modes) and (modes != {self._scope.fitted.fake_mode} or func.namespace == "prim")

    def _make_room(self, func: Any, args: Any, kwargs: Any, read: list[Tensor]) -> None:
        scope = self._scope
        if scope.fitted.fake_mode is not None:
            return
        nbytes = forecast.result_bytes(func, args, kwargs) + forecast.sparse_scratch_bytes(func, read)
        if nbytes >= _LARGE_BYTES:
            device = kwargs.get("device") or main_device(tensor.device for tensor in read)
            if is_host(device) == is_host(scope.ledger.device):
                scope.before_eager_operation(read, nbytes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        read = _torch.tensor_leaves((args, kwargs))
        if torch.compiler.is_compiling() or self._is_tracing(func, read):
            return func(*args, **kwargs)
        written = _torch.written_by(func, args, kwargs)
        for tensor in written:
            self._scope.before_write(tensor)
        self._make_room(func, args, kwargs, read)
        try:
            result = func(*args, **kwargs)
        except torch.OutOfMemoryError:
            if written or not _has_no_effect(func) or not self._scope.may_go_on_with_less:
                raise
            self._scope.go_on_with_less()
            result = func(*args, **kwargs)
        made = _torch.tensor_leaves(result)
        self._scope.ran_eagerly(read, made, _scratch(func, args, read, made))
        return result

"""Watches the code that runs eagerly inside a fitted forward, so that its memory is counted."""

from typing import Any

import torch
from torch import Tensor

from tightfit import _torch
from tightfit.device.backends import is_host, main_device
from tightfit.executor.node import in_backward
from tightfit.runtime.governor import Governor
from tightfit.runtime.scope import Scope
from tightfit.tracing import forecast

_LARGE_BYTES = 1 << 20  # from here, room is made before an operator runs


class UncapturedCode(_torch.TorchDispatchMode):
    """Sees each operator outside the programs: makes room for it, runs it, and tells the tracer."""

    supports_higher_order_operators = True

    def __init__(self, scope: Scope, governor: Governor) -> None:
        super().__init__()
        self._scope, self._governor = scope, governor

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would capture nothing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        scope, kwargs = self._scope, kwargs or {}
        read = _torch.tensor_leaves((args, kwargs))
        # A forward may take a gradient itself. Making room in the middle of a segment's would break it.
        if torch.compiler.is_compiling() or in_backward.get() or self._is_tracing(func, read):
            return func(*args, **kwargs)
        bases = [tensor for tensor in read if _torch.base_of(tensor) is tensor]
        for tensor in read:
            _torch.keep_none_from_hooks(tensor)
        sparse = forecast.sparse_scratch_bytes(func, read)
        nbytes = forecast.result_bytes(func, args, kwargs) + sparse if scope.fitted.fake_mode is None else 0
        if nbytes >= _LARGE_BYTES:
            device = kwargs.get("device") or main_device(tensor.device for tensor in read)
            if is_host(device) == is_host(scope.ledger.device):
                self._governor.make_room(scope.note_read(bases), nbytes)
        result = self._run(func, args, kwargs)
        made, new, before = _torch.tensor_leaves(result), scope.note_read(bases), scope.account.nbytes
        scratch = forecast.scratch(func, args, read, made, sparse)
        scope.tracer.eager_operation(_with_storage(read), _with_storage(made), scratch)
        if any(tensor.requires_grad for tensor in read):
            scope.fitted.regions.note_this_line()
        if new or scope.account.nbytes > before:
            self._governor.make_room(new)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if written := _torch.written_by(func, args, kwargs):
            with self._scope.writing(written):
                return func(*args, **kwargs)
        try:
            return func(*args, **kwargs)
        except torch.OutOfMemoryError:
            is_torchs = isinstance(func, _torch.OpOverload) and func.namespace == "aten"
            if not (is_torchs and self._scope.may_recover) or torch.Tag.nondeterministic_seeded in func.tags:
                raise
        self._governor.recover()
        return func(*args, **kwargs)

    def _is_tracing(self, func: Any, read: list[Tensor]) -> bool:
        """A dry run's own fake tensors count as real ones, but for the operators that only describe them."""
        modes = {tensor.fake_mode for tensor in read if isinstance(tensor, _torch.FakeTensor)}
        return bool(modes) and (modes != {self._scope.fitted.fake_mode} or func.namespace == "prim")


def _with_storage(tensors: list[Tensor]) -> list[Tensor]:
    sparse = (tensor for tensor in tensors if tensor.layout is not torch.strided)
    return [*filter(_torch.has_plain_storage, tensors), *_torch.dense_parts(sparse)]

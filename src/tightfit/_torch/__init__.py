"""Every private torch name that `fit` relies on is in this package, since they move between releases.

Those of tensors, modules, operators and autograd are here. Dynamo, Inductor and SymPy take seconds to
import, so the functions that need them import them.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher as python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "python_dispatcher",
    "tree_leaves",
    "tree_map_only",
    "without_dispatch_modes",
]

uncaptured = torch._disable_dynamo
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
keeping_dispatch_keys = torch._C._PreserveDispatchKeyGuard
without_autocast = torch._C._DisableAutocast
backward_pass_id = torch._C._current_graph_task_id
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
push_saving_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saving_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
named_in_traces = torch._C._profiler._RecordFunctionFast  # nearly free while no profiler runs
next_node_order = torch.autograd._get_sequence_nr

# What fake tensors raise where a number or a size depends on their values.
TRACING_LOGGERS = ("torch._dynamo", "torch._subclasses")
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
# Calls that Dynamo records only to change a global setting, or that do nothing that matters here.
SETTERS = {
    "_backend_from_string",
    "_enter_autocast",
    "_exit_autocast",
    "_log_api_usage_once",
    "_sdpa_kernel",
    "_set_grad_enabled",
}
FORWARD_MODE = "_enter_dual_level"
ASSERTIONS = {"_assert", "_assert_async", "_assert_scalar", "_assert_tensor_metadata", "_check"}
# They update running statistics without saying so in their schemas.
BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_PLAIN_DISPATCH = (Tensor.__torch_dispatch__, FakeTensor.__torch_dispatch__)
_has_storage = torch._C._has_storage
_is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


def tensor_leaves(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def address(tensor: Tensor) -> int:
    """Of its first element. Each fake storage is given a stretch of made-up addresses."""
    if isinstance(tensor, FakeTensor):
        return (storage_id(tensor) << 64) + int(tensor.storage_offset()) * tensor.itemsize
    return tensor.data_ptr()


def id_of_storage(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def tensors_using(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` itself is one


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def forward_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def hook_count(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ())


def children(module: torch.nn.Module) -> Collection[torch.nn.Module | None]:
    return module._modules.values()


def members(root: torch.nn.Module) -> tuple[list[torch.nn.Module], list[Tensor]]:
    """Its modules, parents first, and their parameters and buffers. Faster than building names."""
    modules, seen = [root], {root}
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    tables = (table for module in modules for table in (module._parameters, module._buffers) if table)
    return modules, [tensor for table in tables for tensor in table.values() if tensor is not None]


def on_replication(module: torch.nn.Module, callback: Callable[[], Any] | None) -> None:
    """Have `nn.DataParallel` call this in place of copying the module, or with None no longer."""
    vars(module).pop("_replicate_for_data_parallel", None)
    if callback is not None:
        vars(module)["_replicate_for_data_parallel"] = callback


def replaced_call(module: torch.nn.Module) -> Callable[..., Any] | None:
    return vars(module).get("_compiled_call_impl")


def replace_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """Calling the module runs this from now on, as after `module.compile()`. Returns what it ran before."""
    before = vars(module).pop("_compiled_call_impl", None)
    if call is not None:
        vars(module)["_compiled_call_impl"] = call
    return before


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Its hooks, and then its forward."""
    return module._call_impl


def takes_derivatives_itself() -> bool:
    """Whether the caller is inside forward-mode differentiation, or a transform of `torch.func`."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def call_host_kernel(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Past any dispatch mode, which still sees the operators that the kernel calls."""
    return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def active_ddp() -> torch.nn.parallel.DistributedDataParallel | None:
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def version(tensor: Tensor) -> int:
    return tensor._version


def has_plain_storage(tensor: Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ in _PLAIN_DISPATCH
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and _has_storage(tensor)
        and not _is_functorch_wrapped(tensor)
    )


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the data of a sparse or wrapped one, as far as it tells."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    return [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]


def dense_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The plain ones themselves, and those that hold the others' data."""
    return [
        part
        for tensor in tensors
        for part in ([tensor] if has_plain_storage(tensor) else dense_parts(plain_parts(tensor)))
    ]


def data_bytes(tensor: Tensor) -> int:
    return sum(part.nbytes for part in dense_parts([tensor]))


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def nodes_made(result: Any, given: Any) -> set[Any]:
    """The autograd nodes of a call's results that its arguments did not have."""
    older = {tensor.grad_fn for tensor in tensor_leaves(given)}
    return {tensor.grad_fn for tensor in tensor_leaves(result)} - older - {None}


def python_of(node: Any) -> tuple[Any, ...]:
    """The backward of an autograd node that has one in Python, and then the code that fills its context."""
    function = getattr(node, "_forward_cls", None)
    if function is None:
        return ()
    if function.backward.__module__ == "torch._library.autograd":  # it stands for a custom operator's
        info = inspect.getclosurevars(function.backward).nonlocals["info"]
        return tuple(filter(None, (info._backward_fn, info._setup_context_fn)))
    return function.backward, function.forward, function.setup_context


def call_of_engine(thread: int) -> FrameType | None:
    """The frame in which that thread waits for a backward, if it does."""
    frame = sys._current_frames().get(thread)
    return frame if frame is not None and frame.f_code.co_name == "_engine_run_backward" else None


def order_of(node: Any) -> int:
    return node._sequence_nr()


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> Iterator[tuple[Tensor, Callable[[Any, Any], None]]]:
    """The plain tensors that an autograd node holds without hooks, each with a way to give it some."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            raw = getattr(node, "_raw" + name)
            slots = raw if isinstance(raw, tuple) else (raw,)
            if any(slot.unpack_hook is not None for slot in slots):
                continue
            getattr(node, name if hasattr(type(node), name) else name[1:])
        except RuntimeError:  # it was freed or changed, which backward will report
            continue
        yield from (
            (s.data, s.register_hooks) for s in slots if s.data is not None and has_plain_storage(s.data)
        )


def copies(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """In one kernel, where the device can."""
    return torch._foreach_mul(list(tensors), 1) if tensors else []


def detached(tensor: Tensor) -> Tensor:
    """It shares the version counter even when a dispatch mode is the caller."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def operator_name(operator: Any) -> str:
    """ "add_" for `aten.add_.Tensor`, and the plain name of anything else."""
    packet = getattr(operator, "overloadpacket", operator)
    return operator if isinstance(operator, str) else getattr(packet, "__name__", type(operator).__name__)


def is_custom_function(operator: Any) -> bool:
    """It stands for an `autograd.Function` that Dynamo has traced."""
    return operator_name(operator) == "autograd_function_apply"


def schema(operator: OpOverload) -> Any:
    return operator._schema


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that one call of an operator changes in place."""
    if not isinstance(operator, OpOverload):
        return []
    if operator._opname in BATCH_NORMS:
        return [tensor for tensor in args[3:5] if tensor is not None and args[5]]
    if not operator._schema.is_mutable:
        return []
    written = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return tensor_leaves(written)


def will_accumulate(leaf: Tensor) -> bool:
    """Whether the running backward pass adds to `leaf.grad`, as `torch.autograd.grad` does not."""
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(leaf).node)
    except RuntimeError:
        return False


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def unfolds_on_cpu(shapes: Sequence[Sequence[int]], dtype: torch.dtype, settings: Sequence[Any]) -> bool:
    """Whether a convolution with this input and weight copies out every patch that it reads."""
    with without_dispatch_modes():
        images, weight = (torch.empty((), dtype=dtype, device="cpu").expand(shape) for shape in shapes)
        return "Mkldnn" not in str(torch._C._select_conv_backend(images, weight, None, *settings))


def attention_kernels() -> tuple[bool, ...]:
    return tuple(getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS)


def set_attention_kernels(enabled: Sequence[bool]) -> None:
    for name, flag in zip(_ATTENTION_KERNELS, enabled, strict=True):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(flag)


def functionalised(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

    return dispatch_functionalize(function, FunctionalTensorMode())


@contextlib.contextmanager
def keeping_saving_hooks_allowed() -> Iterator[None]:
    """A captured `torch.func` transform forbids them in one node and allows them in another, which an
    error between the two never reaches.
    """
    allowed = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if allowed:
            torch._C._autograd._saved_tensors_hooks_enable()


@contextlib.contextmanager
def untouched_by_caller() -> Iterator[None]:
    """Lets us trace in the middle of the caller's step, whatever modes and hooks it has set."""
    hooks = []
    while (top := torch._C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        hooks.append(top)
        pop_saving_hooks()
    try:
        with (
            without_dispatch_modes(),
            without_autocast(),
            torch.autograd.set_detect_anomaly(False),
            torch.autograd.set_multithreading_enabled(False),  # a GPU's backward must stay on this thread
        ):
            yield
    finally:
        for pack, unpack in reversed(hooks):
            push_saving_hooks(pack, unpack)

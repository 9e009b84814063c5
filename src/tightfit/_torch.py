"""Every private torch name that `fit` relies on, since they move between releases.

Dynamo and Inductor take seconds to import, so the functions that need them import them.
"""

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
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
_INDUCTOR_SETTINGS = {
    "fallback_random": True,  # eager's draws, which a replay can repeat whatever its variant
    "graph_partition": False,
    "reorder_for_locality": False,  # it would undo the order of recomputation
    "comprehensive_padding": False,
}
_PLAIN_DISPATCH = (Tensor.__torch_dispatch__, FakeTensor.__torch_dispatch__)
_has_storage = torch._C._has_storage
_is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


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


def active_ddp() -> torch.nn.parallel.DistributedDataParallel | None:
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


@dataclass(frozen=True)
class FsdpGroup:
    """Weights that FSDP2 gathers together. Bytes are of the whole, gathered tensors."""

    sharded: list[Any]
    gathered: list[Tensor]
    buffers: list[Tensor]  # that hold the gathered weights
    weight_bytes: int
    gradient_bytes: int
    reduced_bytes: int  # of the gradients, in the type that they are summed in
    reshards: bool  # after forward
    reduces: bool


def fsdp_groups(modules: Sequence[torch.nn.Module]) -> list[FsdpGroup]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrapped: list[Any] = [] if fsdp is None else [m for m in modules if isinstance(m, fsdp.FSDPModule)]
    found = []
    for state in dict.fromkeys(module._get_fsdp_state() for module in wrapped):
        several = hasattr(state, "_fsdp_param_groups")
        for group in state._fsdp_param_groups if several else filter(None, [state._fsdp_param_group]):
            params, policy = group.fsdp_params, group.mp_policy
            sizes = [(p.sharded_param, policy.param_dtype or p.sharded_param.dtype) for p in params]
            trainable = [(weight.numel(), dtype) for weight, dtype in sizes if weight.requires_grad]
            found.append(
                FsdpGroup(
                    [p.sharded_param for p in params],
                    [p._unsharded_param for p in params if hasattr(p, "_unsharded_param")],
                    [buffer for p in params for buffer in p.all_gather_outputs],
                    sum(weight.numel() * dtype.itemsize for weight, dtype in sizes),
                    sum(count * dtype.itemsize for count, dtype in trainable),
                    sum(count * (policy.reduce_dtype or dtype).itemsize for count, dtype in trainable),
                    group._reshard_after_forward and group.reshard_after_backward,
                    group.reduce_grads,
                )
            )
    return found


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
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    return [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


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
    return [tensor for tensor in tree_leaves(written) if isinstance(tensor, Tensor)]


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


def evaluate(expression: Any, values: Mapping[Any, Any]) -> Any:
    """A size expression's value. The symbols' values can be ints, SymInts or fx proxies."""
    if isinstance(expression, int):
        return expression
    if expression in values:
        return values[expression]
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, dict(values), expression)


@functools.lru_cache(maxsize=8192)
def evaluator(expression: Any) -> Callable[[Mapping[str, int]], int]:
    """Many times faster than `evaluate`, for whole numbers by their symbols' names."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
    from torch.utils._sympy.printers import PythonPrinter

    return functools.partial(
        eval, compile(PythonPrinter().doprint(expression), "<size>", "eval"), SYMPY_INTERP
    )


def hint(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint


def symbolic_sizes(hints: Sequence[int]) -> tuple[FakeTensorMode, list[Any]]:
    """A fake mode with a shape environment of its own, and a size in it for each hint."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    sizes = []
    for position, hint in enumerate(hints):
        source = ConstantSource(f"size{position}")
        create = env.create_symbol if hint > 1 else env.create_unspecified_symbol
        sizes.append(
            env.create_symintnode(create(hint, source, DimDynamic.DYNAMIC), hint=hint, source=source)
        )
    return FakeTensorMode(shape_env=env, allow_non_fake_inputs=True), sizes


def assumptions(mode: FakeTensorMode, sizes: Sequence[Any]) -> Callable[[Sequence[int]], bool]:
    """A test of whether other sizes meet all that tracing under `mode` has assumed so far."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    assert mode.shape_env is not None
    text = mode.shape_env.produce_guards_expression(sizes, ignore_static=False) if sizes else None
    code = compile(text or "True", "<size guards>", "eval")
    return lambda values: eval(code, SYMPY_INTERP, {"L": {f"t{i}": v for i, v in enumerate(values)}})


def functionalised(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

    return dispatch_functionalize(function, FunctionalTensorMode())


def inductor_decompositions() -> dict[Any, Any]:
    from torch._inductor import config, decomposition

    with config.patch(_INDUCTOR_SETTINGS):
        return dict(decomposition.select_decomp_table())


def inductor_compile(module: torch.fx.GraphModule, examples: Sequence[Any], mode: FakeTensorMode) -> Any:
    """Compiled code that empties its list of arguments, and gives every result the strides it was
    traced with.
    """
    from torch._guards import TracingContext, tracing
    from torch._inductor import compile_fx, config
    from torch._inductor.virtualized import V

    output = module.graph.output_node()
    results: Any = output.args[0]
    output.meta["user_visible_output_idxs"] = [i for i, node in enumerate(results) if node is not None]
    module.graph.eliminate_dead_code()
    with config.patch(_INDUCTOR_SETTINGS), tracing(TracingContext(mode)), V.set_fake_mode(mode):
        return compile_fx.compile_fx_inner(module, examples, is_inference=True, layout_opt=False)


def inductor_cache() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def forget_inductors_loads() -> None:
    from torch._inductor.utils import clear_caches

    clear_caches()


def inductor_orders_draws() -> bool:
    from torch._inductor.fx_passes import post_grad

    return hasattr(post_grad, "_chain_random_ops_for_ordering")


def extern_kernels() -> Any:
    from torch._inductor import select_algorithm

    return select_algorithm.extern_kernels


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


class Dynamo:
    """Dynamo with its own settings, recompile count and memory of sizes, in force only during a call."""

    def __init__(self, function: Callable[..., Any], backend: Callable[..., Any], **settings: Any) -> None:
        from torch._dynamo import config

        isolated = "isolate_recompiles" in inspect.signature(torch.compile).parameters
        options: dict[str, Any] = {"isolate_recompiles": True} if isolated else {}
        if not isolated:
            # Without isolation every fitted model of one class draws on the same count.
            settings["recompile_limit"] = settings["accumulated_recompile_limit"]
        self._settings = config.patch(settings)  # made once: each leaves a context variable behind
        self._sizes_seen: Any = None
        with self._settings:
            self._compiled = torch.compile(function, backend=backend, **options)
        self.breaks: list[tuple[str, Sequence[Any]]] = []  # the reason, and the user's stack

    def generalise(self, leading_size: int) -> None:
        """In later captures, a first dimension that has had this size is symbolic."""
        from torch._dynamo import pgo

        for state in (self._sizes_seen or {}).values():
            for seen in state.automatic_dynamic.values():
                if isinstance(seen.size, tuple) and seen.size[:1] == (leading_size,):
                    seen.size = (pgo.auto_dynamic, *seen.size[1:])

    def __call__(self, *args: Any) -> Any:
        from torch._dynamo import pgo, utils

        if self._sizes_seen is None:
            self._sizes_seen = collections.defaultdict(pgo.CodeState)
        theirs, pgo._CODE_STATE = pgo._CODE_STATE, self._sizes_seen
        known = len(utils.graph_break_reasons)
        try:
            with self._settings:
                return self._compiled(*args)
        finally:
            pgo._CODE_STATE = theirs
            self.breaks += [(found.reason, found.user_stack) for found in utils.graph_break_reasons[known:]]
            del utils.graph_break_reasons[known:]


def dynamo_setting(name: str) -> Any:
    from torch._dynamo import config

    return getattr(config, name)

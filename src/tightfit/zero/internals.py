"""What sharding needs from torch that is private, or named differently between versions."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

# torch 2.13 renamed these two, and warns about the old names.
_SUFFIXED = hasattr(dist, "reduce_scatter_single")
reduce_scatter_single = getattr(dist, "reduce_scatter_single" if _SUFFIXED else "reduce_scatter_tensor")
all_gather_single = getattr(dist, "all_gather_single" if _SUFFIXED else "all_gather_into_tensor")


def gloo_beside(group: dist.ProcessGroup, timeout: timedelta) -> Any:
    """Connect the members of `group` over gloo. Only they call it.

    `new_group` needs all ranks, or else names the group by how many others each member happens to have.
    """
    if not dist.is_gloo_available():
        raise RuntimeError("this build of torch has no gloo")
    store = group.get_group_store()
    # The store may outlive a group, and still hold the addresses of an earlier connection.
    serial = (store.add("tightfit/connections", 1) - 1) // group.size()
    own = dist.PrefixStore(f"tightfit/{serial}", store)
    return dist.ProcessGroupGloo(own, group.rank(), group.size(), timeout)


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    """Return how long the group's collectives on `device` wait for a rank."""
    options = getattr(group._get_backend(device), "options", None)
    return dist.default_pg_timeout if options is None else options._timeout


def accumulator_of(param: Tensor) -> Node:
    """Return the node that writes `param.grad`, frozen or not. It lasts for as long as someone holds it."""
    trainable = param.requires_grad
    node = get_gradient_edge(param.requires_grad_()).node
    param.requires_grad_(trainable)
    return node


def version_of(tensor: Tensor) -> int:
    """Return how many in-place writes `tensor` and its views have had, apart from those through `.data`."""
    return tensor._version


def will_run(node: Node) -> bool:
    """Whether the running backward reaches `node`. It cannot see into reentrant checkpoints."""
    return torch._C._will_engine_execute_node(node)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the outermost running backward ends. If that raises, it is dropped uncalled."""

    def finished() -> None:
        enclosing = torch._C._current_autograd_node()
        if enclosing is None:
            callback()
            return

        # This backward ran inside a node of another one, as a reentrant checkpoint's does.
        def returned(*_: Any) -> None:
            handle.remove()
            after_backward(callback)

        handle = enclosing.register_hook(returned)

    torch.autograd.Variable._execution_engine.queue_callback(finished)


def step_without_hooks(optimizer: torch.optim.Optimizer, *closure: Callable[[], Any]) -> None:
    """Step `optimizer` without its step hooks, which the sharded optimizer runs once for all buckets."""
    step: Any = type(optimizer).step
    # It has none if it never called `Optimizer.__init__`.
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, *closure)
    # A scheduler that was built on this optimizer looks here to see that it has been stepped.
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_hook_table(attribute: str) -> bool:
    """Whether an optimizer keeps hooks under this name."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments that a call of `operator` writes to."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def replace_step(optimizer: torch.optim.Optimizer, step: Callable[..., Any]) -> None:
    """Give this one optimizer another `step`, which its schedulers will neither wrap nor warn about."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = step  # type: ignore[method-assign]


def is_tracing() -> bool:
    """Whether this thread is inside `torch.compile`'s compiler, as opposed to the code that it made."""
    return torch._guards.TracingContext.try_get() is not None


def keep_out_of_graphs(subclass: type[Tensor]) -> None:
    """Make Dynamo leave operations on tensors of this class to eager PyTorch."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(subclass)

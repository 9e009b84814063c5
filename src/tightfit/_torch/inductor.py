"""Inductor, entered below `torch.compile`, with the settings that replay needs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

_SETTINGS = {
    "fallback_random": True,  # eager's draws, which a replay can repeat whatever its variant
    "graph_partition": False,
    "reorder_for_locality": False,  # it would undo the order of recomputation
    "comprehensive_padding": False,
}


def decompositions() -> dict[Any, Any]:
    from torch._inductor import config, decomposition

    with config.patch(_SETTINGS):
        return dict(decomposition.select_decomp_table())


def compile_graph(module: torch.fx.GraphModule, examples: Sequence[Any], mode: FakeTensorMode) -> Any:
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
    settings = dict(_SETTINGS)
    if any(isinstance(size, torch.SymInt) for size in examples):
        # Its thresholds on sizes would have each graph compiled three times as lengths change.
        settings["triton.mix_order_reduction"] = False
    with config.patch(settings), tracing(TracingContext(mode)), V.set_fake_mode(mode):
        return compile_fx.compile_fx_inner(module, examples, is_inference=True, layout_opt=False)


def cache_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def forget_loads() -> None:
    from torch._inductor.utils import clear_caches

    clear_caches()


def orders_draws() -> bool:
    from torch._inductor.fx_passes import post_grad

    return hasattr(post_grad, "_chain_random_ops_for_ordering")


def extern_kernels() -> Any:
    from torch._inductor import select_algorithm

    return select_algorithm.extern_kernels

"""The other ways to train in less memory. Each turns a workload into a function that runs one step.

Compiled transformers models build a dense attention mask, which would slow them unfairly. So every peer
runs causal attention without one, and returns only the loss.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import transformers as hf
from torch import nn
from torch._functorch import config as partitioner
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama
from workloads import Batch, Workload

Step = Callable[[Batch], None]
aten = torch.ops.aten
_COSTLY = [
    aten.mm.default,
    aten.addmm.default,
    aten.convolution.default,
    *(
        getattr(aten, f"_scaled_dot_product_{kernel}").default
        for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
    ),
]
hf.AttentionInterface.register("unmasked", sdpa_attention_forward)


def _model(workload: Workload) -> nn.Module:
    model = workload.twin()
    if workload.causal:
        model.set_attn_implementation("unmasked")
    return model


def _checkpoint(model: nn.Module, workload: Workload, **options: object) -> None:
    wrap = partial(checkpoint_wrapper, **options)
    apply_activation_checkpointing(model, wrap, lambda module: type(module).__name__ in workload.blocks)


def _step(
    model: nn.Module, compiled: bool = False, context: Callable[[], object] = contextlib.nullcontext
) -> Step:
    def loss_of(batch: Batch) -> torch.Tensor:
        return model(**batch).loss

    # Dynamo keeps compiled code on the code object, and would hand one peer's to the next.
    loss_of.__code__ = loss_of.__code__.replace(co_name=f"loss_of_{id(model)}")
    forward = torch.compile(loss_of) if compiled else loss_of

    def step(batch: Batch) -> None:
        with context():
            forward(batch).backward()

    return step


def plain(workload: Workload, compiled: bool = False) -> Step:
    return _step(_model(workload), compiled)


def checkpointed(workload: Workload, compiled: bool = False, **options: object) -> Step:
    model = _model(workload)
    _checkpoint(model, workload, **options)
    # transformers' layers have side effects, at which Dynamo would give up on every checkpointed layer.
    lenient = partial(torch._dynamo.config.patch, skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    return _step(model, compiled, lenient if compiled else contextlib.nullcontext)


def saving_on_cpu(workload: Workload) -> Step:
    return _step(_model(workload), context=partial(torch.autograd.graph.save_on_cpu, pin_memory=True))


def partitioned(workload: Workload, share: float) -> Step:
    return _step(_model(workload), True, partial(partitioner.patch, activation_memory_budget=share))


def liger(workload: Workload, checkpointing: bool = False) -> Step:
    """It patches transformers itself, so its patches are in force only during its own steps."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model, names = _model(workload), vars(modeling_llama)
    before = dict(names)
    apply_liger_kernel_to_llama(model=model)
    theirs = {name: value for name, value in names.items() if before.get(name) is not value}
    names.update(before)
    if checkpointing:
        _checkpoint(model, workload)
    return _step(model, context=partial(mock.patch.multiple, modeling_llama, **theirs))


def peers_for(workload: Workload, device: torch.device) -> dict[str, Callable[[Workload], Step]]:
    peers = {
        "eager": plain,
        "checkpointing": checkpointed,
        "selective": partial(checkpointed, context_fn=partial(create_selective_checkpoint_contexts, _COSTLY)),
        "compile": partial(plain, compiled=True),
        "compile+checkpointing": partial(checkpointed, compiled=True),
        "compile+budget0.5": partial(partitioned, share=0.5),
        "compile+budget0.1": partial(partitioned, share=0.1),
    }
    if device.type == "cuda":
        peers["save_on_cpu"] = saving_on_cpu
        if workload.causal:
            peers.update({"liger": liger, "liger+checkpointing": partial(liger, checkpointing=True)})
    return peers

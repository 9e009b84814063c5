"""Reads which weights FSDP2 gathers together, and how."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class ParamGroup:
    """Weights that FSDP2 gathers together. Bytes are of the whole, gathered tensors."""

    sharded: list[Any]
    gathered: list[Tensor]
    buffers: list[Tensor]  # that hold the gathered weights
    weight_bytes: int
    gradient_bytes: int
    reduced_bytes: int  # of the gradients, in the type that they are summed in
    reshards: bool  # after forward
    reduces: bool


def _dtypes(param: Any, group: Any) -> tuple[torch.dtype, torch.dtype]:
    """The type that a weight is gathered in, and the one that its gradient is summed in."""
    own = param.sharded_param.dtype
    policy = getattr(param, "mp_policy", None) or group.mp_policy
    gathered = getattr(param, "param_dtype", policy.param_dtype) or own  # the first is set at the first step
    since_2_15 = hasattr(policy, "param_dtype_override_fn")
    return gathered, policy.reduce_dtype or (own if since_2_15 else gathered)


def groups_in(modules: Sequence[torch.nn.Module]) -> list[ParamGroup]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrapped: list[Any] = [] if fsdp is None else [m for m in modules if isinstance(m, fsdp.FSDPModule)]
    found = []
    for state in dict.fromkeys(module._get_fsdp_state() for module in wrapped):
        several = hasattr(state, "_fsdp_param_groups")
        for group in state._fsdp_param_groups if several else filter(None, [state._fsdp_param_group]):
            params = group.fsdp_params
            sizes = [(p.sharded_param, *_dtypes(p, group)) for p in params]
            trainable: list[Any] = [
                (weight.numel(), *dtypes) for weight, *dtypes in sizes if weight.requires_grad
            ]
            found.append(
                ParamGroup(
                    [p.sharded_param for p in params],
                    [p._unsharded_param for p in params if hasattr(p, "_unsharded_param")],
                    [buffer for p in params for buffer in p.all_gather_outputs],
                    sum(weight.numel() * dtype.itemsize for weight, dtype, _ in sizes),
                    sum(count * dtype.itemsize for count, dtype, _ in trainable),
                    sum(count * dtype.itemsize for count, _, dtype in trainable),
                    group._reshard_after_forward and group.reshard_after_backward,
                    group.reduce_grads,
                )
            )
    return found

"""Manual mode's marks: the tensors that the user wants kept."""

import difflib
import fnmatch
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tightfit import _torch


def mark(tensor: Tensor) -> Tensor:
    """Dynamo records a call of this as it is, and reading the graph turns it into a cut."""
    return tensor


def checkpoint_here(tensor: Tensor) -> Tensor:
    """Keep `tensor` for backward, and recompute what lies between such marks. Returns `tensor`.

    Outside a fitted model it does nothing.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"checkpoint_here: expected a tensor, but got a {type(tensor).__name__}")
    mark(tensor)
    return tensor


def mark_output(module: nn.Module, args: Any, output: Any) -> None:
    for tensor in _torch.tensor_leaves(output):
        mark(tensor)


def record_marks() -> None:
    torch.compiler.allow_in_graph(mark)


def modules_named(target: object, patterns: Sequence[str]) -> list[nn.Module]:
    """A `*` stays within one part of a name, so "layers.*" means the layers and not all that is in them."""
    if patterns and not isinstance(target, nn.Module):
        raise TypeError(
            "fit: checkpoints names modules, but the target is a function; use checkpoint_here in it"
        )
    modules = dict(target.named_modules(remove_duplicate=False)) if isinstance(target, nn.Module) else {}
    chosen: list[nn.Module] = []
    for pattern in patterns:
        names = [name for name in modules if name and _matches(name, pattern)]
        if not names:
            near = difflib.get_close_matches(pattern.replace("*", "0"), modules, n=4, cutoff=0.3)
            advice = f"the nearest names are {', '.join(near)}" if near else "see model.named_modules()"
            raise ValueError(f"fit: checkpoints has {pattern!r}, which matches no module; {advice}")
        chosen += [modules[name] for name in names]
    return list(dict.fromkeys(chosen))


def unmark(target: nn.Module) -> None:
    for hooks in map(_torch.forward_hooks, target.modules()):
        for key in [key for key, hook in hooks.items() if hook is mark_output]:
            del hooks[key]


def _matches(name: str, pattern: str) -> bool:
    # A leading * stands for any prefix, as in "*.mlp".
    parts, wanted = name.split("."), pattern.split(".")
    if pattern.startswith("*") and len(wanted) > 1:
        parts = parts[-len(wanted) :]
    return len(parts) == len(wanted) and all(map(fnmatch.fnmatchcase, parts, wanted))

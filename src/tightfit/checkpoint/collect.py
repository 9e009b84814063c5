"""Turn one rank's live state into a tree of copied plain values and a table of tensor shares."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from tightfit._torch import module_versions
from tightfit.checkpoint.dtypes import DTYPE_NAMES
from tightfit.checkpoint.errors import CheckpointError, failing_as, refuse_if
from tightfit.checkpoint.names import Names, canonical, class_name, is_sharded, kind_of, unwrapped
from tightfit.checkpoint.pretrained import facts_about
from tightfit.checkpoint.shares import LocalShards, UnusableTensor, flat_share, share_of
from tightfit.checkpoint.subclasses import taken_apart
from tightfit.checkpoint.tree import (
    MAPPINGS,
    MAX_DEPTH,
    NUMPY_DTYPE,
    SCALARS,
    SEQUENCES,
    Stateful,
    TensorRef,
    join,
)

MAX_ARRAY_BYTES = 1 << 20


@dataclass(frozen=True)
class Collected:
    """One rank's state, split into a tree of plain values and the tensors that the tree refers to."""

    state: Any
    shares: dict[str, LocalShards]
    names: Names


@dataclass(frozen=True)
class _Runs:
    """What a sharded optimizer holds of a tensor of `shape`: runs, with their row-major offsets."""

    shape: tuple[int, ...]
    runs: list[tuple[int, torch.Tensor]]


def collect(state: object) -> Collected:
    if not isinstance(state, Mapping):
        raise CheckpointError(
            f'save: state must be a dict, such as {{"model": model}}, not a {type(state).__name__}'
        )
    names = Names(state)
    collector = _Collector(names)
    tree = collector.visit(dict(state), "")
    refuse_if(collector.problems, "cannot save this state, and nothing was written")
    return Collected(tree, collector.shares, names)


class _Collector:
    """Walks the user's state, copying its plain values and noting its tensors and what cannot be saved."""

    def __init__(self, names: Names) -> None:
        self.shares: dict[str, LocalShards] = {}
        self.problems: list[str] = []
        self._names = names
        self._tied: dict[Hashable, TensorRef] = {}
        self._ancestors: list[int] = []

    def visit(self, value: Any, path: str) -> Any:
        if type(value) in SCALARS:
            return value
        if isinstance(value, torch.Tensor | _Runs):
            return self._tensor(value, path)
        if type(value) is np.ndarray or isinstance(value, np.generic):
            return self._array(value, path)
        if id(value) in self._ancestors:
            return self.problems.append(f"{path} contains itself")
        if len(self._ancestors) >= MAX_DEPTH:
            return self.problems.append(f"{path} is nested more than {MAX_DEPTH} deep")
        self._ancestors.append(id(value))
        try:
            return self._container(value, path)
        finally:
            self._ancestors.pop()

    def _container(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in MAPPINGS:
            for name in value:
                if not _is_plain_key(name):
                    self.problems.append(
                        f"{path or 'the state'} has the key {name!r:.60}, which is not plain"
                    )
            return kind({name: self.visit(child, join(path, name)) for name, child in value.items()})
        if kind is list or kind in SEQUENCES:
            return kind([self.visit(child, join(path, index)) for index, child in enumerate(value)])
        match kind_of(value):
            case "module":
                return self._module(value, path)
            case "optimizer":
                return self._optimizer(value, path)
            case "generator":
                return Stateful("generator", self.visit(value.get_state(), path), {})
            case "object":
                with failing_as(f"{path}: state_dict() failed"):
                    state = value.state_dict()
                return Stateful("object", self.visit(state, path), {})
        return self.problems.append(
            f"{path} is a {kind.__name__}, which is not a tensor or a plain value and has no state_dict"
        )

    def _tensor(self, value: torch.Tensor | _Runs, path: str) -> TensorRef:
        reference = TensorRef(path)
        try:
            share = flat_share(value.runs, value.shape) if isinstance(value, _Runs) else share_of(value)
        except UnusableTensor as error:
            self.problems.append(f"{path} {error}")
            return reference
        if share.identity and (first := self._tied.setdefault(share.identity, reference)) is not reference:
            return first
        if self.shares.setdefault(path, share) is not share:
            self.problems.append(f"{path} is the key of two different tensors")
        return reference

    def _array(self, value: Any, path: str) -> Any:
        """NumPy's random state holds an array, and a schedule written with NumPy gives its scalars."""
        if not NUMPY_DTYPE.fullmatch(value.dtype.str):
            self.problems.append(f"{path} has the NumPy dtype {value.dtype}, which is not a number")
        elif value.nbytes > MAX_ARRAY_BYTES:
            self.problems.append(f"{path} is a NumPy array over 1 MiB; pass torch.from_numpy(array)")
        else:
            return value.copy()
        return None

    def _module(self, module: nn.Module, path: str) -> Stateful:
        entries = self._names.state_dict(module, path)
        state = {canonical(name): value for name, value in entries.items()}
        if len(state) != len(entries):
            self.problems.append(f"{path} has entries that differ only in a wrapper's prefix")
        metadata = {canonical(name): value for name, value in (module_versions(entries) or {}).items()}
        about = {"metadata": metadata, **facts_about(unwrapped(module), entries, path)}
        state, subclasses = taken_apart(state)
        if subclasses:
            about["subclasses"] = subclasses
        return Stateful("module", self.visit(state, path), self.visit(about, f"{path}@about"))

    def _optimizer(self, optimizer: Any, path: str) -> Stateful:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        names = dict(zip(map(id, parameters), self._names.of(optimizer), strict=True))
        state: dict[Hashable, Any] = {}
        if is_sharded(optimizer):
            for parameter, name, shape, start, value in optimizer._local_state():
                entries = state.setdefault(names[id(parameter)], {})
                if isinstance(value, torch.Tensor):
                    entries.setdefault(name, _Runs(tuple(shape), [])).runs.append((start, value))
                else:
                    entries[name] = value
        else:
            for parameter, entries in optimizer.state.items():
                if id(parameter) not in names:
                    self.problems.append(f"{path} has state for {parameter!r:.40}, not one of its parameters")
                elif entries:
                    state[names[id(parameter)]] = dict(entries)
        groups = [
            {**group, "params": [names[id(parameter)] for parameter in group["params"]]}
            for group in optimizer.param_groups
        ]
        about = {
            "class": class_name(optimizer),
            "sharded": is_sharded(optimizer),
            "parameters": {names[id(p)]: [DTYPE_NAMES.get(p.dtype), list(p.shape)] for p in parameters},
        }
        return Stateful("optimizer", self.visit({"state": state, "param_groups": groups}, path), about)


def _is_plain_key(name: object) -> bool:
    return type(name) in SCALARS or (type(name) is tuple and all(map(_is_plain_key, name)))

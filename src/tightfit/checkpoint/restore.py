"""Match the user's objects to a saved state."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import nn

from tightfit._torch import is_extra_state, loads_as_torch_does, module_versions, set_module_versions
from tightfit.checkpoint.destinations import Destinations, describe
from tightfit.checkpoint.errors import CheckpointError, failing_as, first_few
from tightfit.checkpoint.names import Names, canonical, kind_of, unwrapped
from tightfit.checkpoint.optimizers import OptimizerRestorer
from tightfit.checkpoint.shares import is_distributed
from tightfit.checkpoint.subclasses import taken_apart
from tightfit.checkpoint.tree import SCALARS, Stateful, TensorRef, join, markers


class Restorer:
    """Works out how each of the user's objects takes its saved state, without changing it yet."""

    def __init__(self, destinations: Destinations, into: Mapping[Any, Any]) -> None:
        self._to = destinations
        self._names = Names(into)

    def restore(self, target: Any, saved: Any, path: str) -> Any:
        """Arrange for `target` to take `saved`, and return what `load` gives back in its place."""
        if isinstance(target, torch.Tensor):
            is_generator = isinstance(saved, Stateful) and saved.kind == "generator"
            self._to.fill(target, saved.state if is_generator else saved, path)
            return target
        if kind := kind_of(target):
            self._object(kind, target, saved, path)
            return target
        if _is_placeholder(target):
            return self._to.fresh(saved)
        state = saved.state if isinstance(saved, Stateful) else saved
        if isinstance(target, Mapping) and isinstance(state, dict):
            if isinstance(saved, Stateful):
                self._to.unexpected[path] = [join(path, name) for name in state if name not in target]
            return self.entries(target, state, path)
        if type(target) in (list, tuple) and type(state) in (list, tuple):
            if len(target) == len(state):
                pairs = enumerate(zip(target, state, strict=True))
                return type(target)(self.restore(*pair, join(path, index)) for index, pair in pairs)
            self._to.problems.append(
                f"{path} has {len(target)} items here, but {len(state)} in the checkpoint"
            )
        else:
            self._to.problems.append(
                f"{path} is a {type(target).__name__} here, which cannot take {describe(saved)}"
            )
        return target

    def entries(self, target: Mapping[Any, Any], saved: dict[Any, Any], path: str) -> dict[Any, Any]:
        result = _plain_part({name: child for name, child in saved.items() if name not in target})
        for name, child in target.items():
            if name in saved:
                result[name] = self.restore(child, saved[name], join(path, name))
            else:
                self._to.missing(join(path, name))
                result[name] = child
        # Otherwise a caller who reads the step from the dict that they passed would restart from 0.
        new = {
            name: result[name]
            for name, child in target.items()
            if result[name] is not child and (not isinstance(child, Mapping) or _is_placeholder(child))
        }
        if new and isinstance(target, MutableMapping):
            self._to.after.append((path, lambda: target.update(new)))
        return {name: result[name] for name in (*saved, *target) if name in result}

    def _object(self, kind: str, target: Any, saved: Any, path: str) -> None:
        # An object also takes its own state_dict, saved as a dict.
        state, about = (saved.state, saved.about) if isinstance(saved, Stateful) else (saved, {})
        saved_kind = saved.kind if isinstance(saved, Stateful) else kind
        if kind == "optimizer" and isinstance(state, dict) and set(state) != {"state", "param_groups"}:
            kind = "object" if saved_kind != "module" else kind
        has_form = isinstance(state, TensorRef if kind == "generator" else dict)
        if kind == "object":
            self._any_object(target, state, path)
        elif saved_kind not in (kind, "object") or not has_form:
            self._to.problems.append(f"{path} is a {kind} here, but {describe(saved)} in the checkpoint")
        elif kind == "module":
            self._module(target, state, about, path)
        elif kind == "optimizer":
            OptimizerRestorer(self._to, target, state, about, path).restore(self._names.of(target))
        else:
            value = target.get_state()
            self._to.fill(value, state, path)
            self._to.after.append((path, lambda: target.set_state(value)))

    def _module(self, module: nn.Module, saved: dict[Any, Any], about: dict[str, Any], path: str) -> None:
        whole = self._names.state_dict(module, path)
        current, formats = taken_apart(whole)
        self._compare_formats({canonical(name): text for name, text in formats.items()}, saved, about, path)
        module = unwrapped(module)
        saved = {canonical(name) if isinstance(name, str) else name: child for name, child in saved.items()}
        entries: Any = OrderedDict()
        for name, value in current.items():
            key = canonical(name)
            if key not in saved:
                self._to.missing(join(path, key))
            elif isinstance(value, torch.Tensor) and not is_extra_state(key):
                self._to.fill(value, saved.pop(key), join(path, key))
                entries[name] = value
            else:
                entries[name] = self._like(value, saved.pop(key), join(path, key))
        self._to.unexpected[path] = [join(path, name) for name in saved]
        if self._to.problems:
            return
        parts = {name: entries.pop(name) for name in list(entries) if name not in whole}
        if parts:
            self._to.after.append((path, lambda: _require_taken(module, parts, parts)))
        if not _loads_by_copying(module, current):
            theirs, ours = about.get("metadata", {}), module_versions(whole) or {}
            set_module_versions(entries, {name: theirs.get(canonical(name), ours[name]) for name in ours})
            self._to.after.append((path, lambda: _hand_over(module, entries)))

    def _compare_formats(
        self, ours: dict[str, str], saved: dict[Any, Any], about: dict[str, Any], path: str
    ) -> None:
        """Of the weights that are tensor subclasses here."""
        theirs = about.get("subclasses", {})
        for name, here in ours.items():
            there = theirs.get(name, "a plain tensor" if name in saved else here)
            if here != there:
                self._to.problems.append(f"{join(path, name)} is {here} here, but {there} in the checkpoint")

    def _any_object(self, target: Any, saved: Any, path: str) -> None:
        if not callable(getattr(target, "load_state_dict", None)):
            self._to.problems.append(f"{path} is a {type(target).__name__}, which has no load_state_dict")
            return
        with failing_as(f"{path}: state_dict() failed"):
            current = target.state_dict()
        state = self._like(current, saved, path)
        if isinstance(current, Mapping) and isinstance(state, dict):
            for name, value in current.items():
                # Private attributes come and go between releases of torch's schedulers.
                if name not in state and not str(name).startswith("_"):
                    self._to.missing(join(path, name))
                    state[name] = value
        self._to.after.append((path, lambda: target.load_state_dict(state)))

    def _like(self, current: Any, saved: Any, path: str) -> Any:
        """Return `saved` in its own form, reusing the tensors of `current` where they fit.

        An object's state may grow or change its form, so its `load_state_dict` is the judge.
        """
        if isinstance(current, torch.Tensor) and isinstance(saved, TensorRef):
            same_dtype = current.dtype == self._to.tensors[saved.key].dtype
            if is_distributed(current) or (current.ndim and same_dtype and self._to.is_free(current, saved)):
                self._to.fill(current, saved, path)
                return current
            return self._to.fresh(saved, None if current.is_meta else current.device)
        if isinstance(current, Mapping) and isinstance(saved, dict):
            like = {
                name: self._like(current.get(name), child, join(path, name)) for name, child in saved.items()
            }
            return type(saved)(like)
        if isinstance(current, list | tuple) and type(saved) in (list, tuple) and len(current) == len(saved):
            pairs = enumerate(zip(current, saved, strict=True))
            return type(saved)(self._like(*pair, join(path, index)) for index, pair in pairs)
        return self._to.fresh(saved)


def _is_placeholder(value: Any) -> bool:
    """Whether `value` is plain all through, so that it is replaced and not filled."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_placeholder, value.values() if isinstance(value, dict) else value))
    return type(value) in SCALARS or isinstance(value, np.ndarray | np.generic)


def _plain_part(saved: dict[Any, Any]) -> dict[Any, Any]:
    plain = {}
    for name, child in saved.items():
        if next(markers(child), None) is None:
            plain[name] = child
        elif isinstance(child, dict) and (part := _plain_part(child)):
            plain[name] = part
    return plain


def _hand_over(module: nn.Module, entries: dict[str, Any]) -> None:
    outcome = module.load_state_dict(entries, strict=False)
    if ignored := getattr(outcome, "unexpected_keys", None):
        _require_taken(module, entries, ignored)


def _require_taken(module: nn.Module, entries: dict[str, Any], names: Iterable[str]) -> None:
    """These were only filled in place, which does nothing if `state_dict` made them for the occasion.

    bitsandbytes packs some of a weight's scales into such a tensor.
    """
    now, _ = taken_apart(module.state_dict())
    pairs = ((name, entries.get(name), now.get(name)) for name in names)
    lost = [
        name
        for name, wanted, found in pairs
        if type(wanted) is type(found) is torch.Tensor
        and not (wanted.is_set_to(found) or torch.equal(wanted, found))
    ]
    if lost:
        raise CheckpointError(
            f"the module does not load {first_few(lost)}, which differ from the checkpoint's; if it is "
            "quantized, build it from the same weights and with the same settings as the one that was saved"
        )


def _loads_by_copying(module: nn.Module, entries: dict[str, Any]) -> bool:
    """Whether filling `entries` in place leaves nothing for `load_state_dict` to do.

    It is worth knowing because that method takes time quadratic in a container's length.
    """
    return loads_as_torch_does(module) and not any(map(is_extra_state, entries))

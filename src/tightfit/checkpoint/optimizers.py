"""Match an optimizer, plain or sharded, to saved state that is keyed by parameter name.

`Optimizer.load_state_dict` is no use here: it wants whole tensors, matches by position, and takes
time quadratic in the number of parameters.
"""

import copy
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch

from tightfit.checkpoint.destinations import Destinations
from tightfit.checkpoint.dtypes import DTYPE_NAMES, can_load
from tightfit.checkpoint.names import class_name, is_sharded
from tightfit.checkpoint.shares import flat_share, is_distributed
from tightfit.checkpoint.tree import TensorRef, join, markers

_MASTER = "master_weight"
# These say which parameters a group has and how to compute on this machine, not what was learnt.
_OUR_OWN = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class OptimizerRestorer:
    """Works out how one optimizer takes its saved state, without changing it yet."""

    def __init__(self, to: Destinations, optimizer: Any, saved: Any, about: Any, path: str) -> None:
        self._to, self._optimizer, self._path = to, optimizer, path
        self._state, self._groups, self._about = saved["state"], saved["param_groups"], about
        self._names: dict[torch.Tensor, Hashable] = {}  # what the checkpoint calls our parameters

    def restore(self, names: list[Hashable]) -> None:
        ours = class_name(self._optimizer)
        if (theirs := self._about.get("class", ours)) != ours:
            self._to.mismatches.append(f"{self._path} is {ours} here, but {theirs} in the checkpoint")
            return
        self._match(names)
        self._settings()
        if is_sharded(self._optimizer):
            self._sharded_state()
        else:
            self._plain_state()

    def _key(self, name: Hashable) -> str:
        return join(join(self._path, "state"), name)

    def _match(self, names: list[Hashable]) -> None:
        groups = self._optimizer.param_groups
        saved = [name for group in self._groups for name in group["params"]]
        if any(all(type(name) is int for name in side) for side in (names, saved)):
            ours, theirs = ([len(group["params"]) for group in side] for side in (groups, self._groups))
            if ours != theirs:
                self._to.problems.append(
                    f"{self._path} has groups of {ours} parameters here, but of {theirs} in the checkpoint; "
                    "they are matched by name only when the model is saved and loaded with the optimizer"
                )
                return
            names = saved
        known = set(saved)
        for parameter, name in zip((p for group in groups for p in group["params"]), names, strict=True):
            if name not in known:
                self._to.missing(self._key(name))
            elif (shape := self._saved_shape(name, parameter)) != list(parameter.shape):
                self._to.problems.append(
                    f"{self._key(name)} is for the shape {list(parameter.shape)} here, "
                    f"but for {shape} in the checkpoint"
                )
            else:
                self._names[parameter] = name
        wanted = set(names)
        self._to.unexpected[self._path] = [self._key(name) for name in saved if name not in wanted]

    def _saved_shape(self, name: Hashable, parameter: torch.Tensor) -> list[int]:
        if "parameters" in self._about:
            return self._about["parameters"][name][1]
        # A bare state_dict does not say. Factored state has the parameter's sizes, or 1.
        for value in self._state.get(name, {}).values():
            if isinstance(value, TensorRef) and (shape := self._to.tensors[value.key].shape):
                sizes = zip(shape, parameter.shape, strict=False)
                if len(shape) != parameter.ndim or any(size not in (1, ours) for size, ours in sizes):
                    return list(shape)
        return list(parameter.shape)

    def _settings(self) -> None:
        """Give each group the settings of the saved group that held its parameters."""
        number_of = {name: number for number, group in enumerate(self._groups) for name in group["params"]}
        for index, group in enumerate(self._optimizer.param_groups):
            numbers = {number_of[self._names[p]] for p in group["params"] if p in self._names}
            if not group["params"] and index < len(self._groups):
                numbers = {index}
            path = join(join(self._path, "param_groups"), index)
            if len(numbers) > 1:
                self._to.mismatches.append(
                    f"{path} mixes parameters of the saved groups {sorted(numbers)}, "
                    "so it has no saved settings"
                )
            elif numbers:
                saved = self._groups[numbers.pop()]
                settings = {name: self._to.fresh(v) for name, v in saved.items() if name not in _OUR_OWN}
                self._to.after.append((path, partial(_update_group, group, settings)))

    def _sharded_state(self) -> None:
        optimizer, tensors = self._optimizer, self._to.tensors
        saved = {parameter: self._state.get(name, {}) for parameter, name in self._names.items()}
        spec: dict[torch.Tensor, dict[str, Any]] = defaultdict(dict)
        for parameter, entries in saved.items():
            for name, value in entries.items():
                if isinstance(value, TensorRef):
                    spec[parameter][name] = tensors[value.key].shape, tensors[value.key].dtype
                elif next(markers(value), None) is None:
                    spec[parameter][name] = value
                else:
                    self._to.problems.append(
                        f"{join(self._key(self._names[parameter]), name)} holds tensors inside a container, "
                        "which a sharded optimizer cannot take"
                    )

        def allocate() -> None:
            if len(saved) < sum(len(group["params"]) for group in optimizer.param_groups):
                # Parameters that the checkpoint lacks keep their state, by asking for what they have.
                for parameter, name, shape, _, value in optimizer._local_state():
                    if parameter not in saved:
                        is_tensor = isinstance(value, torch.Tensor)
                        spec[parameter][name] = (shape, value.dtype) if is_tensor else value
            optimizer._allocate_state(dict(spec))
            for parameter, name, shape, start, value in optimizer._local_state():
                if isinstance(value, torch.Tensor) and parameter in saved:
                    self._to.read(saved[parameter][name].key, flat_share([(start, value)], tuple(shape)))

        self._to.before.append((self._path, allocate))
        self._to.after.append((self._path, optimizer._state_loaded))

    def _plain_state(self) -> None:
        state, dropped = {}, False
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                if parameter not in self._names:
                    continue
                entries = dict(self._state.get(self._names[parameter], {}))
                if self._about.get("sharded") and entries.pop(_MASTER, None):
                    dropped = True
                if entries:
                    state[parameter] = {
                        name: self._entry(parameter, group, name, value) for name, value in entries.items()
                    }
        if dropped:
            self._to.notes.append(
                f"{self._path} is a plain optimizer, so it does not take the checkpoint's fp32 master weights"
            )

        def install() -> None:
            for parameter in self._names:
                self._optimizer.state.pop(parameter, None)
            self._optimizer.state.update(state)

        self._to.after.append((self._path, install))

    def _entry(self, parameter: torch.Tensor, group: dict[str, Any], name: Hashable, saved: Any) -> Any:
        if not isinstance(saved, TensorRef):
            return self._to.fresh(saved, parameter.device)
        info = self._to.tensors[saved.key]
        follows = name != "step" and (info.shape or not parameter.ndim)
        dtype = parameter.dtype if follows and self._changes_precision(parameter, info.dtype) else info.dtype
        tensor = self._optimizer.state.get(parameter, {}).get(name)
        if not (
            isinstance(tensor, torch.Tensor) and tensor.dtype == dtype and self._to.is_free(tensor, saved)
        ):
            if follows and info.shape == parameter.shape:
                tensor = torch.empty_like(parameter, dtype=dtype)
            elif follows and is_distributed(parameter):
                tensor = parameter.new_empty(info.shape, dtype=dtype)
            else:
                # torch's own rule: a step count stays on the host unless a kernel has to read it.
                on_host = name == "step" and not (group.get("fused") or group.get("capturable"))
                tensor = torch.empty(info.shape, dtype=dtype, device="cpu" if on_host else parameter.device)
        self._to.fill(tensor, saved, join(self._key(self._names[parameter]), name))
        return tensor

    def _changes_precision(self, parameter: torch.Tensor, dtype: torch.dtype) -> bool:
        """Whether the state was kept for weights of another dtype: master weights, or a recast model."""
        before = self._about.get("parameters", {}).get(self._names[parameter], [None])[0]
        recast = self._about.get("sharded") or before != DTYPE_NAMES.get(parameter.dtype)
        return bool(recast) and can_load(dtype, parameter.dtype)


def _update_group(group: dict[str, Any], settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if isinstance(group.get(name), torch.Tensor) and isinstance(value, torch.Tensor | float | int):
            # A compiled or captured step reads a tensor learning rate at its address.
            group[name].detach().copy_(torch.as_tensor(value, dtype=group[name].dtype))
        else:
            group[name] = copy.deepcopy(value)

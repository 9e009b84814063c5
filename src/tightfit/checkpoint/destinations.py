"""Where each stored tensor will go, gathered and checked before anything is changed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from tightfit._torch import set_module_versions
from tightfit.checkpoint.dtypes import can_load, short_name
from tightfit.checkpoint.errors import failing_as
from tightfit.checkpoint.pieces import Piece, whole
from tightfit.checkpoint.reader import CheckpointReader, Request
from tightfit.checkpoint.shares import LocalShards, UnusableTensor, share_of
from tightfit.checkpoint.tree import Stateful, TensorRef

Step = tuple[str, Callable[[], object]]  # the entry's key, and what to do to it


class Destinations:
    """A load that has been worked out but not carried out. Only `apply` changes the user's objects."""

    def __init__(self, reader: CheckpointReader) -> None:
        self.tensors = reader.manifest.tensors
        self.problems: list[str] = []
        self.mismatches: list[str] = []  # problems only when strict
        self.unexpected: dict[str, list[str]] = {}  # by object; another rank may want them
        self.notes: list[str] = []
        self.before: list[Step] = []
        self.after: list[Step] = []
        self._reader = reader
        self._requests: list[Request] = []
        self._claims: dict[Hashable, tuple[str, str]] = {}
        self._fresh: dict[tuple[str, torch.device], torch.Tensor] = {}

    def missing(self, path: str) -> None:
        self.mismatches.append(f"{path} is missing from the checkpoint")

    def is_free(self, tensor: torch.Tensor, saved: Any) -> bool:
        """Whether `tensor` could take `saved` exactly, and nothing else is bound for its memory."""
        if not isinstance(saved, TensorRef):
            return False
        try:
            share = share_of(tensor)
        except UnusableTensor:
            return False
        claim = self._claims.get(share.identity)
        unclaimed = claim is None or claim[0] == saved.key
        return unclaimed and share.shape == self.tensors[saved.key].shape and not _overlaps_itself(share)

    def fill(self, tensor: torch.Tensor, saved: Any, path: str) -> None:
        """Arrange for this rank's share of `tensor` to take the saved values."""
        if not isinstance(saved, TensorRef):
            self.problems.append(f"{path} is a tensor here, but {describe(saved)} in the checkpoint")
            return
        try:
            share = share_of(tensor)
        except UnusableTensor as error:
            self.problems.append(f"{path} {error}")
            return
        info = self.tensors[saved.key]
        if share.shape != info.shape:
            self.problems.append(
                f"{path} has the shape {list(share.shape)} here, but {list(info.shape)} in the checkpoint"
            )
        elif not can_load(info.dtype, share.dtype):
            self.problems.append(
                f"{path} is {short_name(share.dtype)} here, but {short_name(info.dtype)} in the checkpoint"
            )
        elif share.identity in self._claims:
            key, other = self._claims[share.identity]
            if key != saved.key and not self._equal(key, saved.key, share):
                self.problems.append(f"{path} is tied to {other} here, but they differ in the checkpoint")
        elif _overlaps_itself(share):
            self.problems.append(f"{path} is an expanded view, whose elements share memory; clone it")
        else:
            self._claims[share.identity] = saved.key, path
            self.read(saved.key, share)

    def read(self, key: str, share: LocalShards) -> None:
        self._requests.extend(Request(key, box, target) for box, target in share.parts)

    def fresh(self, saved: Any, device: torch.device | None = None) -> Any:
        """Return `saved` with new whole tensors, which `apply` fills, and objects as their state."""
        if isinstance(saved, TensorRef):
            slot = saved.key, device or torch.device("cpu")
            if slot not in self._fresh:
                info = self.tensors[saved.key]
                tensor = self._fresh[slot] = torch.empty(info.shape, dtype=info.dtype, device=slot[1])
                if info.nbytes:
                    self._requests.append(Request(saved.key, whole(info.shape), tensor))
            return self._fresh[slot]
        if isinstance(saved, Stateful):
            state = self.fresh(saved.state, device)
            if saved.kind == "module":
                state = OrderedDict(state)
                set_module_versions(state, self.fresh(saved.about["metadata"]))
            return state
        if isinstance(saved, dict):
            return type(saved)({name: self.fresh(child, device) for name, child in saved.items()})
        if type(saved) in (list, tuple):
            return type(saved)(self.fresh(child, device) for child in saved)
        return saved

    def apply(self) -> None:
        _carry_out(self.before)
        self._reader.fill(self._requests)
        _carry_out(self.after)

    def _equal(self, first: str, second: str, share: LocalShards) -> bool:
        for box, _ in share.parts:
            streams = (
                self._reader.stream(Piece(key, share.dtype, share.shape, *box)) for key in (first, second)
            )
            if any(bytes(ours) != bytes(theirs) for ours, theirs in zip(*streams, strict=True)):
                return False
        return True


def describe(saved: Any) -> str:
    if isinstance(saved, TensorRef):
        return "a tensor"
    return f"a saved {saved.kind}" if isinstance(saved, Stateful) else f"a {type(saved).__name__}"


def _overlaps_itself(share: LocalShards) -> bool:
    return any(
        stride == 0 and size > 1
        for _, tensor in share.parts
        if not tensor.is_contiguous()
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _carry_out(steps: list[Step]) -> None:
    for path, action in steps:
        with failing_as(f"{path} refused its saved state"):
            action()

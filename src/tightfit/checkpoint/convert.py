"""Rewrite a checkpoint in other files, or one model of it for `from_pretrained`, in bounded memory."""

import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from tightfit.checkpoint.datafile import write_data_file
from tightfit.checkpoint.dtypes import can_load, short_name
from tightfit.checkpoint.errors import CheckpointError, failing_as, first_few, refuse_if
from tightfit.checkpoint.folders import Folder
from tightfit.checkpoint.manifest import MANIFEST, DataFile, Manifest
from tightfit.checkpoint.pieces import Piece, whole
from tightfit.checkpoint.policies import Policy, apply_policy, description_of
from tightfit.checkpoint.reader import Reader
from tightfit.checkpoint.team import Team
from tightfit.checkpoint.tree import Stateful, TensorRef, as_seen_by, join
from tightfit.checkpoint.writer import write_checkpoint

Progress = Callable[[int], object]

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def reshard(reader: Reader, folder: Folder, policy: Policy, progress: Progress) -> None:
    """Save the reader's checkpoint again under `policy`. `folder` may be the one that it is in."""
    reader.check_files()
    if folder.identity != reader.folder.identity and MANIFEST in folder.sizes():
        raise CheckpointError(f"{folder} already holds a checkpoint; remove it or give another destination")
    old = reader.manifest
    pieces = [Piece(key, t.dtype, t.shape, *whole(t.shape)) for key, t in old.tensors.items() if t.nbytes]

    def manifest_of(save_id: str, files: list[DataFile]) -> Manifest:
        # The commit time stays: an old step must not become the latest by being rearranged.
        return replace(old, id=save_id, policy=description_of(policy), files=files)

    files = apply_policy(policy, pieces)
    write_checkpoint(Team(), folder, files, lambda p: _counted(reader, p, progress), manifest_of)


class Export:
    """One module's weights, as whole tensors under their `state_dict` names."""

    def __init__(self, reader: Reader, key: str | None, dtype: torch.dtype | None) -> None:
        reader.check_files()
        self._reader = reader
        varying: dict[Any, list[str]] = {}
        key, weights, about = _choose(as_seen_by(0, reader.manifest.state, varying), key)
        if differing := [name for names in varying.values() for name in names if name.startswith(f"{key}/")]:
            warnings.warn(f"{first_few(differing)} differed between ranks; exporting rank 0's", stacklevel=2)
        if others := [str(name) for name, value in weights.items() if not isinstance(value, TensorRef)]:
            warnings.warn(f"{first_few(others)} cannot be exported, not being tensors", stacklevel=2)
        self._facts = about.get("transformers", {})
        self._keys = {name: value.key for name, value in weights.items() if isinstance(value, TensorRef)}
        # transformers wants the weights that it ties left out. Any other loader wants every name.
        tied = set(self._facts.get("tied", ()))
        written = {stored for name, stored in self._keys.items() if name not in tied}
        self.pieces = []
        for name, stored in self._keys.items():
            if name not in tied or stored not in written:
                info = reader.manifest.tensors[stored]
                as_dtype = dtype if dtype is not None and can_load(info.dtype, dtype) else info.dtype
                self.pieces.append(Piece(name, as_dtype, info.shape, *whole(info.shape)))

    @property
    def has_config(self) -> bool:
        return bool(self._facts)

    def write(self, folder: Folder, cap_bytes: int, progress: Progress) -> None:
        existing = folder.sizes()
        refuse_if(
            [
                name
                for name in existing
                if name.startswith("model") and name.endswith((".safetensors", _INDEX))
            ],
            f"{folder} already has weights, which export never replaces",
        )
        shards = self._shards(cap_bytes)
        texts = self._configs()
        for name in [name for name in texts if name in existing]:
            warnings.warn(f"{folder}/{name} is there already and is kept as it is", stacklevel=2)
            del texts[name]
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(piece.nbytes for piece in self.pieces)},
                "weight_map": {piece.key: name for name, pieces in shards.items() for piece in pieces},
            }
            texts[_INDEX] = json.dumps(index, indent=2)

        def source(piece: Piece) -> Iterator[memoryview]:
            return _counted(self._reader, replace(piece, key=self._keys[piece.key]), progress)

        # The file that loaders look for is last. Where files can be renamed, none is there until all are.
        names = sorted([*shards, *texts], key=lambda name: name in (_SINGLE, _INDEX))
        staged = {name: _partial(name) if folder.can_rename else name for name in names}
        with failing_as(f"cannot export to {folder}"):
            folder.make()
            try:
                for name in names:
                    folder.remove(staged[name])
                    if name in shards:
                        write_data_file(folder, staged[name], shards[name], source)
                    else:
                        with folder.create(staged[name], len(texts[name])) as write:
                            write(texts[name].encode())
                for name in names if folder.can_rename else ():
                    folder.rename(staged[name], name)
                folder.sync()
            except BaseException:
                for name in staged.values():
                    folder.remove(name)
                raise

    def _shards(self, cap_bytes: int) -> dict[str, list[Piece]]:
        """Fill files in order with whole tensors: `from_pretrained` cannot join slices."""
        files: list[list[Piece]] = [[]]
        used = 0
        for piece in self.pieces:
            if files[-1] and used + piece.nbytes > cap_bytes:
                files.append([])
                used = 0
            files[-1].append(piece)
            used += piece.nbytes
        if len(files) == 1:
            return {_SINGLE: files[0]}
        return {f"model-{n:05}-of-{len(files):05}.safetensors": file for n, file in enumerate(files, 1)}

    def _configs(self) -> dict[str, str]:
        if not self._facts:
            return {}
        files = self._facts["files"]
        config = json.loads(files["config.json"]) | {"architectures": [self._facts["architecture"]]}
        if floats := [piece.dtype for piece in self.pieces if can_load(piece.dtype, torch.float32)]:
            config["dtype"] = short_name(floats[0])
        # Only these two names: a manifest must not choose where files go.
        texts = {"config.json": json.dumps(config, indent=2)}
        return texts | {name: files[name] for name in ["generation_config.json"] if name in files}


def _partial(name: str) -> str:
    return f"tightfit-export-{name}.partial"


def _counted(reader: Reader, piece: Piece, progress: Progress) -> Iterator[memoryview]:
    for view in reader.stream(piece) if piece.nbytes else ():
        yield view
        progress(len(view))


def _candidates(node: Any, path: str) -> Iterator[tuple[str, dict[Any, Any], dict[str, Any]]]:
    """Yield the modules under `node`, and the dicts that look like a module's `state_dict`."""
    if isinstance(node, Stateful) and node.kind == "module":
        yield path, node.state, node.about
    elif isinstance(node, Stateful) and node.kind == "object":
        yield from _candidates(node.state, path)
    elif isinstance(node, dict | list | tuple):
        children = dict(node) if isinstance(node, dict) else dict(enumerate(node))
        if children and all(type(n) is str and isinstance(c, TensorRef) for n, c in children.items()):
            yield path, children, {}
        for name, child in children.items():
            yield from _candidates(child, join(path, name))


def _choose(state: dict[Any, Any], key: str | None) -> tuple[str, dict[Any, Any], dict[str, Any]]:
    candidates = list(_candidates(state, ""))
    if not candidates:
        raise CheckpointError("the checkpoint holds no module or dict of tensors to export")
    if key is None:
        chosen = [found for found in candidates if found[2]] or candidates
    else:
        chosen = [found for found in candidates if found[0] == key]
    if len(chosen) != 1:
        problem = "there are several models" if key is None else f"there is no model at {key!r}"
        raise CheckpointError(f"{problem}; give --key, one of: {', '.join(found[0] for found in candidates)}")
    return chosen[0]

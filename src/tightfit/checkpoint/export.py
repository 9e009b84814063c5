"""Write one model of a checkpoint as its `save_pretrained` would, in bounded memory."""

import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from tightfit.checkpoint.conversions import Reversal
from tightfit.checkpoint.convert import Progress, counted
from tightfit.checkpoint.datafile import write_data_file
from tightfit.checkpoint.dtypes import can_load, short_name
from tightfit.checkpoint.errors import CheckpointError, failing_as, first_few, refuse_if
from tightfit.checkpoint.folders import Folder
from tightfit.checkpoint.manifest import TensorInfo
from tightfit.checkpoint.pieces import Piece, whole
from tightfit.checkpoint.pretrained import ABOUT
from tightfit.checkpoint.reader import CheckpointReader, Request
from tightfit.checkpoint.shares import host_bytes
from tightfit.checkpoint.tree import Stateful, TensorRef, as_seen_by, join

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ADAPTER = "adapter_model.safetensors"
_WEIGHTS = re.compile(r"model.*\.safetensors(\.index\.json)?")
_PEFTS_NAME = re.compile(r"^base_model\.model\.|^prompt_encoder\.|\.base_layer\.")
_FOLDER_NAME = re.compile(r"(?!\.\.?$)[^/\\\x00]+")


@dataclass(frozen=True)
class _Output:
    """The files of one folder: a model's, or one adapter's."""

    pieces: list[Piece]
    keys: dict[str, str]  # in the checkpoint, of the pieces that are stored as they are
    texts: dict[str, str]
    is_adapter: bool = False


class Export:
    """One module's weights, as whole tensors. Of a PEFT model, only its adapters."""

    def __init__(self, reader: CheckpointReader, key: str | None, dtype: torch.dtype | None) -> None:
        reader.check_files()
        self._reader, self._dtype = reader, dtype
        varying: dict[Any, list[str]] = {}
        key, weights, about = _choose(as_seen_by(0, reader.manifest.state, varying), key)
        if differing := [name for names in varying.values() for name in names if name.startswith(f"{key}/")]:
            warnings.warn(f"{first_few(differing)} differed between ranks; exporting rank 0's", stacklevel=2)
        peft = about.get("peft", {})
        for note in peft.get("notes", ()):
            warnings.warn(f"about the adapters of {key}: {note}", stacklevel=2)
        with failing_as(f"cannot export {key}"):
            if adapters := peft.get("adapters"):
                self._outputs = dict(self._adapter(name, facts) for name, facts in adapters.items())
            else:
                _refuse_quantized(about, dtype)
                self._outputs = {"": self._model(key, weights, about.get("transformers", {}))}
        self.pieces = [piece for output in self._outputs.values() for piece in output.pieces]
        self.has_config = all(output.texts for output in self._outputs.values())

    def _pieces(self, infos: dict[str, TensorInfo]) -> list[Piece]:
        def dtype_of(info: TensorInfo) -> torch.dtype:
            return (
                self._dtype if self._dtype is not None and can_load(info.dtype, self._dtype) else info.dtype
            )

        return [Piece(name, dtype_of(info), info.shape, *whole(info.shape)) for name, info in infos.items()]

    def _infos(self, keys: dict[str, str]) -> dict[str, TensorInfo]:
        return {name: self._reader.manifest.tensors[key] for name, key in keys.items()}

    def _adapter(self, name: str, facts: dict[str, Any]) -> tuple[str, _Output]:
        if not _FOLDER_NAME.fullmatch(name):  # a manifest must not choose where files go
            raise CheckpointError(f"the adapter {name!r} cannot be exported to a folder of that name")
        keys = {weight: reference.key for weight, reference in facts["weights"].items()}
        output = _Output(
            self._pieces(self._infos(keys)), keys, {"adapter_config.json": facts["config"]}, True
        )
        return "" if name == "default" else name, output

    def _model(self, key: str, weights: dict[Any, Any], facts: dict[str, Any]) -> _Output:
        if others := [str(name) for name, value in weights.items() if not isinstance(value, TensorRef)]:
            warnings.warn(f"{first_few(others)} cannot be exported, not being tensors", stacklevel=3)
        keys = {name: value.key for name, value in weights.items() if isinstance(value, TensorRef)}
        if any(map(_PEFTS_NAME.search, keys)):
            warnings.warn(
                f"{key} looks like a PEFT model, but was saved without its adapters' configs, so PEFT "
                "will not load this export; load the checkpoint into the model and call save_pretrained",
                stacklevel=3,
            )
        if not facts:
            return _Output(self._pieces(self._infos(keys)), keys, {})
        # transformers wants the weights that it ties left out. Any other loader wants every name.
        tied, ignored = set(facts["tied"]), set(facts.get("ignored", ()))
        written = {stored for name, stored in keys.items() if name not in tied}
        self._keys = {
            name: stored
            for name, stored in keys.items()
            if name not in ignored and (name not in tied or stored not in written)
        }
        infos, keys = self._infos(self._keys), self._keys
        try:
            self._reversal = Reversal(facts, infos)
        except Exception as error:  # transformers is absent, or is not the version that saved it
            warnings.warn(
                f"{key} is exported under the names of its state_dict, which from_pretrained accepts but "
                f"save_pretrained may not write: {type(error).__name__}: {error}",
                stacklevel=3,
            )
        else:
            infos = self._reversal.infos
            keys = {name: self._keys[source] for name, source in self._reversal.sources.items()}
        # The first weight decides the config's dtype, and conversions change the order.
        return _Output(self._pieces(infos), keys, _configs(facts, self._pieces(self._infos(self._keys))))

    def write(self, folder: Folder, cap_bytes: int, progress: Progress) -> None:
        places = [(folder.child(name) if name else folder, output) for name, output in self._outputs.items()]
        for place, output in places:
            refuse_if(
                # transformers would load an adapter that is there on top of the model.
                [
                    n
                    for n in place.sizes()
                    if n == _ADAPTER or (not output.is_adapter and _WEIGHTS.fullmatch(n))
                ],
                f"{place} already has weights, which export never replaces",
            )
        for place, output in places:
            self._write(place, output, cap_bytes, progress)

    def _write(self, folder: Folder, output: _Output, cap_bytes: int, progress: Progress) -> None:
        # PEFT reads one file only.
        shards = {_ADAPTER: output.pieces} if output.is_adapter else _shards(output.pieces, cap_bytes)
        texts = dict(output.texts)
        for name in sorted(texts.keys() & folder.sizes().keys()):
            warnings.warn(f"{folder}/{name} is there already and is kept as it is", stacklevel=3)
            del texts[name]
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(piece.nbytes for piece in output.pieces)},
                "weight_map": {piece.key: name for name, pieces in shards.items() for piece in pieces},
            }
            texts[_INDEX] = json.dumps(index, indent=2)

        def source(piece: Piece) -> Iterator[memoryview]:
            if not piece.nbytes:
                return iter(())
            if piece.key in output.keys:
                return counted(self._reader.stream(replace(piece, key=output.keys[piece.key])), progress)
            return counted(
                host_bytes(self._reversal.compute(piece.key, self._read).to(piece.dtype)), progress
            )

        # The file that loaders look for is last. Where files can be renamed, none is there until all are.
        names = sorted([*shards, *texts], key=lambda name: name in (_SINGLE, _INDEX, _ADAPTER))
        staged = {name: f"tightfit-export-{name}.partial" if folder.can_rename else name for name in names}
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

    def _read(self, name: str) -> torch.Tensor:
        info = self._reader.manifest.tensors[self._keys[name]]
        tensor = torch.empty(info.shape, dtype=info.dtype, device="cpu")
        self._reader.fill([Request(self._keys[name], whole(info.shape), tensor)])
        return tensor


def _refuse_quantized(about: dict[str, Any], dtype: torch.dtype | None) -> None:
    if subclasses := about.get("subclasses"):
        raise CheckpointError(
            f"{first_few(list(subclasses))} are tensor subclasses, such as quantized weights, which only "
            "their own library can write; load the checkpoint into the model and call save_pretrained"
        )
    config = about.get("transformers", {}).get("files", {}).get("config.json", "{}")
    if dtype is not None and json.loads(config).get("quantization_config"):
        raise CheckpointError("the model is quantized, and --dtype would round its scales; leave it out")


def _shards(pieces: list[Piece], cap_bytes: int) -> dict[str, list[Piece]]:
    """Fill files in order with whole tensors: `from_pretrained` cannot join slices."""
    files: list[list[Piece]] = [[]]
    used = 0
    for piece in pieces:
        if files[-1] and used + piece.nbytes > cap_bytes:
            files.append([])
            used = 0
        files[-1].append(piece)
        used += piece.nbytes
    if len(files) == 1:
        return {_SINGLE: files[0]}
    return {f"model-{n:05}-of-{len(files):05}.safetensors": file for n, file in enumerate(files, 1)}


def _configs(facts: dict[str, Any], pieces: list[Piece]) -> dict[str, str]:
    files = facts["files"]
    config = json.loads(files["config.json"]) | {"architectures": [facts["architecture"]]}
    if floats := [piece.dtype for piece in pieces if can_load(piece.dtype, torch.float32)]:
        config["dtype"] = short_name(floats[0])
    # Only these two names: a manifest must not choose where files go.
    texts = {"config.json": json.dumps(config, indent=2)}
    return texts | {name: files[name] for name in ["generation_config.json"] if name in files}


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
        facts = children.pop(ABOUT, {})
        for name, child in children.items():
            yield from _candidates(
                Stateful("module", child, facts[name]) if name in facts else child, join(path, name)
            )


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

"""The state as the manifest holds it: plain values, with markers where tensors and objects were."""

import base64
import math
import re
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch

MAX_DEPTH = 64
KINDS = ("module", "optimizer", "generator", "object")
MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter"}
SEQUENCES: dict[type, str] = {tuple: "tuple", torch.Size: "size"}
SCALARS = (type(None), bool, int, float, str, bytes)
NUMPY_DTYPE = re.compile(r"[<>|][biufc]\d{1,2}")

_MAPPING_TYPES = {tag: kind for kind, tag in MAPPINGS.items()}
_SEQUENCE_TYPES = {tag: kind for kind, tag in SEQUENCES.items()}
_RESERVED = re.compile(r"[%/@\[\x00-\x1f\ud800-\udfff]|^_(?=_metadata__$)")


@dataclass(frozen=True, slots=True)
class TensorRef:
    """Stands for the tensor `key`. Tied tensors have equal references."""

    key: str


@dataclass(frozen=True, slots=True)
class PerRank:
    """An entry that differed between the ranks that saved it."""

    values: list[Any]


@dataclass(frozen=True, slots=True)
class Stateful:
    """An object's state, with the facts `about` it that loading and exporting need."""

    kind: str
    state: Any
    about: Any


def join(path: str, name: object) -> str:
    """Return the key of the entry `name` under `path`. Distinct entries get distinct keys."""
    text = name if isinstance(name, str) else repr(name)
    step = _RESERVED.sub(lambda match: f"%{ord(match[0]):02X}", text)
    if not isinstance(name, str) or not name:
        step = f"[{step}]"
    return f"{path}/{step}" if path else step


def markers(node: Any) -> Iterator[TensorRef | Stateful | PerRank]:
    """Yield everything under `node` that is not a plain value, on any rank."""
    if isinstance(node, TensorRef):
        yield node
    elif isinstance(node, Stateful):
        yield node
        yield from markers(node.state)
    elif isinstance(node, PerRank):
        yield node
        yield from markers(node.values)
    elif isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from markers(child)


def as_seen_by(rank: int, state: dict[Any, Any], varying: dict[Any, list[str]]) -> dict[Any, Any]:
    """Return `state` with `rank`'s own values. `varying` gets their keys, by top-level entry."""

    def resolve(node: Any, names: tuple[Any, ...]) -> Any:
        if isinstance(node, PerRank):
            varying.setdefault(names[0], []).append(reduce(join, names, ""))
            return resolve(node.values[rank % len(node.values)], names)
        if isinstance(node, Stateful):
            # Facts about an object are not its state, and need not agree: `save_pretrained` edits a config.
            about = as_seen_by(rank, {"": node.about}, {})[""]
            return Stateful(node.kind, resolve(node.state, names), about)
        if isinstance(node, dict):
            return type(node)({name: resolve(child, (*names, name)) for name, child in node.items()})
        if type(node) in (list, tuple):
            return type(node)(resolve(child, (*names, index)) for index, child in enumerate(node))
        return node

    return resolve(state, ())


def encode(node: Any) -> Any:
    """Return `node` as JSON data. Whatever JSON would alter becomes an object with one tag."""
    kind = type(node)
    if node is None or kind is str or kind is bool:
        return node
    if kind is TensorRef:
        return {"tensor": node.key}
    if kind is int:
        return node if abs(node) < 2**53 else {"int": hex(node)}
    if kind is float:
        return node if math.isfinite(node) else {"float": repr(node)}
    if kind is bytes:
        return {"bytes": base64.b64encode(node).decode()}
    if kind is list:
        return [encode(child) for child in node]
    if kind in SEQUENCES:
        return {SEQUENCES[kind]: [encode(child) for child in node]}
    if kind in MAPPINGS:
        return {MAPPINGS[kind]: [[encode(name), encode(child)] for name, child in node.items()]}
    if kind is PerRank:
        return {"per_rank": encode(node.values)}
    if kind is Stateful:
        return {node.kind: [encode(node.state), encode(node.about)]}
    shape = list(node.shape) if kind is np.ndarray else None
    return {"numpy": [node.dtype.str, shape, base64.b64encode(node.tobytes()).decode()]}


def decode(data: Any, depth: int = 0) -> Any:
    """Invert `encode`. Malformed data raises `ValueError` or `TypeError`."""
    if type(data) not in (list, dict):
        return data
    # Objects and per-rank entries add levels of their own to the user's.
    if (depth := depth + 1) > 3 * MAX_DEPTH:
        raise ValueError("the state is nested too deeply")
    match data:
        case list():
            return [decode(child, depth) for child in data]
        case {"tensor": str(key)}:
            return TensorRef(key)
        case {"int": str(digits)}:
            return int(digits, 16)
        case {"float": "inf" | "-inf" | "nan" as name}:
            return float(name)
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"per_rank": [_, *_] as values}:
            return PerRank([decode(child, depth) for child in values])
        case {"numpy": [str(dtype), shape, str(text)]} if NUMPY_DTYPE.fullmatch(dtype):
            array = np.frombuffer(base64.b64decode(text, validate=True), dtype)
            return array.reshape(())[()] if shape is None else array.reshape(shape).copy()
    ((tag, body),) = data.items()
    if tag in _SEQUENCE_TYPES:
        return _SEQUENCE_TYPES[tag]([decode(child, depth) for child in body])
    if tag in _MAPPING_TYPES:
        return _MAPPING_TYPES[tag]({decode(name, depth): decode(child, depth) for name, child in body})
    if tag in KINDS:
        state, about = body
        return Stateful(tag, decode(state, depth), decode(about, depth))
    raise ValueError(f"the state holds an unknown or malformed {tag!r:.40} entry")

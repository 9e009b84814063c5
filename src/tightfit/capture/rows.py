"""Recognises a segment that treats each row alone, such as a norm and an MLP with their residual."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tightfit.capture.ops import Op, Scalar, Spec, found_in
from tightfit.capture.segment import Segment, symbol

_ALONG_A_DIMENSION = ("mean", "sum", "amax", "softmax", "log_softmax")
_NORMS = ("layer_norm", "rms_norm")


@dataclass(frozen=True)
class Rows:
    """Says how a segment that treats each row by itself can run on some rows at a time."""

    inputs: tuple[int, ...]  # those that have rows; so have all the outputs
    tile: Segment  # the same code, for some of the rows


@dataclass(frozen=True)
class Whole:
    """Says why a segment cannot be tiled, and what the user can do about it."""

    why: str
    is_a_loss: bool = False


_SMALLER = "use a smaller batch"
_LAID_OUT_OTHERWISE = Whole(f"its tensors are not plain rows of one width; {_SMALLER}")


def rows_of(segment: Segment, ops: Sequence[Op], inputs: Sequence[Op], outputs: Sequence[Op]) -> Rows | Whole:
    first = next((op for op in ops if op.name == "linear"), None)
    if first is None or first.spec is None or any(op.spec is None for op in ops):
        return Whole(f"only linear layers and the steps between them are; {_SMALLER}")
    leading = first.spec.shape[:-1]
    matrices = {op.args[1] for op in ops if op.name == "linear" and len(op.args) > 1}

    def has_rows(op: Op) -> bool:
        return op.spec is not None and op.spec.shape[:-1] == leading and op not in matrices

    def is_uniform(op: Op) -> bool:
        return op.spec is not None and len(op.spec.shape) < 2

    def treats_rows_alone(op: Op) -> bool:
        if op.writes or op.random or op.asserts or found_in((op.args, op.kwargs), Scalar):
            return False
        if op.elementwise:
            return all(has_rows(read) or is_uniform(read) for read in op.reads)
        if not (op.args and isinstance(op.args[0], Op) and has_rows(op.args[0]) and has_rows(op)):
            return False
        if op.name in _ALONG_A_DIMENSION:
            return op.kwargs.get("dim", op.args[1] if len(op.args) > 1 else None) in (-1, len(leading))
        if op.name in _NORMS:
            return len(op.args) > 1 and len(op.args[1]) == 1
        return op.name == "linear" and op.args[1] in inputs and all(map(is_uniform, op.reads[2:]))

    if mixing := next((op for op in ops if not treats_rows_alone(op)), None):
        if mixing.random:
            return Whole(f"its {mixing.name} draws random numbers; set that probability to 0, or {_SMALLER}")
        return Whole(f"its {mixing.name} at {mixing.where} is not known to treat each row alone; {_SMALLER}")
    pairs = ((one, other) for one in outputs for other in (*inputs, *outputs) if other is not one)
    if not (leading and outputs and all(map(has_rows, outputs))) or any(
        a.storages & b.storages for a, b in pairs
    ):
        return _LAID_OUT_OTHERWISE

    def tile_of(spec: Spec) -> Spec:
        ones = (1,) * (len(leading) - 1)
        return replace(
            spec, shape=(symbol(0), *ones, spec.shape[-1]), stride=(*(spec.shape[-1],) * len(leading), 1)
        )

    rowed = tuple(position for position, op in enumerate(inputs) if has_rows(op))
    fixed = [
        n
        for p, spec in enumerate(segment.inputs)
        for n in (spec.shape[-1:] if p in rowed else (*spec.shape, *spec.stride))
    ]
    dense = all(spec.is_row_major for spec in (*segment.outputs, *(segment.inputs[p] for p in rowed)))
    if not dense or not all(isinstance(size, int) for size in fixed):
        return _LAID_OUT_OTHERWISE
    specs = tuple(tile_of(spec) if p in rowed else spec for p, spec in enumerate(segment.inputs))
    return Rows(rowed, replace(segment, inputs=specs, outputs=tuple(map(tile_of, segment.outputs))))

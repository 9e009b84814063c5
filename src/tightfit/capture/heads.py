"""Finds a wide projection and its cross-entropy, which can run a few rows at a time so that no
logits exist whole.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from tightfit.capture.ops import Graph, Op, Scalar, Spec, found_in, substituted
from tightfit.capture.segment import Segment, symbol

_RESHAPES = ("view", "reshape", "flatten", "contiguous")
_LOSS_ARGUMENTS = (
    "input",
    "target",
    "weight",
    "size_average",
    "ignore_index",
    "reduce",
    "reduction",
    "label_smoothing",
)


@dataclass(frozen=True)
class Head:
    """How to tile a segment that is nothing but such a head. Numbers are positions among its inputs."""

    features: int
    weight: int
    bias: int | None
    labels: int
    class_weight: int | None
    transposed: bool  # the weight has a column for each class, not a row
    selections: tuple[Any, ...] = field(
        compare=False
    )  # indices that pick rows of the logits, as a shift does
    tile: Segment  # from some rows' logits, labels and the class weights, to those rows' losses
    reduction: str
    ignore_index: int


def _loss_arguments(op: Op) -> dict[str, Any]:
    return {**dict(zip(_LOSS_ARGUMENTS, op.args, strict=False)), **op.kwargs}


def _is_projection(op: Op) -> bool:
    if op.name not in ("linear", "matmul") or op.kwargs or not 1 < len(set(op.reads)) == len(op.reads):
        return False
    specs = [read.spec for read in op.reads]
    if None in specs:
        return False
    features, weight, *bias = (spec.shape for spec in specs if spec is not None)
    return len(features) > 1 and len(weight) == 2 and bias in ([], [weight[:1]])


def _selects_rows(op: Op) -> bool:
    index = op.args[1] if isinstance(op.args[1], tuple) else (op.args[1],)
    plain = all(part is Ellipsis or isinstance(part, slice) for part in index) and not found_in(index, Scalar)
    reaches_last = Ellipsis in index or len(index) == len(op.args[0].spec.shape)
    return plain and (not reaches_last or index[-1] in (Ellipsis, slice(None)))


def _chain(loss: Op) -> list[Op] | None:
    """From the projection to `loss`, if every step between them treats each row alone."""
    arguments = _loss_arguments(loss)
    labels, class_weight = arguments["target"], arguments.get("weight")
    legacy = arguments.get("size_average") is not None or arguments.get("reduce") is not None
    if legacy or labels.spec is None or labels.spec.dtype is not torch.int64 or not labels.spec.shape:
        return None
    if found_in(arguments, Scalar) or (class_weight is not None and class_weight.differentiable):
        return None
    chain, op = [loss], arguments["input"]
    if op.spec is not None and len(op.spec.shape) == 3:  # cross_entropy wants the classes second
        swaps = op.name == "transpose" and {dim % 3 for dim in op.args[1:]} == {1, 2}
        if not (swaps or (op.name == "permute" and op.args[1:] in ((0, 2, 1), ((0, 2, 1),)))):
            return None
        chain, op = [op, loss], op.args[0]
    elif op.spec is None or len(op.spec.shape) != 2:
        return None
    selected = False
    while not _is_projection(op):
        if op.writes or op.random or op.spec is None or len(op.reads) != 1 or op.reads[0].spec is None:
            return None
        if op.reads[0].spec.shape[-1:] != op.spec.shape[-1:]:
            return None
        if op.name == "getitem" and _selects_rows(op):
            selected = True
        elif op.name in _RESHAPES:
            if (selected and op.name != "contiguous") or op.spec.dtype != op.reads[0].spec.dtype:
                return None
        elif not op.elementwise or found_in((op.args, op.kwargs), Scalar):
            return None
        chain, op = [op, *chain], op.reads[0]
    return [op, *chain] if op.differentiable and isinstance(op.spec.shape[-1], int) else None


def chains(ops: Sequence[Op], outputs: Collection[Op]) -> Iterator[list[Op]]:
    """The heads among `ops` whose logits nothing else reads."""
    losses = [op for op in ops if op.target is cross_entropy and op.differentiable]
    reads = [read for op in ops for read in op.reads] if losses else []
    for chain in filter(None, map(_chain, losses)):
        if chain[-1] not in reads and chain[-1] not in outputs:
            continue  # a loss that nothing reads has no result to tile
        if chain[0] in ops and all(reads.count(op) == 1 and op not in outputs for op in chain[:-1]):
            yield chain


def why_loss_is_whole(loss: Op, ops: Sequence[Op], outputs: Collection[Op]) -> str:
    """For a cross-entropy that ends no chain. `ops` and `outputs` are its program's."""
    chain = _chain(loss)
    logits = _loss_arguments(loss)["input"]
    while logits in ops and not logits.heavy and len(logits.reads) == 1:
        logits = logits.reads[0]
    if logits not in ops:
        return "uncaptured code lies between it and its logits; see stats_of(model).eager_regions"
    if chain is None:
        return "its logits do not come straight from a linear layer, or its labels are not class indices"
    if any(op in outputs for op in chain[:-1]):
        return 'its logits are returned; pass outputs=["loss"], which takes effect if the graph has no break'
    return "other code reads its logits too; compute that from the features, or leave it out while training"


def with_heads_together(graph: Graph) -> Graph:
    """Work on the labels often lies between a head and its loss. This moves it ahead of both."""
    ops = list(graph.ops)
    for chain in list(chains(ops, found_in(graph.outputs, Op))):
        start, stop, loss = ops.index(chain[0]), ops.index(chain[-1]) + 1, chain[-1]
        between = [op for op in ops[start:stop] if op not in chain]
        read = {storage for op in chain[0].reads for storage in op.storages}
        if not any(op.effect or op.writes & read for op in between):
            ops[start:stop] = [*between, *chain]
        if any(op.writes & loss.storages for op in ops):  # as `loss += other` does, which bars a cut after it
            own = replace(loss, storages=frozenset({id(loss)}))
            loss.target, loss.args, loss.kwargs = "clone", (own,), {}
            ops.insert(stop - 1, own)
    return replace(graph, ops=tuple(ops))


def _reading(op: Op, source: Op) -> Any:
    return substituted((op.args, op.kwargs), lambda item: source if isinstance(item, Op) else item)


def head_of(chain: Sequence[Op], inputs: Sequence[Op]) -> Head:
    projection, loss = chain[0], chain[-1]
    arguments = _loss_arguments(loss)
    assert projection.spec is not None and loss.spec is not None
    rows, classes = symbol(0), projection.spec.shape[-1]

    def tile_of(spec: Spec | None, *width: int) -> Spec:
        assert spec is not None
        return replace(spec, shape=(rows, *width), stride=(*width, 1))

    logits = last = Op(None, projection.mode, spec=tile_of(projection.spec, classes))
    labels = Op(None, projection.mode, spec=tile_of(arguments["target"].spec))
    steps = []
    for op in chain[1:-1]:
        if op.elementwise and op.name not in _RESHAPES:
            args, kwargs = _reading(op, last)
            steps.append(last := replace(op, args=args, kwargs=kwargs))
    kwargs = {**arguments, "input": last, "target": labels, "reduction": "none"}
    steps.append(replace(loss, args=(), kwargs=kwargs, spec=tile_of(loss.spec)))
    class_weight = arguments.get("weight")
    tile, _ = Segment.of(steps, [logits, labels, *filter(None, [class_weight])], steps[-1:])
    features, weight, *bias = projection.reads
    return Head(
        inputs.index(features),
        inputs.index(weight),
        inputs.index(bias[0]) if bias else None,
        inputs.index(arguments["target"]),
        None if class_weight is None else inputs.index(class_weight),
        projection.name == "matmul",
        tuple(op.args[1] for op in chain if op.name == "getitem"),
        tile,
        arguments.get("reduction", "mean"),
        arguments.get("ignore_index", -100),
    )

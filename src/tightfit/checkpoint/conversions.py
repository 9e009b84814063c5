"""Give a transformers model's weights the names and shapes that its `save_pretrained` gives them.

transformers renames, fuses and splits weights as it loads them, and undoes that as it saves. A save notes
which of these conversions the model has. An export traces their reverse on tensors without data, and then
computes each weight from only the stored tensors that it needs.
"""

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx

from tightfit.checkpoint.manifest import TensorInfo


def describe(model: Any) -> str | None:
    """Return the model's conversions as JSON, or None if this version of transformers does not tell."""
    try:
        from transformers import PreTrainedModel
        from transformers.conversion_mapping import get_model_conversion_mapping

        if (steps := getattr(model, "_weight_conversions", None)) is None:  # it was not loaded from a file
            steps = get_model_conversion_mapping(model, add_legacy=False)
            steps = [step for step in steps if type(step).__name__ != "PrefixChange"]
        parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
        tables = {name for part in parts for name in (type(part).__name__, part.config.model_type)}
        return json.dumps(
            {
                "class": next(
                    k.__name__ for k in type(model).__mro__ if k.__module__.startswith("transformers.")
                ),
                "tables": sorted(tables),
                "steps": [[*_signature(step), step.scope_prefix, step.base_model_prefix] for step in steps],
            }
        )
    except Exception:  # the export then takes the architecture's usual ones
        return None


def _signature(step: Any) -> list[Any]:
    return [type(step).__name__, step._original_source_patterns, step._original_target_patterns]


class Reversal:
    """The weights that `save_pretrained` would write, for a model with these `facts` and `weights`."""

    def __init__(self, facts: Mapping[str, Any], weights: Mapping[str, TensorInfo]) -> None:
        self.infos = dict(weights)
        self.sources = {name: name for name in weights}  # of the weights that are only renamed
        self._nodes: dict[str, fx.Node] = {}
        self._inputs: dict[fx.Node, str] = {}
        self._values: dict[fx.Node, Any] = {}
        noted = json.loads(facts.get("conversions") or "null")
        if noted is None or noted["steps"]:
            self._trace(_with_conversions(facts, noted), weights)

    def _trace(self, model: Any, weights: Mapping[str, TensorInfo]) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx
        from transformers.core_model_loading import revert_weight_conversion

        results: dict[str, torch.Tensor] = {}

        def revert(*tensors: torch.Tensor) -> list[torch.Tensor]:
            results.update(revert_weight_conversion(model, dict(zip(weights, tensors, strict=True))))
            return list(results.values())

        empties = [torch.empty(info.shape, dtype=info.dtype, device="meta") for info in weights.values()]
        graph = make_fx(revert)(*empties).graph
        self._inputs = dict(zip(graph.find_nodes(op="placeholder"), weights, strict=True))
        outputs: Any = graph.output_node().args[0]
        self._nodes = dict(zip(results, outputs, strict=True))
        self.infos = {name: TensorInfo(value.dtype, tuple(value.shape)) for name, value in results.items()}
        self.sources = {
            name: self._inputs[node] for name, node in self._nodes.items() if node in self._inputs
        }

    def compute(self, name: str, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
        """Return a weight that is not in `sources`. `read` gives one of the model's own."""
        needed, waiting = set(), [self._nodes[name]]
        while waiting:
            if (node := waiting.pop()) not in needed:
                needed.add(node)
                waiting += node.all_input_nodes
        # Weights that are cut from one tensor follow each other, so it is read once.
        self._values = {node: value for node, value in self._values.items() if node in needed}
        for node in sorted(needed - self._values.keys()):
            if node in self._inputs:
                self._values[node] = read(self._inputs[node])
            elif callable(node.target):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
                on_host = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
                self._values[node] = node.target(*args, **on_host)
            else:
                self._values[node] = getattr(node.graph.owning_module, node.target)
        return self._values[self._nodes[name]]


def _with_conversions(facts: Mapping[str, Any], noted: Mapping[str, Any] | None) -> Any:
    """Return what `revert_weight_conversion` takes for the model."""
    from transformers.core_model_loading import WeightRenaming

    if noted is None:
        return _skeleton(facts["architecture"], facts["files"]["config.json"])
    steps = [_rebuilt(step, noted["tables"]) for step in noted["steps"]]
    model: Any = SimpleNamespace(config=None)
    # A conversion that does more than rename may look at the model's config or its shapes.
    if noted["class"] != "PreTrainedModel" and not all(isinstance(step, WeightRenaming) for step in steps):
        model = _skeleton(noted["class"], facts["files"]["config.json"])
    model._weight_conversions = steps
    return model


def _skeleton(architecture: str, config: str) -> Any:
    import transformers

    kind: Any = getattr(transformers, architecture, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise LookupError(f"transformers {transformers.__version__} has no {architecture}")
    config_class: Any = kind.config_class
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(config)
        parsed = config_class.from_json_file(Path(folder, "config.json"))
    with torch.device("meta"):
        return kind(parsed)


def _rebuilt(noted: list[Any], tables: list[str]) -> Any:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    kind, sources, targets, scope_prefix, base_model_prefix = noted
    known = (step for table in [*tables, "legacy"] for step in get_checkpoint_conversion_mapping(table) or ())
    step = next((step for step in known if _signature(step) == [kind, sources, targets]), None)
    if step is None and kind != WeightRenaming.__name__:
        raise LookupError(f"this version of transformers has no {kind} from {sources} to {targets}")
    step = step or WeightRenaming(sources, targets)  # as from `from_pretrained(key_mapping=...)`
    step.scope_prefix, step.base_model_prefix = scope_prefix, base_model_prefix
    return step

"""While saving: note what `export` needs to write a model as its `save_pretrained` would.

These facts are not worth losing a checkpoint over, so nothing here raises, communicates or goes online.
"""

import json
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tightfit.checkpoint import conversions
from tightfit.checkpoint.errors import first_few
from tightfit.checkpoint.names import canonical
from tightfit.checkpoint.shares import is_distributed

# Beside a plain dict of weights, this entry may hold a module's facts, under that dict's key.
ABOUT = "tightfit.about"


def facts_about(module: nn.Module, entries: Mapping[str, Any], path: str) -> dict[str, Any]:
    """`entries` is the module's `state_dict`."""
    peft, transformers = sys.modules.get("peft"), sys.modules.get("transformers.modeling_utils")
    if peft is not None and isinstance(module, peft.PeftModel):
        return {"peft": _adapter_facts(module, entries, own_methods=False)}
    if transformers is None or not isinstance(module, transformers.PreTrainedModel):
        return {}
    if getattr(module, "_hf_peft_config_loaded", False):
        return {"peft": _adapter_facts(module, entries, own_methods=True)}
    return _transformers_facts(module, path)


def _transformers_facts(model: Any, path: str) -> dict[str, Any]:
    try:
        files = {"config.json": model.config.to_json_string()}
        if model.can_generate():
            files["generation_config.json"] = model.generation_config.to_json_string()
    except (TypeError, ValueError) as error:
        warnings.warn(f"{path} is saved without its config, which is not JSON: {error}", stacklevel=2)
        return {}
    facts = {
        "architecture": _class_name(model),
        "files": files,
        "tied": sorted(getattr(model, "all_tied_weights_keys", ())),
        "ignored": sorted(getattr(model, "_keys_to_ignore_on_save", None) or ()),
        "conversions": conversions.describe(model),
    }
    return {"transformers": facts}


def _class_name(model: object) -> str:
    return type(model).__name__.removeprefix("FSDP")  # FSDP2 makes a subclass named FSDP<class>


def _adapter_facts(model: Any, entries: Mapping[str, Any], own_methods: bool) -> dict[str, Any]:
    """`own_methods`: the adapters came from transformers' `add_adapter` or `load_adapter`."""
    notes: list[str] = []
    try:
        names = model.active_adapters() if own_methods else list(model.peft_config)
        prefix = "base_model.model." if own_methods else ""
        adapters: dict[str, dict[str, Any]] = {}
        for name in names:
            weights = _adapter_weights(model, entries, name, notes)
            adapters["default" if own_methods and len(names) == 1 else name] = {
                "config": _adapter_config(model, name, own_methods),
                "weights": {prefix + canonical(key): tensor for key, tensor in weights.items()},
            }
    except Exception as error:  # PEFT has dozens of methods, each with code of its own
        return {"adapters": {}, "notes": [f"PEFT could not list them: {type(error).__name__}: {error}"]}
    listed = {id(tensor) for adapter in adapters.values() for tensor in adapter["weights"].values()}
    trained = [
        canonical(key)
        for key, parameter in model.named_parameters()
        if parameter.requires_grad
        and id(entries.get(key)) not in listed
        and model.peft_config.keys().isdisjoint(key.split("."))
    ]
    if trained:
        notes.append(f"{first_few(trained)} are trainable, but in no adapter, so they are left out")
    return {"adapters": adapters, "notes": list(dict.fromkeys(notes))}


def _adapter_weights(model: Any, entries: Mapping[str, Any], name: str, notes: list[str]) -> dict[str, Any]:
    """Return the tensors of an adapter's file. Nearly all are those of `entries`, and so are stored once."""
    from peft import get_peft_model_state_dict

    # PEFT would gather these from all ranks.
    stand_ins = {
        key: torch.empty(value.shape, dtype=value.dtype, device="meta")
        for key, value in entries.items()
        if isinstance(value, torch.Tensor) and is_distributed(value)
    }
    config = model.peft_config[name]
    base = config.base_model_name_or_path
    embeddings: Any = _is_resized(model, base, notes) or "auto"
    config.base_model_name_or_path = None  # or "auto" asks the Hub whether the vocabulary has grown
    try:
        # A prompt's embeddings are computed, perhaps with dropout.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            weights = get_peft_model_state_dict(
                model, {**entries, **stand_ins}, name, save_embedding_layers=embeddings
            )
    finally:
        config.base_model_name_or_path = base
    originals = {id(stand_in): entries[key] for key, stand_in in stand_ins.items()}
    weights = {key: originals.get(id(tensor), tensor) for key, tensor in weights.items()}
    if computed := [key for key, tensor in weights.items() if tensor.is_meta]:
        raise ValueError(f"{first_few(computed)} would have to be computed from sharded weights")
    return weights


def _is_resized(model: Any, base: str | None, notes: list[str]) -> bool:
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    if not size or not base:
        return False
    try:
        return size != type(model.config).from_pretrained(base, local_files_only=True).vocab_size
    except Exception:
        notes.append(f"the config of {base} was not at hand, so its vocabulary is taken to be unchanged")
        return False


def _adapter_config(model: Any, name: str, own_methods: bool) -> str:
    config = model.peft_config[name]
    fields = config.to_dict()
    if not own_methods:
        base = model.base_model if config.is_prompt_learning else model.base_model.model
        fields["inference_mode"] = True
        fields["base_model_name_or_path"] = (
            config.base_model_name_or_path or vars(base).get("name_or_path") or None
        )
        if config.task_type is None:
            kind = next(kind for kind in type(base).__mro__ if kind.__name__ == _class_name(base))
            fields["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return json.dumps(fields, indent=2, default=sorted)  # sets, whose order differs between ranks

"""Builds MODEL with random weights, and says how to make a batch for it."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tightfit.cli.errors import CommandError, failing_as, library
from tightfit.cli.plan import batches, quantized
from tightfit.cli.plan.job import Job

_FACTORY = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Workload:
    """A model, with a way to make batches for it."""

    model: nn.Module
    inputs: batches.Inputs
    outputs: tuple[str, ...] | None

    def batch(self, size: int, length: int | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of the model's forward."""
        with failing_as(f"cannot make a batch of {size}{'' if length else ' without --length'}"):
            made = self.inputs(size, length)
        if isinstance(made, Mapping):
            return (), dict(made)
        return tuple(made) if isinstance(made, (tuple, list)) else (made,), {}


def build(job: Job, device: torch.device) -> Workload:
    is_factory = _FACTORY.fullmatch(job.model) and not os.path.exists(job.model)
    factory = _imported(job.model) if is_factory else _configured(job, device)
    without = " without weights" if device.type == "meta" else ""
    with failing_as(f"cannot build {job.model}{without}"), device:
        made = factory()
        model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        if not isinstance(model, nn.Module) or not (inputs is None or callable(inputs)):
            raise CommandError(
                f"{job.model} returned a {type(made).__name__}; a factory returns a module, "
                "or a module and a function from batch and length to its inputs"
            )
        if is_factory and job.dtype is not None:
            model.to(job.dtype)
        quantized.pack_waiting(model)
        outputs = job.options.outputs
        if inputs is None and hasattr(model, "main_input_name"):
            inputs, has_loss = batches.for_transformers(model)
            outputs = outputs or (("loss",) if has_loss else None)
        inputs = inputs or batches.for_first_layer(model)
        if job.lora is not None:
            peft = library("peft", "--lora")
            model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora, target_modules="all-linear"))
    return Workload(model.train(), inputs, outputs)


def _imported(name: str) -> Callable[[], Any]:
    if os.getcwd() not in sys.path:  # as under `python -m`
        sys.path.insert(0, os.getcwd())
    with failing_as(f"cannot import {name}"):
        return pkgutil.resolve_name(name)


def _configured(job: Job, device: torch.device) -> Callable[[], Any]:
    path = Path(job.model)
    if path.is_dir() and not (path / "config.json").is_file():
        raise CommandError(f"the folder {job.model} has no config.json")
    if not path.exists() and not _HUB_NAME.fullmatch(job.model):
        raise CommandError(f"{job.model} is not a folder, a Hugging Face name or a package.module:factory")
    transformers = library("transformers", "a Hugging Face model", "'tightfit[huggingface]'")
    source = "" if path.exists() else ", which is no folder here, from Hugging Face"
    with failing_as(f"cannot read the configuration of {job.model}{source}"):
        config = transformers.AutoConfig.from_pretrained(job.model, trust_remote_code=False)
    quantizer = quantized.quantizer_of(job.model, config)
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    usual = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING").get(type(config), None) for task in _TASKS]
    kind: Any = next((kind for kind in (*named, *usual) if isinstance(kind, type)), None)
    if kind is None:
        raise CommandError(f'the configuration of {job.model} names no known class under "architectures"')

    def dense() -> Any:
        # The auto classes call this too. The constructor alone would ignore the dtype.
        return kind._from_config(config, dtype=job.dtype or config.dtype or torch.float32)

    def loaded() -> Any:
        with quantized.without_matrices():
            model = dense()
        with failing_as(f"cannot quantize {job.model} with {quantized.name_of(quantizer)}"):
            quantized.load_random(model, quantizer, device)
        return model

    return dense if quantizer is None else loaded

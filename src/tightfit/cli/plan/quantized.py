"""Quantizes a model's weights as loading it would, one at a time. On the meta device that takes no memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tightfit import _torch
from tightfit.cli.errors import CommandError, failing_as, library
from tightfit.device.backends import HOST

_METHODS = ("bitsandbytes", "torchao")
_USUAL_DEVIATION = 0.02  # of random weights


def quantizer_of(name: str, config: Any) -> Any:
    """The one that transformers would load this configuration's model with, or None."""
    holders = (config, config.get_text_config(decoder=True))
    given = next(filter(None, (getattr(each, "quantization_config", None) for each in holders)), None)
    if given is None:
        return None
    is_old = given.get("load_in_4bit") or given.get("load_in_8bit")  # these named no method
    method = "bitsandbytes" if is_old else given.get("quant_method")
    if method not in _METHODS:
        raise CommandError(
            f"{name} is quantized with {method or 'a method that its config.json does not name'}, and only "
            f"the sizes of {' and '.join(_METHODS)} are known; load it and use tightfit.plan_for"
        )
    library(method, f"{name}, which is quantized,")
    from transformers.quantizers import AutoHfQuantizer

    with failing_as(f"cannot read the {method} quantization_config of {name}"):
        return AutoHfQuantizer.from_config(given, pre_quantized=False)


def name_of(quantizer: Any) -> str:
    config = quantizer.quantization_config
    is_torchao = config.quant_method == "torchao"
    return f"torchao's {type(config.quant_type).__name__}" if is_torchao else "bitsandbytes"


@contextlib.contextmanager
def without_matrices() -> Iterator[None]:
    """Modules get their matrices on the meta device, since the dense model may not fit anywhere."""

    def emptied(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        is_real_matrix = weight.ndim > 1 and not weight.is_meta
        return nn.Parameter(weight.to("meta"), weight.requires_grad) if is_real_matrix else None

    with register_module_parameter_registration_hook(emptied):  # type: ignore[arg-type]
        yield


def load_random(model: Any, quantizer: Any, device: torch.device) -> None:
    """In place of `from_pretrained`, for a model that was built `without_matrices`."""
    dtype, is_torchao = model.dtype, quantizer.quantization_config.quant_method == "torchao"
    quantizer.validate_environment(device_map=None)
    dense = set(model.parameters())
    quantizer.preprocess_model(model, dtype=dtype, device_map=None, checkpoint_files=None)
    filled: dict[Tensor, nn.Parameter] = {}
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if weight not in filled and weight.is_meta:
            values = torch.empty(
                weight.shape, dtype=weight.dtype if weight in dense else dtype, device=device
            )
            values.normal_(std=_USUAL_DEVIATION)
            is_bnb = _is_of_bitsandbytes(weight)
            filled[weight] = _packed(weight, values) if is_bnb else nn.Parameter(values, weight.requires_grad)
        setattr(module, attribute, filled.get(weight, weight))
        if is_torchao and quantizer.param_needs_quantization(model, name):
            _quantize_with_torchao(model, quantizer, name)
        if name not in model.all_tied_weights_keys.values():
            filled.pop(weight, None)  # or the dense values would stay
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)


def _quantize_with_torchao(model: Any, quantizer: Any, name: str) -> None:
    given = {name: [model.get_parameter(name)]}
    others = quantizer.get_quantize_ops().convert(
        given, model=model, full_layer_name=name, missing_keys=set()
    )
    for other, values in others.items():  # such as a head that is no longer tied
        path, _, attribute = other.rpartition(".")
        setattr(model.get_submodule(path), attribute, nn.Parameter(values, values.requires_grad))


def pack_waiting(model: nn.Module) -> None:
    """bitsandbytes' layers quantize when they are moved to a device, which a factory's never are."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            is_waiting = weight.is_floating_point() and format_of(weight) is None
            if _is_of_bitsandbytes(weight) and is_waiting and not getattr(weight, "has_fp16_weights", False):
                setattr(module, name, _packed(weight, weight.data))


def _is_of_bitsandbytes(weight: Tensor) -> bool:
    return any(kind.__name__ in ("Params4bit", "Int8Params") for kind in type(weight).__mro__)


def _packed(weight: Any, values: Tensor) -> nn.Parameter:
    """A weight with the settings of `weight`, quantized from `values`."""
    packed = type(weight)(values, requires_grad=False, **vars(weight))
    if getattr(weight, "has_fp16_weights", False):  # it is quantized anew in each step
        return packed
    # bitsandbytes keeps the first code book that it makes, so that one must not be on the meta device.
    with HOST:
        library("bitsandbytes", "a quantized layer").functional.quantize_blockwise(torch.ones(64))
    return packed._quantize(values.device)  # `to` does nothing on the meta device


def count_of(weight: Tensor) -> int:
    """How many numbers it stands for. A 4-bit weight has the shape of its packed bytes."""
    state = vars(weight).get("quant_state")
    return weight.numel() if state is None else state.shape.numel()


def format_of(weight: Tensor) -> str | None:
    """A name for the way in which it is quantized, if it is."""
    if (state := vars(weight).get("quant_state")) is not None:
        return f"bitsandbytes {state.quant_type}{' with double quantization' * state.nested}"
    if _is_of_bitsandbytes(weight) and weight.dtype == torch.int8:
        return "bitsandbytes int8"
    if _torch.is_traceable_wrapper_subclass(weight):
        return f"{type(weight).__module__.partition('.')[0]} {type(weight).__name__}"
    return None

"""Random batches for a model whose factory gives none. They are made on the default device."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.cli.errors import CommandError

Inputs = Callable[[int, int | None], Any]  # from batch and length to a tensor, a tuple or a dict
_USUAL_SIDE = 224
_SCORED = ("multi_label_classification", "regression")  # their labels are floats
_PAIRED = ("ForMultipleChoice", "ForPreTraining", "ForNextSentencePrediction")  # they take more than a text


def for_transformers(model: Any) -> tuple[Inputs, bool]:
    """Unpadded batches, and whether they have labels, so that the model returns a loss."""
    name, config = type(model).__name__, model.config.get_text_config()
    labelled = "labels" in inspect.signature(model.forward).parameters

    def text(batch: int, length: int | None) -> dict[str, Tensor]:
        if (most := _learnt_positions(model, config)) is not None and _given(length) > most:
            raise CommandError(f"--length {length} is more than the {most} positions that {name} has")
        ids = torch.randint(config.vocab_size, (batch, _given(length)))
        if name.endswith("ForSequenceClassification") and config.problem_type in _SCORED:
            return {"input_ids": ids, "labels": torch.rand(batch, config.num_labels)}
        if name.endswith(("ForSequenceClassification", "ForTokenClassification")):
            shape = ids.shape[:1] if "Sequence" in name else ids.shape
            return {"input_ids": ids, "labels": torch.randint(config.num_labels, shape)}
        return {"input_ids": ids, "labels": ids} if labelled else {"input_ids": ids}

    def images(batch: int, length: int | None) -> dict[str, Tensor]:
        side = length or getattr(config, "image_size", _USUAL_SIDE)
        pixels = torch.randn(batch, getattr(config, "num_channels", 3), side, side, dtype=model.dtype)
        labels = {"labels": torch.randint(config.num_labels, (batch,))} if labelled else {}
        return {"pixel_values": pixels, **labels}

    if name.endswith("ForSequenceClassification") and getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = 0  # a decoder refuses a batch without one, so training sets it too
    if model.main_input_name == "input_ids" and not name.endswith(_PAIRED):
        return text, labelled
    if model.main_input_name == "pixel_values" and (not labelled or "ForImageClassification" in name):
        return images, labelled
    raise _unknown(model)


def _learnt_positions(model: Any, config: Any) -> int | None:
    """Some tables have two rows to spare, and others count positions from after the padding's row."""
    most = getattr(config, "max_position_embeddings", None) or 0
    for table in model.modules() if most else ():
        is_of_positions = isinstance(table, nn.Embedding) and table.num_embeddings != config.vocab_size
        if is_of_positions and most <= table.num_embeddings <= most + 2:
            return min(
                most, table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
            )
    return None


def for_first_layer(model: nn.Module) -> Inputs:
    """Tokens for an embedding, features for a linear layer, or images for a convolution."""
    layers = (
        module for module in model.modules() if isinstance(module, (nn.Embedding, nn.Linear, nn.Conv2d))
    )
    first = next(layers, None)
    if first is None:
        raise _unknown(model)

    def inputs(batch: int, length: int | None) -> Tensor:
        if isinstance(first, nn.Embedding):
            return torch.randint(first.num_embeddings, (batch, _given(length)))
        if isinstance(first, nn.Linear):
            shape = [batch, length, first.in_features] if length else [batch, first.in_features]
        else:
            shape = [batch, first.in_channels, length or _USUAL_SIDE, length or _USUAL_SIDE]
        return torch.randn(shape, dtype=first.weight.dtype)

    return inputs


def _given(length: int | None) -> int:
    if length is None:
        raise CommandError("this model reads sequences, so it needs --length")
    return length


def _unknown(model: nn.Module) -> CommandError:
    return CommandError(
        f"cannot tell what inputs a {type(model).__name__} takes; write a factory that returns the model "
        "and a function from batch and length to its inputs"
    )

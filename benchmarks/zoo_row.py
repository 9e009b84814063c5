"""Measures one model of the zoo: in plain PyTorch, with its own checkpointing, and fitted."""

import dataclasses
import math
import random
import statistics
import time
from dataclasses import dataclass

import measure
import numpy
import torch
from torch import Tensor
from zoo_models import Entry, Job

import tightfit
from tightfit.memory.budget import Budget

TOLERANCE = 1e-4


@dataclass
class Row:
    """Bytes are a settled step's growth. What was not measured is None."""

    name: str
    kind: str
    hardware: str = ""
    skipped: str | None = None
    failure: str | None = None
    held_bytes: int | None = None  # weights, buffers and inputs
    eager_bytes: int | None = None
    own_bytes: int | None = None  # with the model's own checkpointing, if it has any
    floor_bytes: int | None = None
    budgeted_bytes: int | None = None  # with the peak of the model's own checkpointing as the budget
    refusal: str | None = None  # of that budget
    own_seconds: float | None = None
    budgeted_seconds: float | None = None
    own_difference: str | None = None  # from eager, which is the model's doing
    error: float | None = None  # tightfit's largest, relative to eager
    worst_tensor: str | None = None
    cpu_seconds: float | None = None  # that the whole row took


class Trainer:
    """Every step starts from the same random state and the same buffers, so all should end alike."""

    def __init__(self, entry: Entry) -> None:
        _seed()
        self.job: Job = entry.build()
        self.model = self.job.model.train()
        # A weight that starts at or near zero, such as LoRA's B, would hide the gradients behind it.
        for weight in self.model.parameters():
            if weight.requires_grad and weight.detach().abs().max() < 1e-3:
                weight.detach().normal_(std=0.02)
        self._buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}

    def _rewind(self) -> None:
        self.model.zero_grad()
        for name, buffer in self._buffers.items():
            self.model.get_buffer(name).copy_(buffer)
        _seed()

    def _step(self) -> None:
        loss = self.job.loss()
        loss.backward()
        self._loss = loss.detach()

    def seconds(self) -> float:
        self._rewind()
        began = time.process_time()
        self._step()
        return time.process_time() - began

    def growth_bytes(self, after_steps: int) -> int:
        for _ in range(after_steps):
            self.seconds()
        self._rewind()
        return measure.growth_bytes(self._step)

    def results(self) -> dict[str, Tensor]:
        weights = self.model.named_parameters()
        gradients = {f"{name}.grad": weight.grad for name, weight in weights if weight.grad is not None}
        tensors = {"loss": self._loss} | gradients | dict(self.model.named_buffers())
        return {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def held_bytes(self) -> int:
        inputs = [value for value in self.job.inputs.values() if isinstance(value, Tensor)]
        return sum(map(_stored_bytes, {*self.model.parameters(), *self.model.buffers(), *inputs}))


def _seed() -> None:
    torch.manual_seed(0)
    numpy.random.seed(0)
    random.seed(0)


def _stored_bytes(tensor: Tensor) -> int:
    """A quantized tensor's `nbytes` is that of the floats it stands for, or leaves out its scales."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    scales = getattr(tensor, "quant_state", None)
    return tensor.nbytes + (scales.absmax.nbytes if scales else 0)


def largest_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> tuple[float, str]:
    """A gradient that is zero but for rounding is measured against a hundredth of the largest one."""
    if unpaired := actual.keys() ^ expected.keys():
        return math.inf, min(unpaired)
    norms = {name: tensor.double().norm().item() for name, tensor in expected.items()}
    largest = max((norm for name, norm in norms.items() if name.endswith(".grad")), default=0)
    if not 0 < largest < math.inf:
        raise ValueError(f"eager's largest gradient has the norm {largest}, so there is nothing to compare")

    def error(name: str) -> float:
        if torch.equal(actual[name], expected[name]):
            return 0.0
        distance = (actual[name].double() - expected[name].double()).norm().item()
        relative = distance / max(norms[name], largest / 100 if name.endswith(".grad") else 1e-30)
        return math.inf if math.isnan(relative) else relative

    return max((error(name), name) for name in expected)


def _rebudget(model: torch.nn.Module, nbytes: int) -> None:
    """A second `fit` would capture the model again, which takes most of a row's time."""
    state = tightfit.api._state(model, "rebudget")
    state.options = dataclasses.replace(state.options, budget=Budget.parse(nbytes))


def _baselines(row: Row, plain: Trainer) -> dict[str, Tensor]:
    """Returns eager's results, and leaves the model's own checkpointing on."""
    plain.seconds()
    expected = plain.results()
    row.held_bytes, row.eager_bytes = plain.held_bytes(), plain.growth_bytes(after_steps=0)
    error, name = largest_error(plain.results(), expected)
    if error > TOLERANCE:
        raise ValueError(f"two eager steps differ by {error:.0e} in {name}, so there is nothing to compare")
    if plain.job.enable_checkpointing:
        plain.job.enable_checkpointing()
        row.own_bytes = plain.growth_bytes(after_steps=1)
        error, name = largest_error(plain.results(), expected)
        row.own_difference = name if error > TOLERANCE else None
    return expected


def _fitted(row: Row, ours: Trainer, expected: dict[str, Tensor]) -> None:
    if ours.job.enable_checkpointing:
        ours.job.enable_checkpointing()
    tightfit.fit(ours.model, "min", outputs=ours.job.outputs)
    ours.seconds()  # the first step has no trace to plan with, so it takes other paths
    errors = [largest_error(ours.results(), expected)]
    row.floor_bytes = ours.growth_bytes(after_steps=1)
    errors.append(largest_error(ours.results(), expected))
    if not tightfit.stats_of(ours.model).steps:
        raise RuntimeError("the steps did not go through tightfit")
    if row.own_bytes is not None:
        _rebudget(ours.model, row.held_bytes + row.own_bytes)
        try:
            row.budgeted_bytes = ours.growth_bytes(after_steps=1)
            errors.append(largest_error(ours.results(), expected))
        except tightfit.BudgetError as error:
            row.refusal = str(error)
    row.error, row.worst_tensor = max(errors)


def measured(entry: Entry, with_tightfit: bool, rounds: int) -> Row:
    """It changes how malloc works, so a process can measure only one row."""
    row, plain = Row(entry.name, entry.kind, measure.hardware()), Trainer(entry)
    expected = _baselines(row, plain)
    contenders = [plain] if row.own_bytes is not None else []
    if with_tightfit:
        ours = Trainer(entry)
        _fitted(row, ours, expected)
        contenders = [plain, ours] if row.budgeted_bytes is not None else []
    if contenders:
        measure.stop_weighing()
        # They take turns, so that other load slows them alike. The first round grows malloc's heap.
        turns = [[each.seconds() for each in contenders] for _ in range(rounds + 1)]
        row.own_seconds, *rest = map(statistics.median, zip(*turns[1:], strict=True))
        row.budgeted_seconds = rest[0] if rest else None
    row.cpu_seconds = time.process_time()
    return row

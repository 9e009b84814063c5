"""Gradients against eager's, and budgets against the allocator's count, in every step from the first.

The model is a Llama with dropout, in fp32, and small enough for the simulator to compute its values.
"""

from dataclasses import dataclass
from unittest import mock

import torch
import workloads
from frontier import distance, gradients_of, offloaded_bytes
from measure import DEVICE, MiB
from torch import Tensor, nn

import tightfit

# For each parameter's gradient, relative to its norm. Rounding gives about 1e-6.
TOLERANCE = 1e-4
# The stream that records graphs has cuBLAS workspaces of its own, and their pool takes whole segments.
_RECORDING_BYTES = 192 * MiB


@dataclass(frozen=True)
class Case:
    name: str
    share: float | None  # where the budget lies from the floor, 0, to no constraint, 1; None is "min"
    lengths: tuple[float, ...]  # of each step, as a share of the longest
    must_offload: bool = False
    cuda_graphs: bool = False


# The first one finds the floor for the others.
CASES = (
    Case("floor", None, (1, 1), must_offload=True),
    Case("tight, changing length", 0.1, (1, 0.6, 0.85, 1)),
    Case("middle", 0.5, (1, 1)),
    Case("CUDA graphs", 1, (1,) * 5, cuda_graphs=True),
)


@dataclass(frozen=True)
class Check:
    case: Case
    budget_bytes: int
    peak_bytes: int
    gradient_error: float
    offloaded_bytes: int
    graph_replays: int
    floor_bytes: int
    unconstrained_bytes: int

    def faults(self) -> list[str]:
        found = []
        if not self.gradient_error <= TOLERANCE:
            found.append(f"has wrong gradients: {self.gradient_error:.1e} is above {TOLERANCE:.0e}")
        if self.peak_bytes > self.budget_bytes:
            found.append(f"exceeded its budget by {(self.peak_bytes - self.budget_bytes) / MiB:.1f} MiB")
        if self.case.must_offload and not self.offloaded_bytes:
            found.append("offloaded nothing")
        if self.case.cuda_graphs and not self.graph_replays:
            found.append("replayed no CUDA graph")
        return [f"the check '{self.case.name}' {fault}" for fault in found]

    def budget_for(self, case: Case) -> int:
        budget = round(self.floor_bytes + case.share * (self.unconstrained_bytes - self.floor_bytes))
        return budget + _RECORDING_BYTES * case.cuda_graphs


class Subject:
    """The model, and eager's gradients for each step that has been asked for."""

    def __init__(self, length: int, **shape: object) -> None:
        model = workloads.llama(torch.device("cpu"), attention_dropout=0.1, **shape).model.to(DEVICE)
        self._workload, self._length = workloads.Workload(model, [], ()), length
        self._expected: dict[tuple[int, int], list[Tensor]] = {}

    def _step(self, model: nn.Module, length: int, seed: int) -> None:
        model.zero_grad()
        torch.manual_seed(seed)
        model(**workloads.tokens(model, 4, length)).loss.backward()

    def _eagers(self, length: int, seed: int) -> list[Tensor]:
        if (length, seed) not in self._expected:
            model = self._workload.model
            self._step(model, length, seed)
            self._expected[length, seed] = [gradient.cpu() for gradient in gradients_of(model)]
            model.zero_grad()
        return self._expected[length, seed]

    def check(self, case: Case, budget: int | str, compiled: bool) -> Check:
        # Neighbouring steps differ in tokens and draws, so that stale ones show.
        steps = [(round(share * self._length), number % 2) for number, share in enumerate(case.lengths)]
        expected = [self._eagers(*step) for step in steps]
        model = self._workload.twin()
        tightfit.fit(model, budget, outputs=["loss"], compile=compiled, cuda_graphs=case.cuda_graphs)
        replay, replays, peaks, errors, plans = torch.cuda.CUDAGraph.replay, 0, [], [], []

        def counted_replay(graph: torch.cuda.CUDAGraph) -> None:
            nonlocal replays
            replays += 1
            replay(graph)

        try:
            with mock.patch.object(torch.cuda.CUDAGraph, "replay", counted_replay):
                for step, reference in zip(steps, expected, strict=True):
                    model.zero_grad()
                    torch.cuda.reset_peak_memory_stats()
                    pooled = _idle_graph_bytes()
                    self._step(model, *step)
                    peaks.append(torch.cuda.max_memory_allocated() + pooled)
                    errors += _errors(model, reference)
                    plans.append(tightfit.plan_of(model))
        finally:
            tightfit.release(model)
            model.zero_grad()
        return Check(
            case,
            budget if isinstance(budget, int) else max(plan.budget for plan in plans),
            max(peaks),
            torch.tensor(errors).max().item(),  # Python's max can drop a NaN
            max(map(offloaded_bytes, plans)),
            replays,
            max(plan.floor for plan in plans),
            max(plan.unconstrained for plan in plans),
        )


def _errors(model: nn.Module, reference: list[Tensor]) -> list[float]:
    pairs = zip(gradients_of(model), reference, strict=True)
    return [distance([ours.cpu()], [theirs]) for ours, theirs in pairs]


def _idle_graph_bytes() -> int:
    """A replay works in its graph's pool, without the allocator counting that as allocated."""
    pooled = [each for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) != (0, 0)]
    return sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)

"""Plans the job on fake tensors."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightfit import _torch
from tightfit.cli.errors import CommandError, failing_as
from tightfit.cli.plan.job import Job
from tightfit.cli.plan.largest import largest_batch
from tightfit.cli.plan.models import build
from tightfit.device.progress import say
from tightfit.dry.run import DryRun, make_fake
from tightfit.dry.sharding import ImaginedShards
from tightfit.memory.budget import BudgetError
from tightfit.planner.outlook import Usage
from tightfit.planner.plan import Plan


@dataclass(frozen=True)
class Answer:
    """All that `tightfit plan` has found out about a job."""

    job: Job
    fits: bool
    plan: Plan  # the leanest, if none fits
    needed: int  # by that plan, or by the first step's forward if that is more
    at_peak: Usage
    largest_batch: int | None  # None: the budget is "min"
    largest_plan: Plan | None
    parameters: int
    trainable: int
    dtype: torch.dtype  # of most of the weights
    inputs: dict[str, tuple[int, ...]]
    outputs: tuple[str, ...] | None
    link_bytes_per_ns: float | None
    eager_regions: dict[str, str]


class _Trials:
    """Plans one job at several batch sizes."""

    def __init__(self, job: Job) -> None:
        self.job, self.workload = job, build(job, torch.device("meta"))
        model = self.workload.model
        mode = make_fake(model, job.machine.tensor_device)
        optimizer = job.optimizer_for(model)
        if job.ranks is not None:
            optimizer = ImaginedShards(optimizer, model, job.ranks, job.machine)
        options = replace(job.options, optimizer=optimizer, outputs=self.workload.outputs)
        self.run = DryRun(model, mode, options, job.machine)
        self.plans: dict[int, Plan] = {}

    def plan(self, size: int, leanest: bool = False) -> Plan | BudgetError:
        say("planning a batch of %d", size)
        with failing_as(f"cannot run {self.job.model} on a batch of {size}"), self.job.precision():
            try:
                return self.run.plan(lambda: self.workload.batch(size, self.job.length), leanest)
            except BudgetError as refusal:
                return refusal.with_traceback(None)  # which would keep the forward in flight
            except _torch.NEEDS_VALUES as error:
                raise CommandError(
                    f"the forward of {self.job.model} depends on the values in a tensor ({error}), "
                    "which only a real step has; use tightfit.plan_for"
                ) from error

    def __call__(self, size: int) -> tuple[bool, int]:
        found = self.plan(size)
        if isinstance(found, BudgetError):
            return False, found.needed
        self.plans[size] = found
        return True, found.floor


def answer_for(job: Job) -> Answer:
    trials, budget = _Trials(job), job.options.budget.nbytes
    result = trials(job.batch)
    plan = trials.plans.get(job.batch) or trials.plan(job.batch, leanest=True)
    assert isinstance(plan, Plan)
    regions = dict(trials.run.regions)
    usages = [sample.usage for sample in plan._outlook.timeline()]
    largest = None
    if budget is not None:
        say("it %s; looking for the largest batch", "fits" if result[0] else "does not fit")
        plan = replace(plan, budget=budget)
        # No batch is small enough if these alone do not fit, and trying costs a capture or two.
        lasting = max(usage.weights + usage.optimizer_state + usage.gradients for usage in usages)
        lasting = max(lasting, plan._outlook.step_bytes - plan._outlook.resident.other)
        largest = 0 if lasting > budget else largest_batch(trials, budget, job.batch, (result[0], plan.floor))
    weights = list(trials.workload.model.parameters())
    with torch.device("meta"):
        args, kwargs = trials.workload.batch(job.batch, job.length)
    named = {**{f"argument {position}": value for position, value in enumerate(args, 1)}, **kwargs}
    return Answer(
        job=job,
        fits=result[0],
        plan=plan,
        needed=max(plan.peak, result[1]),
        at_peak=max(usages, key=sum),
        largest_batch=largest,
        largest_plan=trials.plans.get(largest or 0),
        parameters=sum(weight.numel() for weight in weights),
        trainable=sum(weight.numel() for weight in weights if weight.requires_grad),
        dtype=max(weights, key=Tensor.numel).dtype,
        inputs={name: tuple(value.shape) for name, value in named.items() if isinstance(value, Tensor)},
        outputs=trials.workload.outputs,
        link_bytes_per_ns=plan._outlook.planner.chain.link_bytes_per_ns,
        eager_regions=regions,
    )

"""The arguments of `tightfit plan`, and the order of its work."""

import argparse
import contextlib
import gc
import logging
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tightfit import _torch
from tightfit.cli.errors import CommandError, failing_as
from tightfit.cli.plan.answer import answer_for
from tightfit.cli.plan.job import OPTIMIZERS, Job
from tightfit.cli.plan.steps import train
from tightfit.cli.plan.telling import as_json, as_text, headline, summary
from tightfit.device.backends import KINDS, backend_of, best_kind, is_host
from tightfit.dry.machine import Machine
from tightfit.memory.budget import Budget
from tightfit.memory.limits import DeviceLimit, HostLimit, Staged
from tightfit.report import page
from tightfit.runtime.options import Options

DOES_NOT_FIT = 3  # the exit status; 1 and 2 are mistakes
_DTYPES = ("float32", "bfloat16", "float16")


def add_to(commands: Any) -> None:
    parser = commands.add_parser("plan", help=plan.__doc__, description=plan.__doc__)
    parser.set_defaults(run=plan)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a folder with config.json, or module:factory")
    add("--batch", type=_count, default=1, metavar="N", help="on each rank (default: 1)")
    add("--length", type=_count, metavar="N", help="tokens in a sequence, or pixels along an image's side")
    add("--budget", metavar="SIZE", help="such as 20GiB, 80%% or min (default: what the device has free)")
    add(
        "--host-budget", metavar="SIZE", help="for offloading (default: as in fit; without a GPU, any amount)"
    )
    add("--device", choices=list(KINDS), help="cuda needs no GPU here (default: cuda if there is one)")
    add("--dtype", choices=_DTYPES, help="of the weights (default: the model's own)")
    add("--autocast", choices=_DTYPES[1:], help="run forward under torch.autocast")
    add("--optimizer", choices=list(OPTIMIZERS), default="adamw", help="default: adamw")
    add("--lora", type=_count, metavar="RANK", help="train only PEFT's LoRA adapters, on all linear layers")
    add("--ranks", type=_count, metavar="N", help="the optimizer comes from tightfit.shard, on N ranks")
    add("--offload", metavar="WHERE", help="host, none or a directory (default: host on cuda, none on cpu)")
    add("--outputs", nargs="+", metavar="FIELD", help="as in fit (default: loss, for a Hugging Face model)")
    add("--compile", action=argparse.BooleanOptionalAction, help="as in fit (default: on a GPU that is here)")
    add("--steps", type=_count, metavar="N", help="also train N steps on random data, and measure them")
    add("--json", action="store_true", help="print one JSON object")
    add("--report", type=Path, metavar="FILE", help="draw the plan: .html, .svg, .png or .pdf")


def plan(arguments: argparse.Namespace) -> int:
    """Say whether a training step fits a budget, and how, without weights or memory."""
    try:
        job = _job(arguments)
        if arguments.report is not None:
            page.check(arguments.report, "--report")
    except (ValueError, OSError, ImportError) as error:
        raise CommandError(str(error).replace("fit: ", "--")) from error
    if sys.stderr.isatty():
        logging.getLogger("tightfit").addHandler(logging.StreamHandler())
        logging.getLogger("tightfit").setLevel(logging.INFO)
    # The model's own prints must not spoil --json.
    with contextlib.redirect_stdout(sys.stderr), _without_torchs_tracebacks():
        answer = answer_for(job)
        gc.collect()
        measured = train(job, arguments.steps) if arguments.steps and answer.fits else None
    print(as_json(answer, measured) if arguments.json else as_text(answer, measured))
    if arguments.report is not None:
        with failing_as(f"cannot write {arguments.report}"):
            page.write(answer.plan, arguments.report, headline(answer), summary(answer, measured))
    return 0 if answer.fits else DOES_NOT_FIT


@contextlib.contextmanager
def _without_torchs_tracebacks() -> Iterator[None]:
    """Tracing logs each error in the model at length, before the model runs eagerly and raises it."""
    loggers = list(map(logging.getLogger, _torch.TRACING_LOGGERS))
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _job(arguments: argparse.Namespace) -> Job:
    machine = Machine.named(arguments.device or best_kind())
    backend, budget = backend_of(machine.device), Budget.parse(arguments.budget)
    host_budget = Budget.parse(arguments.host_budget, "host-budget")
    if machine.absent:
        if arguments.steps or arguments.compile:
            option = "--steps" if arguments.steps else "--compile"
            raise CommandError(f"{option} with --device cuda needs a GPU, and torch finds none here")
        if budget.nbytes is None and not budget.least:
            raise CommandError("there is no GPU here to take the budget from; give one, as in --budget 20GiB")
        if host_budget.share is not None:
            raise CommandError("--host-budget is for another machine; give a size, as in 32GiB")
    if arguments.steps and (arguments.ranks or 1) > 1:
        raise CommandError(f"--steps trains in one process, so it cannot measure --ranks {arguments.ranks}")
    if arguments.offload == "host" and is_host(machine.device):
        raise CommandError("--offload host is for --device cuda; on the CPU give a directory, or none")
    offload = {"host": None, "none": False}.get(arguments.offload, arguments.offload)
    if isinstance(offload, str) and not Path(offload).expanduser().is_dir():
        raise CommandError(f"--offload {offload} must be host, none or a directory that exists")
    options = Options.checked(None, None, None, offload, arguments.outputs, arguments.compile, False)
    pressed_bytes = None
    if not (budget.least or machine.absent):
        limit = DeviceLimit(backend)
        pressed_bytes = None if budget.given else limit.budget_bytes(budget, 0, pressed=True)
        budget = Budget(limit.budget_bytes(budget, 0))
    if not (machine.absent or backend.is_host):
        host_budget = Budget(HostLimit(host_budget).offload_bytes(Staged(), 0))
    dtype, autocast = (name and getattr(torch, name) for name in (arguments.dtype, arguments.autocast))
    return Job(
        model=arguments.model,
        batch=arguments.batch,
        length=arguments.length,
        machine=machine,
        dtype=dtype,
        autocast=autocast,
        optimizer=arguments.optimizer,
        lora=arguments.lora,
        ranks=arguments.ranks,
        options=replace(options, budget=budget, host_budget=host_budget),
        pressed_bytes=pressed_bytes,
    )


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)

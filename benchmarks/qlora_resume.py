"""Kills examples/qlora_trl.py's job with SIGKILL, resumes it, and compares it with TRL alone.

    MALLOC_MMAP_THRESHOLD_=65536 python benchmarks/qlora_resume.py

It takes the example's options but --output, and exits with 1 if a check fails.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "examples"))
sys.path.append(str(Path(__file__).parents[1] / "tools"))

import peft
import qlora_trl
import torch
import trl
from peak import peak_growth
from transformers import TrainerCallback

import tightfit
from tightfit.cli.__main__ import main as tightfit_command
from tightfit.device.sizes import parse_size

MiB = 1 << 20
CUDA = torch.cuda.is_available()
ALLOWANCE_BYTES = 0 if CUDA else 8 * MiB  # the resident set counts Python's own heap too
KILLED_IN_STEP = 4  # after the checkpoint of step 2, so step 3 is lost and trained again
TOLERANCE = 1e-4


def held_bytes(trainer: trl.SFTTrainer) -> int:
    """The weights with their scales, and the optimizer's state."""
    states = (value for state in trainer.optimizer.state.values() for value in state.values())
    tensors = [*trainer.model.state_dict().values(), *filter(torch.is_tensor, states)]
    return sum({each.data_ptr(): each.nbytes for each in tensors}.values())


def train(options: argparse.Namespace, run: str, folder: Path) -> None:
    """In a process of its own. It appends each step's loss and peak to a file."""
    options.output = str(folder / ("plain" if run == "plain" else "tightfit"))
    trainer = qlora_trl.trainer_for(options, trl.SFTTrainer if run == "plain" else qlora_trl.SFTTrainer)
    if run != "plain":
        tightfit.fit(trainer.model, options.budget)
    training_step = trainer.training_step

    def built():
        stats = None if run == "plain" else tightfit.stats_of(trainer.model)
        return stats and (stats.captures, stats.compiles, stats.plans)

    def measured(*arguments):
        losses, held, before = [], held_bytes(trainer), built()
        grown = peak_growth(lambda: losses.append(training_step(*arguments)), "cuda" if CUDA else "cpu")
        record = {"step": trainer.state.global_step + 1, "loss": losses[0].item(), "peak": held + grown}
        if run != "plain":
            record |= {"counted": tightfit.stats_of(trainer.model).steps, "settled": built() == before}
        with open(folder / f"{run}.jsonl", "a") as file:
            print(json.dumps(record), file=file)
        return losses[0]

    class Kill(TrainerCallback):
        """Between a backward and its update."""

        def on_pre_optimizer_step(self, args, state, control, **_):
            if run == "killed" and state.global_step + 1 == KILLED_IN_STEP:
                os.kill(os.getpid(), signal.SIGKILL)

    trainer.training_step = measured
    trainer.add_callback(Kill())
    trainer.train(tightfit.latest(options.output) if run == "resumed" else None)


def steps_of(options: argparse.Namespace, run: str, folder: Path) -> list[dict]:
    context = multiprocessing.get_context("spawn" if CUDA else "fork")
    process = context.Process(target=train, args=(options, run, folder))
    process.start()
    process.join()
    if process.exitcode != (-signal.SIGKILL if run == "killed" else 0):
        sys.exit(f"the {run} run ended with status {process.exitcode}")
    return [json.loads(line) for line in (folder / f"{run}.jsonl").read_text().splitlines()]


@torch.no_grad()
def logits_with(model: str, adapter: Path | None) -> torch.Tensor:
    base = qlora_trl.quantized(model)
    loaded = base if adapter is None else peft.PeftModel.from_pretrained(base, adapter)
    for module in loaded.modules():  # in evaluation, bitsandbytes rounds to bf16 on some CPUs
        module.training = not isinstance(module, torch.nn.Dropout)
    return loaded(torch.arange(32, device=base.device)[None]).logits


def main() -> int:
    parser = qlora_trl.arguments()
    parser.description = __doc__
    parser.set_defaults(steps=6)
    options = parser.parse_args()
    if options.steps <= KILLED_IN_STEP:
        parser.error(f"--steps must be more than {KILLED_IN_STEP}, the step in which the job is killed")
    budget = parse_size(options.budget, "--budget")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plain, killed, resumed = (steps_of(options, run, folder) for run in ("plain", "killed", "resumed"))
        last = f"checkpoint-{options.steps}"
        if tightfit_command(["checkpoint", "export", f"{folder}/tightfit/{last}", f"{folder}/adapter"]):
            return 1
        adapters = folder / "adapter", folder / "plain" / last, None
        ours, theirs, untrained = (logits_with(options.model, adapter) for adapter in adapters)

    print("run      step  loss      TRL alone  peak MiB  TRL alone")
    for run, steps in (("killed", killed), ("resumed", resumed)):
        for step in steps:
            alone = plain[step["step"] - 1]
            losses = f"{step['loss']:<10.6f}{alone['loss']:<10.6f}"
            peaks = f"{step['peak'] / MiB:9.1f}{alone['peak'] / MiB:11.1f}"
            print(f"{run:9}{step['step']:<6}{losses}{peaks}{'' if step['settled'] else '  while planning'}")
    error = max(abs(step["loss"] - plain[step["step"] - 1]["loss"]) for step in killed + resumed)
    # Capturing and planning grow Python's heap, which the resident set cannot tell from tensors.
    peak = max((step["peak"] for step in killed + resumed if CUDA or step["settled"]), default=float("nan"))
    apart = ((ours - theirs).norm() / (theirs - untrained).norm()).item()
    checks = {
        f"it resumed at step {resumed[0]['step']}": resumed[0]["step"] == KILLED_IN_STEP - 1,
        "every step was fitted": all(steps[-1]["counted"] == len(steps) for steps in (killed, resumed)),
        f"the losses differ by at most {error:.1e}": error <= TOLERANCE,
        f"the peak is {peak / MiB:.1f} MiB of {budget / MiB:.1f}": peak <= budget + ALLOWANCE_BYTES,
        f"the exported adapter's logits differ by {apart:.1e} of what training changed": apart <= 1e-2,
    }
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':7}{claim}")
    return not all(checks.values())


if __name__ == "__main__":
    sys.exit(main())

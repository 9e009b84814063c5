"""Fine-tune a causal language model within a memory budget.

    python examples/finetune.py
    torchrun --nproc-per-node 2 examples/finetune.py --checkpoints runs/a

With --checkpoints it saves as it goes, and the same command resumes after a kill, on any number of ranks.
With --compare it first trains the same steps in plain PyTorch, and fails if the losses then differ or
the budget is passed.
"""

import argparse
import gc
import os
import runpy
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import tightfit

peak_growth = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "peak.py"))["peak_growth"]
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CUDA = torch.cuda.is_available()
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if CUDA else "cpu")
# Rounding alone moves distilgpt2's first losses by 2e-4, and other dropout masks by 2e-2 or more.
# Training amplifies both, so compare short runs.
TOLERANCE = 2e-3
# The resident set counts Python's own heap too.
ALLOWANCE_BYTES = 0 if CUDA else 8 << 20


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder (%(default)s)")
    add("--text", type=Path, help="a UTF-8 file to train on (Python's own help topics)")
    add("--budget", default="1.6GiB", help='a size, a share such as "80%%", or "min" (%(default)s)')
    add("--host-budget", help="the most host memory to pin for offloading (half of what is free)")
    add("--steps", type=positive, default=8, help="(%(default)s)")
    add("--batch", type=positive, default=4, help="sequences a step, over all ranks (%(default)s)")
    add("--length", type=positive, default=256, help="tokens a sequence (%(default)s)")
    add("--learning-rate", type=float, default=1e-4, help="(%(default)s)")
    add("--compile", action=argparse.BooleanOptionalAction, help="use Inductor (only on a GPU, unless given)")
    add("--offload", type=Path, help="a directory for activations (pinned host memory on a GPU)")
    add("--checkpoints", type=Path, help="a folder to save in and resume from")
    add("--save-every", type=positive, default=5, help="steps between saves (%(default)s)")
    add("--compare", action="store_true", help="check losses and memory against plain PyTorch")
    options = parser.parse_args()
    if options.batch % RANKS:
        parser.error(f"--batch {options.batch} cannot be divided among {RANKS} ranks")
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1")
    return int(text)


def sequences(options: argparse.Namespace) -> torch.Tensor:
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    ids = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    count = len(ids) // options.length
    if not count:
        raise ValueError(f"the text has {len(ids)} tokens, fewer than --length {options.length}")
    return torch.tensor(ids[: count * options.length]).view(count, options.length)


def batch_for(step: int, data: torch.Tensor, size: int) -> torch.Tensor:
    """It depends on the step alone, so a resumed run sees the same data."""
    rows = torch.randint(len(data), (size,), generator=torch.Generator().manual_seed(step))
    return data[rows[RANK::RANKS]]


def pretrained(options: argparse.Namespace) -> torch.nn.Module:
    torch.manual_seed(RANK)
    # On a GPU, transformers would otherwise download kernels to replace some of the model's layers.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_kernels=False)
    return model.to(DEVICE).train()


def train(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    data: torch.Tensor,
    options: argparse.Namespace,
    saving: bool,
) -> tuple[dict[int, float], int]:
    """Returns the loss of each step, and the peak bytes of forward and backward."""
    generator = torch.cuda.default_generators[DEVICE.index] if CUDA else torch.default_generator
    state, done = {"model": model, "optimizer": optimizer, "random": generator}, 0
    if options.checkpoints and (path := tightfit.latest(options.checkpoints)):
        done = tightfit.load(path, state)["step"]
        say(f"resuming after step {done}")

    def gradients(step: int) -> float:
        ids = batch_for(step, data, options.batch).to(DEVICE)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss.item()

    losses, peak = {}, 0
    with tqdm(total=options.steps, initial=done, unit="step", disable=RANK > 0) as progress:
        for step in range(done + 1, options.steps + 1):
            if CUDA:
                torch.cuda.reset_peak_memory_stats()
            losses[step] = gradients(step)
            if CUDA:
                peak = max(peak, torch.cuda.max_memory_allocated())
            optimizer.step()
            optimizer.zero_grad()
            if saving and (step % options.save_every == 0 or step == options.steps):
                tightfit.save(options.checkpoints / f"step-{step}", {**state, "step": step})
                tightfit.prune(options.checkpoints, keep=2)
            progress.set_postfix(loss=f"{losses[step]:.3f}", refresh=False)
            progress.update()
    if losses and not CUDA:  # the kernel would count the compiler too, so it weighs one more step
        peak = held_bytes(model, optimizer) + peak_growth(lambda: gradients(0))
    return losses, peak


def held_bytes(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    if isinstance(optimizer, tightfit.ShardedOptimizer):
        held = optimizer.memory()
        return held.parameters + held.gradients + held.state
    weights = sum(weight.nbytes for weight in model.parameters())
    state = sum(tensor.nbytes for each in optimizer.state.values() for tensor in each.values())
    return weights + state + (weights if RANKS > 1 else 0)  # DDP's buckets


def train_plainly(data: torch.Tensor, options: argparse.Namespace) -> tuple[dict[int, float], int]:
    model = pretrained(options)
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
    if RANKS > 1:
        dist.init_process_group(dist.get_default_backend_for_device(DEVICE))
        model = torch.nn.parallel.DistributedDataParallel(model)
    return train(model, optimizer, data, options, saving=False)


def main(options: argparse.Namespace) -> None:
    if CUDA:
        torch.cuda.set_device(DEVICE)
    data = sequences(options)
    if options.compare:
        plain_losses, plain_peak = train_plainly(data, options)
        gc.collect()

    model = pretrained(options)
    optimizer = tightfit.shard(torch.optim.AdamW(model.parameters(), options.learning_rate), model)
    tightfit.fit(
        model,
        options.budget,
        optimizer=optimizer,
        outputs=["loss"],
        offload=options.offload,
        compile=options.compile,
        host_budget=options.host_budget,
    )
    losses, peak = train(model, optimizer, data, options, saving=bool(options.checkpoints))
    if not losses:
        return

    plan, first, last = tightfit.plan_of(model), min(losses), max(losses)
    offloaded = sum(segment.offloaded_bytes for segment in plan.segments)
    say(f"\n{plan}\n\nloss {losses[first]:.3f} at step {first}, {losses[last]:.3f} at step {last}")
    say(f"measured peak {peak / 2**30:.3f} GiB, budget {plan.budget / 2**30:.3f} GiB")
    say(f"offloaded {offloaded / 2**20:.1f} MiB a step")
    if options.compare:
        say(f"plain PyTorch {plain_peak / 2**30:.3f} GiB")
        compare(losses, plain_losses)
        if peak > plan.budget + ALLOWANCE_BYTES:
            sys.exit(f"error: the peak of {peak} bytes is above the budget of {plan.budget}")


def compare(losses: dict[int, float], plain: dict[int, float]) -> None:
    say("\nstep  tightfit     plain")
    for step, loss in losses.items():
        say(f"{step:4}{loss:10.6f}{plain[step]:10.6f}")
    # torch's max passes a NaN on, where Python's can drop it.
    largest = torch.tensor([loss - plain[step] for step, loss in losses.items()]).abs().max().item()
    say(f"largest difference {largest:.1e}, tolerance {TOLERANCE:.0e}")
    if not largest <= TOLERANCE:
        sys.exit(f"error: the losses differ from plain PyTorch's by {largest:.1e}")


def say(text: str) -> None:
    if RANK == 0:
        print(text, flush=True)


if __name__ == "__main__":
    parsed = arguments()
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ and not CUDA:
        # The kernel can only see a tensor go if malloc hands its memory back.
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"})
    try:
        main(parsed)
    except (OSError, ValueError, torch.OutOfMemoryError, tightfit.CheckpointError) as error:
        sys.exit(f"error: {error}")
    if dist.is_initialized():
        dist.destroy_process_group()

"""Fine-tune a causal language model within a memory budget.

    python examples/finetune.py
    torchrun --nproc-per-node 2 examples/finetune.py --checkpoints runs/a

With --checkpoints it saves as it goes, and the same command resumes after a kill, on any number of ranks.
"""

import argparse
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


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder (%(default)s)")
    add("--text", type=Path, help="a UTF-8 file to train on (Python's own help topics)")
    add("--budget", default="1.6GiB", help='a size, a share such as "80%%", or "min" (%(default)s)')
    add("--steps", type=positive, default=8, help="(%(default)s)")
    add("--batch", type=positive, default=4, help="sequences a step, over all ranks (%(default)s)")
    add("--length", type=positive, default=256, help="tokens a sequence (%(default)s)")
    add("--learning-rate", type=float, default=1e-4, help="(%(default)s)")
    add("--compile", action=argparse.BooleanOptionalAction, help="use Inductor (on a GPU only)")
    add("--offload", type=Path, help="a directory for activations")
    add("--checkpoints", type=Path, help="a folder to save in and resume from")
    add("--save-every", type=positive, default=5, help="steps between saves (%(default)s)")
    add("--compare", action="store_true", help="end by measuring a plain PyTorch step too")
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


def train(options: argparse.Namespace) -> None:
    cuda = torch.cuda.is_available()
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if cuda else "cpu"
    torch.manual_seed(RANK)
    data = sequences(options).to(device)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).train()

    optimizer = tightfit.shard(torch.optim.AdamW(model.parameters(), options.learning_rate), model)
    tightfit.fit(
        model,
        options.budget,
        optimizer=optimizer,
        outputs=["loss"],
        offload=options.offload,
        compile=options.compile,
    )

    generator = torch.cuda.default_generators[data.device.index] if cuda else torch.default_generator
    state, done = {"model": model, "optimizer": optimizer, "random": generator}, 0
    if options.checkpoints and (path := tightfit.latest(options.checkpoints)):
        done = tightfit.load(path, state)["step"]
        say(f"resuming after step {done}")

    def gradients(step: int) -> float:
        ids = batch_for(step, data, options.batch)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss.item()

    losses = []
    with tqdm(total=options.steps, initial=done, unit="step", disable=RANK > 0) as progress:
        for step in range(done + 1, options.steps + 1):
            losses.append(gradients(step))
            optimizer.step()
            optimizer.zero_grad()
            if options.checkpoints and (step % options.save_every == 0 or step == options.steps):
                tightfit.save(options.checkpoints / f"step-{step}", {**state, "step": step})
                tightfit.prune(options.checkpoints, keep=2)
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            progress.update()

    def peak() -> float:
        """Of one more forward and backward, in GiB, as the kernel or the CUDA allocator sees it."""
        held = optimizer.memory()
        resident = (
            torch.cuda.memory_allocated(device) if cuda else held.parameters + held.gradients + held.state
        )
        growth = peak_growth(lambda: gradients(0), device)
        optimizer.zero_grad()
        return (resident + growth) / 2**30

    if losses:
        measured, plan = peak(), tightfit.plan_of(model)
        say(f"\n{plan}\n\nloss {losses[0]:.3f} at step {done + 1}, {losses[-1]:.3f} at step {options.steps}")
        say(f"measured peak {measured:.2f} GiB, budget {plan.budget / 2**30:.2f} GiB")
        if options.compare:
            tightfit.release(model)
            say(f"plain PyTorch {peak():.2f} GiB")


def say(text: str) -> None:
    if RANK == 0:
        print(text, flush=True)


if __name__ == "__main__":
    parsed = arguments()
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ and not torch.cuda.is_available():
        # The kernel can only see a tensor go if malloc hands its memory back.
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"})
    try:
        train(parsed)
    except (OSError, ValueError, tightfit.BudgetError, tightfit.CheckpointError) as error:
        sys.exit(f"error: {error}")
    if dist.is_initialized():
        dist.destroy_process_group()

"""Train a diffusion model from diffusers within a memory budget, and then the same steps in plain PyTorch.

    python examples/diffusion.py

A UNet learns to take the noise out of pictures of stripes, so nothing is downloaded.
It fails if the two runs' losses differ or the budget is passed.
"""

import argparse
import os
import runpy
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel

import tightfit

peak_growth = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "peak.py"))["peak_growth"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MiB = 1 << 20
# The resident set counts Python's own heap too.
ALLOWANCE_BYTES = 8 * MiB if DEVICE == "cpu" else 0


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--budget", default="160MiB", help='a size, a share such as "80%%", or "min" (%(default)s)')
    add("--steps", type=int, default=5, help="(%(default)s)")
    add("--batch", type=int, default=8, help="pictures a step (%(default)s)")
    add("--side", type=int, default=64, help="of a picture, in pixels (%(default)s)")
    add("--widths", type=int, nargs="+", default=[32, 64, 64], help="of the UNet's stages (%(default)s)")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, since the first step's peak includes capturing the model")
    return options


def stripes(count: int, side: int) -> torch.Tensor:
    across, down, phase = torch.randn(3, count, 3, 1, 1, device=DEVICE)
    places = torch.linspace(0, 10, side, device=DEVICE)
    return torch.sin(across * places + down * places[:, None] + phase)


def train(options: argparse.Namespace, budget: str | None) -> tuple[UNet2DModel, list[float], int]:
    """Returns the model, its losses, and the last step's measured peak in bytes."""
    torch.manual_seed(0)
    model = UNet2DModel(
        block_out_channels=options.widths,
        down_block_types=["DownBlock2D"] * len(options.widths),
        up_block_types=["UpBlock2D"] * len(options.widths),
        layers_per_block=1,
        norm_num_groups=8,
    ).to(DEVICE)
    scheduler, optimizer, losses = DDPMScheduler(), torch.optim.AdamW(model.parameters(), 1e-4), []
    if budget is not None:
        tightfit.fit(model, budget, optimizer=optimizer)  # the only line that plain PyTorch lacks

    def forward_and_backward() -> None:
        pictures = stripes(options.batch, options.side)
        noise = torch.randn_like(pictures)
        timesteps = torch.randint(len(scheduler), (options.batch,), device=DEVICE)
        loss = F.mse_loss(model(scheduler.add_noise(pictures, noise, timesteps), timesteps).sample, noise)
        loss.backward()
        losses.append(loss.item())

    for _ in range(options.steps):
        growth = peak_growth(forward_and_backward, DEVICE)
        optimizer.step()
        optimizer.zero_grad()
    state = [value for kept in optimizer.state.values() for value in kept.values()]
    return model, losses, growth + sum(tensor.nbytes for tensor in [*model.parameters(), *state])


def main() -> None:
    options = arguments()
    if DEVICE == "cpu" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        # The peak can be measured only with a malloc that hands each freed tensor back to the kernel.
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"})
    model, losses, peak = train(options, options.budget)
    print(f"tightfit:      peak {peak / MiB:6.1f} MiB, losses", *(f"{loss:.4f}" for loss in losses))
    _, plain_losses, plain_peak = train(options, None)
    print(
        f"plain PyTorch: peak {plain_peak / MiB:6.1f} MiB, losses", *(f"{loss:.4f}" for loss in plain_losses)
    )
    if not torch.allclose(torch.tensor(losses), torch.tensor(plain_losses), rtol=1e-3):
        sys.exit("the losses differ")
    if peak > (budget := tightfit.plan_of(model).budget) + ALLOWANCE_BYTES:
        sys.exit(f"the peak is above the budget of {budget / MiB:.1f} MiB")


if __name__ == "__main__":
    main()

"""How low offload and tiling take the peak.

python benchmarks/floor.py depth
python benchmarks/floor.py finetune [--model NAME] [--budget SIZE]
"""

import argparse
import tempfile

import measure
import torch
import workloads
from measure import DEVICE, MiB

import tightfit


def depth(options):
    """The least budget at two depths. The last column leaves out the gradients, which grow with depth."""
    print("layers  weights MiB  peak above them  with gradients already there")
    for layers in (12, 48):
        workload = workloads.llama(DEVICE, num_hidden_layers=layers)
        model, (batch,) = workload.model, workload.batches
        with tempfile.TemporaryDirectory() as folder:
            tightfit.fit(model, "min", outputs=["loss"], offload=folder if DEVICE.type == "cpu" else None)

            def growth(model=model, batch=batch):
                return measure.growth_bytes(lambda: model(**batch).loss.backward()) / MiB

            for _ in range(2):
                model.zero_grad()
                fresh = growth()
            accumulating = [growth() for _ in range(2)][-1]
            model.zero_grad()
        print(f"{layers:6}{measure.held_bytes(model) / MiB:13.1f}{fresh:17.1f}{accumulating:30.1f}")


def finetune(options):
    """A full fine-tune with AdamW on 4x512 tokens in fp32, and then the same steps in plain PyTorch."""
    for fitted in (True, False):
        model = workloads.hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        optimizer = torch.optim.AdamW(model.to(DEVICE).train().parameters(), 1e-4)
        if fitted:
            optimizer = tightfit.shard(optimizer, model)
            tightfit.fit(model, options.budget, optimizer=optimizer, outputs=["loss"])
        torch.manual_seed(0)
        batch, losses = workloads.tokens(model, 4, 512), []

        def step(model=model, optimizer=optimizer, batch=batch, losses=losses):
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(f"{loss.item():.5f}")

        for _ in range(2):
            step()
        state = [value for kept in optimizer.state.values() for value in kept.values()]
        peak = measure.held_bytes(model, *state) + measure.growth_bytes(step)
        print(f"{'tightfit' if fitted else 'plain PyTorch'}: peak {peak / 2**30:.3f} GiB, losses", *losses)
        del model, optimizer, step, state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["depth", "finetune"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="2.6GiB")
    parsed = parser.parse_args()
    measure.start_weighing()
    {"depth": depth, "finetune": finetune}[parsed.part](parsed)

"""Time a step of `tightfit.shard` beside DDP, ZeroRedundancyOptimizer and FSDP2, then weigh its memory.

    python benchmarks/sharding.py

Contenders take turns, one step each, so that a noisy machine slows them all alike. They train on the same
batches, and the run fails unless they end with the same loss.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import tightfit

sys.path.insert(0, str(Path(__file__).parents[1] / "tools"))
from peak import peak_growth

VOCABULARY = 8192
BATCH = (2, 64)


def ddp(model):
    return DistributedDataParallel(model), torch.optim.AdamW(model.parameters())


def zero_redundancy(model, **options):
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    return DistributedDataParallel(model, **options), optimizer


def fsdp2(model):
    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters())


def sharded(model, **options):
    return model, tightfit.shard(torch.optim.AdamW(model.parameters()), model, **options)


PEER = "DDP with ZeroRedundancyOptimizer"
CONTENDERS = {
    "DDP": ddp,
    PEER: zero_redundancy,
    "the same, gradient_as_bucket_view=True": partial(zero_redundancy, gradient_as_bucket_view=True),
    "FSDP2": fsdp2,
    "shard": sharded,
    'shard, layout="whole"': partial(sharded, layout="whole"),
    "shard, stage=1": partial(sharded, stage=1),
}


def build(device, layers=6):
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=8,
        use_cache=False,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config).to(device)


def train(model, optimizer, step, device):
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    tokens = torch.randint(VOCABULARY, BATCH, generator=generator).to(device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def worst_rank(value, device):
    tensor = torch.tensor(float(value), dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def time_steps(rounds, device, warm_up=2):
    trainers = {name: wrap(build(device)) for name, wrap in CONTENDERS.items()}
    names = list(trainers)
    seconds, losses = {name: [] for name in names}, {}
    for step in range(warm_up + rounds):
        first = step % len(names)
        for name in names[first:] + names[:first]:
            worst_rank(0, device)
            start = time.perf_counter()
            losses[name] = train(*trainers[name], step, device)
            seconds[name].append(worst_rank(time.perf_counter() - start, device))
    if max(losses.values()) - min(losses.values()) > 1e-2:
        raise RuntimeError(f"the contenders did not train alike: their last losses are {losses}")

    def ratio(name, other):
        pairs = zip(seconds[name][warm_up:], seconds[other][warm_up:], strict=True)
        return statistics.median(ours / theirs for ours, theirs in pairs)

    yield "| | Step, ms | Over ZeroRedundancyOptimizer's | FSDP2's over it |\n|---|--:|--:|--:|"
    for name in names:
        milliseconds = 1000 * statistics.median(seconds[name][warm_up:])
        yield f"| {name} | {milliseconds:.0f} | {ratio(name, PEER):.2f} | {ratio('FSDP2', name):.2f} |"


def weigh(device):
    def run(wrap, model, steps):
        trainer = wrap(model)
        for step in range(steps):
            train(*trainer, step, device)
        return trainer[1]

    yield "| | Peak above the weights, MiB a rank |\n|---|--:|"
    for name, wrap in CONTENDERS.items():
        run(wrap, build(device, layers=1), steps=1)  # so that imports and thread pools are not counted
        peak = peak_growth(partial(run, wrap, build(device), steps=3), device.type)
        yield f"| {name} | {worst_rank(peak, device) / 2**20:.0f} |"
    memory = run(sharded, build(device), steps=1).memory()
    fraction = worst_rank(memory.state / (2 * memory.parameters), device)
    yield f"\nThe fullest rank of shard holds {fraction:.3%} of AdamW's two moments."


def measure(arguments):
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = torch.device(arguments.device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    lines = list(weigh(device) if arguments.only == "memory" else time_steps(arguments.rounds, device))
    if dist.get_rank() == 0:
        millions = build("meta").num_parameters() / 1e6
        ranks = f"{dist.get_world_size()} {dist.get_backend()} ranks"
        print(f"{millions:.0f}M parameters, {ranks}, torch {torch.__version__}\n", *lines, "", sep="\n")
    dist.destroy_process_group()


def launch(arguments):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={arguments.ranks}",
    ]
    # The witness's allocator setting is slow, so time and memory each get processes of their own.
    for part, settings in {"time": {}, "memory": {"MALLOC_MMAP_THRESHOLD_": "65536"}}.items():
        if arguments.only in (None, part):
            options = [f"--only={part}", f"--device={arguments.device}", f"--rounds={arguments.rounds}"]
            env = {"OMP_NUM_THREADS": "1", **os.environ, **settings}
            subprocess.run([*torchrun, __file__, *options], env=env, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21, help="timed steps of each contender")
    parser.add_argument("--only", choices=["time", "memory"])
    (measure if "RANK" in os.environ else launch)(parser.parse_args())


if __name__ == "__main__":
    main()

"""Time a step of `tightfit.shard` beside DDP, ZeroRedundancyOptimizer and FSDP2, or weigh its memory.

    torchrun --standalone --nproc-per-node 2 benchmarks/sharding.py
    MALLOC_MMAP_THRESHOLD_=65536 torchrun --standalone --nproc-per-node 2 benchmarks/sharding.py --memory

Contenders take turns, one step each, so that a noisy machine slows them all alike. They train on the same
batches, and the run fails unless they end with the same loss.
"""

import argparse
import gc
import os
import statistics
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

CONFIG = LlamaConfig(
    vocab_size=8192,
    hidden_size=512,
    intermediate_size=1536,
    num_hidden_layers=6,
    num_attention_heads=8,
    use_cache=False,
)
BATCH = (2, 64)


def ddp(model):
    return DistributedDataParallel(model), torch.optim.AdamW(model.parameters())


def zero_redundancy(model):
    return DistributedDataParallel(model), ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)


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
    "FSDP2": fsdp2,
    "shard": sharded,
    'shard, layout="whole"': partial(sharded, layout="whole"),
    "shard, stage=1": partial(sharded, stage=1),
}


def build(device):
    torch.manual_seed(0)
    return LlamaForCausalLM(CONFIG).to(device)


def train(model, optimizer, step, device):
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    tokens = torch.randint(CONFIG.vocab_size, BATCH, generator=generator).to(device)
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
    def three_steps(wrap, model):
        trainer = wrap(model)
        for step in range(3):
            train(*trainer, step, device)

    yield "| | Peak above the weights, MiB a rank |\n|---|--:|"
    for name, wrap in CONTENDERS.items():
        three_steps(wrap, build(device))  # so that imports and thread pools are not counted
        gc.collect()
        peak = peak_growth(partial(three_steps, wrap, build(device)), device.type)
        yield f"| {name} | {worst_rank(peak, device) / 2**20:.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=24, help="timed steps of each contender")
    parser.add_argument("--memory", action="store_true", help="measure peak memory instead of time")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = torch.device(arguments.device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    lines = list(weigh(device) if arguments.memory else time_steps(arguments.rounds, device))
    if dist.get_rank() == 0:
        millions = build("meta").num_parameters() / 1e6
        print(f"{millions:.0f}M parameters, {dist.get_world_size()} {dist.get_backend()} ranks\n")
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

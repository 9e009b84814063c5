"""Long runs for a GPU. On CPU they rehearse with a small model.

python benchmarks/large.py capped [--cap 8GiB]
python benchmarks/large.py eight-billion [--cap 40GiB]
"""

import argparse
from functools import partial

import measure
import torch
import workloads
from measure import DEVICE

import tightfit
from tightfit.device.sizes import format_size, parse_size

ON_GPU = DEVICE.type == "cuda"


def capped(cap):
    """200 steps of changing lengths under budget=None, in a process whose allocator is capped."""
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    model = tightfit.fit(workloads.llama(DEVICE).model, outputs=["loss"])
    lengths = workloads.long_tailed(200, 4096) if ON_GPU else workloads.long_tailed(20, 64)
    for length in lengths[::-1]:
        model(**workloads.tokens(model, 4, length)).loss.backward()
        model.zero_grad()
    print(f"{len(lengths)} steps, and none ran out of memory")
    if ON_GPU:
        print(f"most reserved: {format_size(torch.cuda.max_memory_reserved())} of {format_size(cap)}")


def eight_billion(cap):
    """Llama-3-8B's shape, fully fine-tuned in bf16 with AdamW's state in host memory."""
    shape = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
    changes = {**shape, "tie_word_embeddings": False} if ON_GPU else {"num_hidden_layers": 2}
    model, length = workloads.llama(DEVICE, **changes).model, 16384 if ON_GPU else 512
    optimizer = tightfit.shard(torch.optim.AdamW(model.parameters(), 1e-5), model, state_device="cpu")
    tightfit.fit(model, cap, optimizer=optimizer, outputs=["loss"])

    def step(batch):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    work = partial(step, workloads.tokens(model, 1, length))
    work()
    seconds = measure.median_seconds({"step": work}, 3)["step"]
    peak = measure.held_bytes(model) + measure.growth_bytes(work) if ON_GPU else tightfit.plan_of(model).peak
    print(f"{length} tokens: {length / seconds:.0f} a second, peak {format_size(peak)}")
    stride = length // 2
    try:
        while True:
            step(workloads.tokens(model, 1, length + stride))
            length += stride
    except (tightfit.BudgetError, MemoryError) as error:
        print(f"the longest that ran has {length} tokens; with {stride} more, {error}")


if __name__ == "__main__":
    parts = {"capped": (capped, "8GiB"), "eight-billion": (eight_billion, "40GiB" if ON_GPU else "160MiB")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--cap")
    options = parser.parse_args()
    part, default = parts[options.part]
    part(parse_size(options.cap or default, "--cap"))

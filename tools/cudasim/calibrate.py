"""Compares the simulated H200 with measurements of a real one, on a model of Llama-3.2-1B's shape.

    CUDASIM_CARD=h200 tools/cudasim/run -m cudasim.calibrate [ROW...]

A step is forward and backward of 4x4096 tokens in bf16, with no optimizer.
"""

import gc
import resource
import sys
import time
from dataclasses import dataclass

import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import cudasim


@dataclass(frozen=True)
class Row:
    """Measured on an H200, with torch 2.11 and transformers 5.17."""

    checkpointing: bool
    compile: bool
    peak_gib: float
    milliseconds: float


ROWS = {
    "eager": Row(False, False, 52.63, 334),
    "checkpointing": Row(True, False, 27.10, 405),
    "compile": Row(False, True, 25.29, 245),
}


def llama() -> torch.nn.Module:
    # Traced SDPA builds a dense mask, which the measured rows lack. Under another name it builds none.
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    config = transformers.LlamaConfig(
        attn_implementation="unmasked",
        num_hidden_layers=16,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def compare(name: str, row: Row) -> None:
    model = llama()
    if row.checkpointing:
        apply_activation_checkpointing(model, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
    ids = torch.randint(128256, (4, 4096), device="cuda")

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, labels=ids).loss

    forward = torch.compile(loss_of) if row.compile else loss_of
    for _ in range(2):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        cudasim.reset_clock()
        began = time.perf_counter()
        forward(ids).backward()
        wall_seconds = time.perf_counter() - began
    milliseconds, peak_gib = 1e3 * cudasim.clock().elapsed, torch.cuda.max_memory_allocated() / 2**30
    print(
        f"{name}: {milliseconds:.1f} simulated ms against {row.milliseconds} "
        f"({milliseconds / row.milliseconds - 1:+.1%}), {peak_gib:.2f} GiB against {row.peak_gib:.2f}; "
        f"the step took {wall_seconds:.2f} s to simulate"
    )


def main() -> None:
    names = sys.argv[1:] or list(ROWS)
    if unknown := set(names) - ROWS.keys():
        sys.exit(f"no such row: {', '.join(unknown)}; there are {', '.join(ROWS)}")
    if not cudasim.active() or "H200" not in torch.cuda.get_device_name():
        sys.exit("run this as: CUDASIM_CARD=h200 tools/cudasim/run -m cudasim.calibrate")
    with cudasim.skipping_values(1 << 16):
        for name in names:
            compare(name, ROWS[name])
            torch.compiler.reset()
            gc.collect()
    print(f"host memory: at most {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()

"""Train a LoRA adapter on 4-bit weights with TRL's SFTTrainer, within a memory budget.

    pip install peft bitsandbytes trl
    python examples/qlora_trl.py --budget 520MiB

The same command resumes after a kill. The adapter is written to the output folder.
"""

import argparse
from pydoc_data.topics import topics

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import tightfit
from tightfit.integrations.huggingface import Trainer


class SFTTrainer(Trainer, trl.SFTTrainer):
    """TRL's trainer, with a sharded optimizer and checkpoints that survive a kill."""


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or folder")
    add("--budget", default="520MiB", help='a size, a share such as "80%%", or "min" (%(default)s)')
    add("--output", default="runs/qlora", help="the folder to save in and resume from (%(default)s)")
    add("--steps", type=int, default=8, help="(%(default)s)")
    add("--length", type=int, default=128, help="tokens a sequence (%(default)s)")
    return parser


def quantized(name: str) -> torch.nn.Module:
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4, dtype=torch.float32)


def trainer_for(options: argparse.Namespace, kind: type[trl.SFTTrainer] = SFTTrainer) -> trl.SFTTrainer:
    settings = trl.SFTConfig(
        options.output,
        max_steps=options.steps,
        max_length=options.length,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        logging_steps=1,
        save_steps=2,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
    )
    texts = [text for text in topics.values() if len(text) > 4000]  # Python's own help
    model = quantized(options.model)
    torch.manual_seed(0)  # for the adapter's first weights
    return kind(
        model=model,
        args=settings,
        train_dataset=Dataset.from_dict({"text": texts}),
        peft_config=LoraConfig(r=8, target_modules="all-linear", lora_dropout=0.05, task_type="CAUSAL_LM"),
    )


if __name__ == "__main__":
    options = arguments().parse_args()
    trainer = trainer_for(options)
    tightfit.fit(trainer.model, options.budget)
    trainer.train(resume_from_checkpoint=tightfit.latest(options.output))
    trainer.save_model()

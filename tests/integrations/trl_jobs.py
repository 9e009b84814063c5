"""Tiny jobs for TRL's trainers, and tiny quantized models."""

import os
import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers as hf
from integrations.jobs import launched

trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))

VOCABULARY = 64


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    names = ["<pad>", "</s>", "the", "a", "of", *map(str, range(VOCABULARY - 5))]
    core = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def pretrained(folder, vocabulary=VOCABULARY):
    """TRL builds a reference model from the folder that the model came from."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=vocabulary, pad_token_id=0, eos_token_id=1, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def model_from(folder, quantization=None):
    options = {}
    if quantization == "nf4":
        pytest.importorskip("bitsandbytes")
        options["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    elif quantization == "int8":
        int8 = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig()
        options["quantization_config"] = hf.TorchAoConfig(int8)
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def lora(**changes):
    return peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", **changes)


def _rows(*columns):
    draw = random.Random(0)

    def words():
        return "".join(f" {draw.randrange(VOCABULARY - 5)}" for _ in range(6))

    return datasets.Dataset.from_list([{name: words() for name in columns} for _ in range(16)])


def _sum_of_tokens(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


_COLUMNS = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}
_GRPO = {
    "num_generations": 2,
    "max_completion_length": 4,
    "generation_kwargs": {"min_new_tokens": 4},  # one length spares a fitted model its second capture
    "beta": 0.1,
}


def trainer_for(method, folder, model, kind=None, own=None, **changes):
    settings = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **(_GRPO if method == "GRPO" else {}),
    }
    return (kind or getattr(trl, f"{method}Trainer"))(
        model=model,
        args=getattr(trl, f"{method}Config")(str(folder), **settings | changes),
        train_dataset=_rows(*_COLUMNS[method]),
        processing_class=tokenizer(),
        **({"reward_funcs": _sum_of_tokens} if method == "GRPO" else {}),
        **(own or {}),
    )


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@contextmanager
def offline():
    """TRL sends no usage report where CI is set."""
    with launched(), mock.patch.dict(os.environ, CI="1"):
        yield

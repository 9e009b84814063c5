import pytest
import torch
import transformers as hf
from cli import factories

import tightfit
from tightfit.cli.plan.job import Job
from tightfit.cli.plan.models import build
from tightfit.dry.machine import Machine
from tightfit.dry.twins import make_fake
from tightfit.memory.census import census
from tightfit.runtime.options import Options

bnb = pytest.importorskip("bitsandbytes")
CPU = torch.device("cpu")
JOB = ("--budget", "min", "--device", "cpu", "--json")
SIZES = {**factories.LLAMA, "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 512}


def quantization(name):
    if name == "torchao":
        return hf.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    if name == "int8":
        return hf.BitsAndBytesConfig(load_in_8bit=True)
    double = name.endswith("double")
    return hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=name[:3], bnb_4bit_use_double_quant=double
    )


def weight_bytes(model):
    return census(CPU, [*model.parameters(), *model.buffers()], [], [], (), ()).weights


def stored_bytes(model):
    """By the format in which each library saves a model, apart from tightfit's own way to find scales."""
    tensors = [*model.buffers(), *(t for name, t in model.state_dict().items() if "quant_state" not in name)]
    parts = [[t.qdata, t.scale, t.zero_point] if hasattr(t, "qdata") else [t] for t in tensors]
    return sum({part.data_ptr(): part.nbytes for each in parts for part in each if part is not None}.values())


@pytest.mark.parametrize("name", ["nf4", "fp4 double", "int8", "torchao"])
def test_weights_take_the_bytes_of_a_loaded_model(tmp_path, name):
    config = hf.LlamaConfig(**SIZES, tie_word_embeddings=name != "nf4", attention_bias=True)
    hf.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    loaded = hf.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=quantization(name))
    loaded.config.save_pretrained(tmp_path / "quantized")
    options = Options.checked("min", None, None, None, None, None, False)
    job = Job(
        str(tmp_path / "quantized"), 1, 8, Machine.named("cpu"), None, None, "sgd", None, None, options, None
    )
    fake, random = (build(job, torch.device(device)).model for device in ("meta", "cpu"))
    make_fake(fake, CPU)
    assert weight_bytes(fake) == weight_bytes(random) == weight_bytes(loaded)
    assert weight_bytes(loaded) == pytest.approx(stored_bytes(loaded), abs=7 * 4)  # a scalar for each layer


def test_a_factorys_layers_are_quantized_and_its_steps_are_foretold(plan):
    pytest.importorskip("peft")
    answer = plan("four_bit", "--batch", 256, *JOB, "--lora", 2, "--steps", 1)
    count = 256 * 512
    assert answer["quantized"] == {"bitsandbytes nf4 with double quantization": count}
    assert 0.51 * count < answer["memory"]["weights"] - 4 * (answer["parameters"] - count) < 0.53 * count
    assert answer["plan"]["peak"] / 2 < answer["measured"]["peak_bytes"] <= answer["plan"]["peak"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")
def test_a_quantized_model_larger_than_the_machine_is_planned_for_an_absent_gpu(plan, tmp_path):
    config = hf.LlamaConfig(**{**SIZES, "intermediate_size": 1 << 32}, dtype="bfloat16")
    config.quantization_config = quantization("nf4")
    config.save_pretrained(tmp_path)
    answer = plan(tmp_path, "--length", 8, "--budget", "min", "--device", "cuda", "--json")
    assert answer["memory"]["weights"] == pytest.approx((1 / 2 + 4 / 64) * 3 * 64 * 2**32, rel=1e-5)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"quant_method": "gptq", "bits": 4}, "is quantized with gptq"),
        ({"bits": 4}, "does not name"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf3"}, "with bitsandbytes"),
    ],
)
def test_what_cannot_be_sized_is_refused_by_name(plan, tmp_path, given, reason):
    hf.LlamaConfig(**SIZES, quantization_config=given).save_pretrained(tmp_path)
    printed = plan(tmp_path, "--length", 8, *JOB[:-1], status=1)
    assert not printed.out and printed.err.count("\n") == 1 and reason in printed.err


def state_bytes(optimizer):
    tensors = [t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t)]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def step(model, optimizer):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()


def test_adamw8bit_is_planned_at_its_real_size(plan):
    model = factories.stack()  # its biases are too small for 8 bits
    step(model, optimizer := bnb.optim.AdamW8bit(model.parameters()))
    answer = plan("stack", *JOB, "--optimizer", "adamw8bit")
    assert answer["memory"]["optimizer_state"] == state_bytes(optimizer)
    sharded = plan("huge", *JOB, "--optimizer", "adamw8bit", "--ranks", 2)
    assert sharded["memory"]["optimizer_state"] == pytest.approx(
        (1 + 4 / 256) * sharded["parameters"], rel=1e-3
    )


@pytest.mark.parametrize("name", ["AdamW8bit", "Lion8bit", "AdEMAMix8bit", "AdamW32bit"])
def test_the_state_is_foreseen_and_then_counted(name, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Embedding(100, 70), torch.nn.Linear(70, 70)).bfloat16()
    manager = bnb.optim.GlobalOptimManager.get_instance()
    for table, empty in [("module_weight_config_triple", []), ("pid2config", {}), ("index2config", {})]:
        monkeypatch.setattr(manager, table, empty)
    manager.register_module_override(model[0], "weight", {"optim_bits": 32})  # as transformers' Trainer does
    optimizer, weights = getattr(bnb.optim, name)(model.parameters()), list(model.parameters())
    before = census(CPU, weights, [], [optimizer], (), ())
    step(model, optimizer)
    after = census(CPU, weights, [], [optimizer], (), ())
    assert before.foreseen == after.optimizer_state == state_bytes(optimizer) and not after.foreseen


def test_fit_foresees_an_optimizer_that_it_was_not_given():
    model = tightfit.fit(factories.stack(1), "1GiB")
    optimizer = bnb.optim.AdamW8bit(model.parameters())
    foreseen = tightfit.plan_for(model, torch.randn(2, factories.WIDTH))._outlook.resident.optimizer_state
    step(model, optimizer)
    assert foreseen == state_bytes(optimizer)

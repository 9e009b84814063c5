"""Models of text, from transformers and sentence-transformers."""

import tempfile

import torch

from zoo_models.entry import (
    BATCH,
    HEAD,
    HEADS,
    LAYERS,
    LENGTH,
    SPECIAL_TOKENS,
    VOCABULARY,
    WIDTH,
    Job,
    decoder,
    entry,
    stack,
    token_ids,
    with_own_loss,
)


def _language_model(kind, settings, batch=BATCH, length=LENGTH, auto="AutoModelForCausalLM", **options):
    import transformers as hf

    model = getattr(hf, auto).from_config(hf.AutoConfig.for_model(kind, **settings), **options)
    ids = token_ids(batch, length)
    return with_own_loss(model, input_ids=ids, labels=ids)


@entry("dense", "transformers")
def llama():
    return _language_model("llama", decoder())


@entry("dense", "transformers")
def qwen3():
    return _language_model("qwen3", decoder() | {"head_dim": HEAD})


@entry("dense", "transformers")
def gemma3():
    return _language_model("gemma3_text", decoder() | {"head_dim": HEAD, "sliding_window": LENGTH // 2})


@entry("dense", "transformers")
def phi3():
    return _language_model("phi3", decoder())


@entry("dense", "transformers")
def gpt2():
    return _language_model(
        "gpt2", SPECIAL_TOKENS | {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS, "use_cache": False}
    )


@entry("dense", "transformers")
def gpt_neox():
    return _language_model("gpt_neox", stack() | SPECIAL_TOKENS | {"use_cache": False})


@entry("dense", "transformers")
def bloom():
    return _language_model(
        "bloom",
        SPECIAL_TOKENS | {"hidden_size": WIDTH, "n_layer": LAYERS, "n_head": HEADS, "use_cache": False},
    )


@entry("encoder", "transformers")
def bert():
    return _language_model("bert", stack() | SPECIAL_TOKENS, auto="AutoModelForMaskedLM")


@entry("encoder", "transformers")
def modernbert():
    settings = stack(gated=True) | SPECIAL_TOKENS | {"cls_token_id": 1, "sep_token_id": 2}
    return _language_model("modernbert", settings, auto="AutoModelForMaskedLM")


@entry("encoder", "transformers")
def deberta_v2():
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": LENGTH // 2}
    return _language_model(
        "deberta-v2", stack() | SPECIAL_TOKENS | relative, BATCH // 2, auto="AutoModelForMaskedLM"
    )


def _with_experts(kind, implementation, **settings):
    """Each token goes to 2 of 4 experts, which together are as wide as a dense MLP."""
    settings = decoder() | {"num_experts_per_tok": 2, "output_router_logits": True} | settings
    return _language_model(kind, settings, experts_implementation=implementation)


EXPERT = 3 * WIDTH // 2


@entry("experts", "transformers")
def mixtral_grouped():
    return _with_experts("mixtral", "grouped_mm", num_local_experts=4, intermediate_size=EXPERT)


@entry("experts", "transformers")
def mixtral_eager():
    return _with_experts("mixtral", "eager", num_local_experts=4, intermediate_size=EXPERT)


@entry("experts", "transformers")
def qwen3_moe_grouped():
    return _with_experts("qwen3_moe", "grouped_mm", num_experts=4, moe_intermediate_size=EXPERT)


@entry("experts", "transformers")
def gpt_oss_eager():
    sizes = {"intermediate_size": EXPERT, "head_dim": HEAD, "sliding_window": LENGTH // 2}
    return _with_experts("gpt_oss", "eager", num_local_experts=4, **sizes)


@entry("experts", "transformers")
def deepseek_v3_grouped():
    experts = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    latents = {"q_lora_rank": WIDTH // 2, "kv_lora_rank": WIDTH // 4, "num_key_value_heads": HEADS}
    heads = {"qk_nope_head_dim": HEAD, "qk_rope_head_dim": HEAD // 2, "v_head_dim": HEAD}
    settings = experts | latents | heads | {"moe_intermediate_size": WIDTH, "output_router_logits": False}
    return _with_experts("deepseek_v3", "grouped_mm", **settings)


@entry("state-space", "transformers")
def mamba():
    """Without its CUDA kernels it loops over the positions in Python, so its sequences are short."""
    settings = SPECIAL_TOKENS | {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "use_cache": False}
    return _language_model("mamba", settings, 2 * BATCH, 16)


@entry("state-space", "transformers")
def mamba2():
    scan = {"num_heads": 2 * HEADS, "head_dim": HEAD, "n_groups": 1, "state_size": 16, "chunk_size": 32}
    settings = SPECIAL_TOKENS | {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "use_cache": False}
    return _language_model("mamba2", settings | scan, BATCH // 2)


@entry("hybrid", "transformers")
def bamba():
    scan = {"mamba_n_heads": 2 * HEADS, "mamba_d_state": 16, "mamba_chunk_size": 32}
    return _language_model("bamba", decoder() | scan | {"attn_layer_indices": [2, 5]}, BATCH // 2)


@entry("hybrid", "transformers")
def lfm2():
    return _language_model("lfm2", decoder() | {"full_attn_idxs": [2, 5], "block_auto_adjust_ff_dim": False})


@entry("hybrid", "transformers")
def qwen3_5():
    linear = {"linear_num_key_heads": HEADS, "linear_num_value_heads": HEADS}
    heads = {"head_dim": HEAD, "linear_key_head_dim": HEAD, "linear_value_head_dim": HEAD}
    return _language_model("qwen3_5_text", decoder() | linear | heads, BATCH // 2)


@entry("encoder-decoder", "transformers")
def t5():
    sizes = {"d_model": WIDTH, "d_kv": HEAD, "d_ff": 4 * WIDTH, "num_layers": LAYERS // 2, "num_heads": HEADS}
    settings = sizes | SPECIAL_TOKENS | {"decoder_start_token_id": 0, "use_cache": False}
    return _language_model("t5", settings, BATCH // 2, auto="AutoModelForSeq2SeqLM")


def two_stacks():
    """The shared proportions, under the names that BART and Whisper use."""
    each = {"layers": LAYERS // 2, "attention_heads": HEADS, "ffn_dim": 4 * WIDTH}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
    return sizes | SPECIAL_TOKENS | {"d_model": WIDTH, "decoder_start_token_id": 1, "use_cache": False}


@entry("encoder-decoder", "transformers")
def bart():
    return _language_model("bart", two_stacks(), auto="AutoModelForSeq2SeqLM")


def _with_adapters(quantization=None):
    import peft
    import transformers as hf

    with tempfile.TemporaryDirectory() as folder:
        llama().model.save_pretrained(folder)
        model = hf.AutoModelForCausalLM.from_pretrained(
            folder, device_map="cpu", quantization_config=quantization
        )
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    ids = token_ids()
    return with_own_loss(model, input_ids=ids, labels=ids)


@entry("adapters", "transformers", "peft")
def llama_lora():
    return _with_adapters()


@entry("quantized", "transformers", "peft", "bitsandbytes")
def llama_lora_nf4():
    import transformers as hf

    return _with_adapters(hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))


@entry("quantized", "transformers", "peft", "torchao")
def llama_lora_int8():
    import transformers as hf
    from torchao.quantization import Int8WeightOnlyConfig

    return _with_adapters(hf.TorchAoConfig(Int8WeightOnlyConfig()))


def _sentence_encoder(kind, settings, pooling):
    """Two forwards, for the queries and for their answers, come before one contrastive loss."""
    import sentence_transformers as st
    import tokenizers
    import transformers as hf
    from sentence_transformers.sentence_transformer import losses, modules

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    with tempfile.TemporaryDirectory() as folder:
        hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **settings)).save_pretrained(folder)
        hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0").save_pretrained(folder)
        encoder = modules.Transformer(folder)
    model = st.SentenceTransformer(modules=[encoder, modules.Pooling(WIDTH, pooling)], device="cpu")
    ranking = losses.MultipleNegativesRankingLoss(model)
    lengths = torch.linspace(LENGTH // 2, LENGTH, BATCH // 2)
    mask = (torch.arange(LENGTH) < lengths[:, None]).long()
    sides = {side: token_ids(BATCH // 2) * mask for side in ("queries", "answers")}

    def loss():
        return ranking([{"input_ids": ids, "attention_mask": mask} for ids in sides.values()], None)

    enable = (
        model.gradient_checkpointing_enable if encoder.auto_model.supports_gradient_checkpointing else None
    )
    return Job(model, sides | {"mask": mask}, loss, enable)


@entry("embedding", "transformers", "sentence_transformers")
def sentence_bert():
    return _sentence_encoder("bert", stack() | SPECIAL_TOKENS, "mean")


@entry("embedding", "transformers", "sentence_transformers")
def sentence_mpnet():
    return _sentence_encoder("mpnet", stack() | SPECIAL_TOKENS, "mean")

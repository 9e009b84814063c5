"""Vision-language and speech models, from transformers."""

import torch

from zoo_models.entry import (
    BATCH,
    HEADS,
    LAYERS,
    LENGTH,
    SPECIAL_TOKENS,
    VOCABULARY,
    WIDTH,
    decoder,
    entry,
    stack,
    token_ids,
    with_own_loss,
)
from zoo_models.text import two_stacks

IMAGE, IMAGE_START, IMAGE_END = 3, 4, 5  # token ids
PATCH, SIDE = 8, 128  # pixels, which makes 256 patches


def _tower():
    return stack(LAYERS // 2) | {"image_size": SIDE, "patch_size": PATCH}


def _prompt(image_tokens):
    """An image, and then the text to learn."""
    ids = token_ids()
    ids[:, 0], ids[:, 1 : image_tokens + 1], ids[:, image_tokens + 1] = IMAGE_START, IMAGE, IMAGE_END
    return {"input_ids": ids, "labels": ids.masked_fill(ids <= IMAGE_END, -100)}


@entry("vision-language", "transformers")
def clip():
    import transformers as hf

    text = stack(LAYERS // 2) | SPECIAL_TOKENS | {"max_position_embeddings": LENGTH}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=_tower(), projection_dim=WIDTH))
    pixels = torch.randn(BATCH, 3, SIDE, SIDE)
    return with_own_loss(model, input_ids=token_ids(), pixel_values=pixels, return_loss=True)


@entry("vision-language", "transformers")
def llava():
    import transformers as hf

    side = 12 * PATCH  # so that the patches leave room for text
    vision = hf.CLIPVisionConfig(**_tower() | {"image_size": side})
    text = hf.LlamaConfig(**decoder(LAYERS // 2))
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE)
    pixels = torch.randn(BATCH, 3, side, side)
    return with_own_loss(hf.LlavaForConditionalGeneration(config), pixel_values=pixels, **_prompt(12 * 12))


@entry("vision-language", "transformers")
def qwen2_vl():
    import transformers as hf

    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    vision = {"depth": LAYERS // 2, "embed_dim": WIDTH, "hidden_size": WIDTH, "num_heads": HEADS}
    config = hf.Qwen2VLConfig(
        text_config=decoder(LAYERS // 2) | {"rope_parameters": rope},
        vision_config=vision | {"patch_size": PATCH},
        image_token_id=IMAGE,
        vision_start_token_id=IMAGE_START,
        vision_end_token_id=IMAGE_END,
    )
    across = SIDE // PATCH
    prompt = _prompt(across**2 // 4)
    return with_own_loss(
        hf.Qwen2VLForConditionalGeneration(config),
        pixel_values=torch.randn(BATCH * across**2, 3 * 2 * PATCH**2),
        image_grid_thw=torch.tensor([[1, across, across]] * BATCH),
        mm_token_type_ids=(prompt["input_ids"] == IMAGE).int(),
        **prompt,
    )


@entry("speech", "transformers")
def whisper():
    import transformers as hf

    config = hf.WhisperConfig(**two_stacks(), max_source_positions=LENGTH, max_target_positions=LENGTH)
    features = torch.randn(BATCH, config.num_mel_bins, 2 * LENGTH)
    return with_own_loss(
        hf.WhisperForConditionalGeneration(config), input_features=features, labels=token_ids()
    )


@entry("speech", "transformers")
def wav2vec2():
    """It masks spans of its input with NumPy's generator, and skips layers at random."""
    import transformers as hf

    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**stack(), conv_dim=[WIDTH // 2] * 7, vocab_size=VOCABULARY))
    sound = torch.randn(BATCH // 3, 320 * LENGTH)
    return with_own_loss(model, input_values=sound, labels=token_ids(BATCH // 3, LENGTH // 8))

"""Denoisers and an autoencoder, from diffusers."""

import torch
import torch.nn.functional as F

from zoo_models.entry import BATCH, HEAD, HEADS, LAYERS, LENGTH, WIDTH, Job, entry

STAGES = {"block_out_channels": (WIDTH // 4, WIDTH // 2), "layers_per_block": 1, "norm_num_groups": 8}
TRANSFORMER = {"attention_head_dim": HEAD, "num_attention_heads": HEADS}
PROMPT = LENGTH // 8  # tokens of text


def _denoising(model, **inputs):
    """The target has the shape of the first input."""
    target = torch.randn_like(next(iter(inputs.values())))
    enable = model.enable_gradient_checkpointing if model._supports_gradient_checkpointing else None
    return Job(model, inputs | {"target": target}, lambda: F.mse_loss(model(**inputs).sample, target), enable)


def _timesteps(batch=BATCH):
    return torch.randint(1000, (batch,))


@entry("diffusion", "diffusers")
def ddpm_unet():
    import diffusers

    down, up = ("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D")
    model = diffusers.UNet2DModel(down_block_types=down, up_block_types=up, attention_head_dim=HEAD, **STAGES)
    return _denoising(model, sample=torch.randn(BATCH, 3, 32, 32), timestep=_timesteps())


@entry("diffusion", "diffusers")
def stable_diffusion_unet():
    import diffusers

    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=WIDTH,
        attention_head_dim=1,  # which this class takes as the number of heads
        **STAGES,
    )
    batch = BATCH // 2
    latents, prompt = torch.randn(batch, 4, 32, 32), torch.randn(batch, PROMPT, WIDTH)
    return _denoising(model, sample=latents, timestep=_timesteps(batch), encoder_hidden_states=prompt)


@entry("diffusion", "diffusers")
def autoencoder_kl():
    import diffusers

    down, up = ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2
    model = diffusers.AutoencoderKL(down_block_types=down, up_block_types=up, **STAGES)
    return _denoising(model, sample=torch.randn(BATCH, 3, 32, 32), sample_posterior=True)


@entry("diffusion", "diffusers")
def dit():
    import diffusers

    model = diffusers.DiTTransformer2DModel(num_layers=LAYERS, sample_size=32, **TRANSFORMER)
    latents, classes = torch.randn(BATCH, 4, 32, 32), torch.randint(1000, (BATCH,))
    return _denoising(model, hidden_states=latents, timestep=_timesteps(), class_labels=classes)


def _text_conditions():
    return {
        "encoder_hidden_states": torch.randn(BATCH, PROMPT, WIDTH),
        "pooled_projections": torch.randn(BATCH, WIDTH),
    }


@entry("diffusion", "diffusers")
def stable_diffusion_3():
    import diffusers

    widths = dict.fromkeys(("joint_attention_dim", "caption_projection_dim", "pooled_projection_dim"), WIDTH)
    model = diffusers.SD3Transformer2DModel(
        sample_size=32, num_layers=LAYERS, pos_embed_max_size=16, **widths, **TRANSFORMER
    )
    return _denoising(
        model, hidden_states=torch.randn(BATCH, 16, 32, 32), timestep=_timesteps(), **_text_conditions()
    )


@entry("diffusion", "diffusers")
def flux():
    import diffusers

    model = diffusers.FluxTransformer2DModel(
        num_layers=LAYERS // 3,
        num_single_layers=2 * LAYERS // 3,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(8, 28, 28),
        **TRANSFORMER,
    )
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(16.0), torch.arange(16.0))
    places = {"img_ids": grid, "txt_ids": torch.zeros(PROMPT, 3)}
    latents = torch.randn(BATCH, LENGTH, 64)
    return _denoising(
        model, hidden_states=latents, timestep=torch.rand(BATCH), **places, **_text_conditions()
    )

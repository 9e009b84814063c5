"""Small models of many families. Each maker returns a model, and a function from it and a seed to a loss."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 97,
}


def random(*shape, seed=0, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def tokens(batch=2, length=12, seed=0, vocabulary=97):
    return torch.randint(1, vocabulary, (batch, length), generator=torch.Generator().manual_seed(seed))


def like(model):
    """`tensor.to(like(model))` has the model's type and device."""
    return next(model.parameters())


def language_loss(model, seed):
    ids = tokens(4, 24, seed=seed).to(like(model).device)
    mask = torch.ones_like(ids)
    mask[0, 9:] = seed % 2  # every other batch is padded
    return model(input_ids=ids, attention_mask=mask, labels=ids).loss


def image_loss(model, seed):
    pixels = random(4, 3, 32, 32, seed=seed).to(like(model))
    return model(pixel_values=pixels, labels=torch.tensor([0, 1, 1, 0], device=pixels.device)).loss


def squared(*shape):
    return lambda model, seed: model(random(*shape, seed=seed).to(like(model))).float().sin().square().mean()


def llama(layers=3, **changes):
    config = hf.LlamaConfig(num_hidden_layers=layers, **{**_DECODER, **changes})
    return hf.LlamaForCausalLM(config), language_loss


def lora():
    import peft

    config = peft.LoraConfig(
        r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(llama()[0], config), language_loss


def gpt2():
    config = hf.GPT2Config(n_layer=2, n_embd=32, n_head=4, vocab_size=97, bos_token_id=0, eos_token_id=0)
    return hf.GPT2LMHeadModel(config), language_loss


def bert():
    sizes = {name: value for name, value in _DECODER.items() if name != "num_key_value_heads"}
    return hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=2, **sizes)), language_loss


def t5():
    config = hf.T5Config(
        d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, vocab_size=97, decoder_start_token_id=0
    )
    return hf.T5ForConditionalGeneration(config), language_loss


def mixtral():
    config = hf.MixtralConfig(num_hidden_layers=2, num_local_experts=4, router_jitter_noise=0.01, **_DECODER)
    return hf.MixtralForCausalLM(config), language_loss


def vit():
    config = hf.ViTConfig(
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        image_size=32,
        patch_size=8,
    )
    return hf.ViTForImageClassification(config), image_loss


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2], layer_type="bottleneck")
    return hf.ResNetForImageClassification(config), image_loss


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
    return nn.TransformerEncoder(layer, 3), squared(2, 10, 32)


class UNet(nn.Module):
    def __init__(self, width=8, depth=3):
        super().__init__()

        def block(inputs):
            return nn.Sequential(
                nn.Conv2d(inputs, width, 3, padding=1, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
                nn.Conv2d(width, width, 3, padding=1),
                nn.SiLU(),
            )

        self.down = nn.ModuleList(block(width if level else 3) for level in range(depth))
        self.up = nn.ModuleList(block(2 * width) for _ in range(depth))

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return x


def unet():
    return UNet(), squared(2, 3, 16, 16)


def mlp(depth=6, width=16, dropout=0.2):
    layers = [m for _ in range(depth) for m in (nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout))]
    return nn.Sequential(*layers), squared(8, width)


FAMILIES = [llama, lora, gpt2, bert, t5, mixtral, vit, resnet, encoder, unet, mlp]


class Net(nn.Module):
    """A few linear layers, with whatever `forward(self, ...)` a test gives it."""

    def __init__(self, forward, depth=4, width=16, **members):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.function = forward
        for name, member in members.items():
            is_buffer = isinstance(member, torch.Tensor) and not isinstance(member, nn.Parameter)
            self.register_buffer(name, member) if is_buffer else setattr(self, name, member)

    def through(self, x, start=0, stop=None):
        for layer in self.layers[start:stop]:
            x = layer(x).tanh()
        return x

    def forward(self, *args):
        return self.function(self, *args)


def plain_net(**options):
    return Net(lambda net, x: net.through(x), **options)


def rows(count=256, seed=0):
    return random(count, 16, seed=seed)

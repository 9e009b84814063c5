"""Image classifiers. Those from timm have the stochastic depth that their training recipes use."""

import torch
import torch.nn.functional as F

from zoo_models.entry import BATCH, HEADS, LAYERS, WIDTH, Job, entry, with_own_loss

CLASSES = 100


def _classifier(name, batch=BATCH, side=128, **settings):
    import timm

    model = timm.create_model(name, num_classes=CLASSES, drop_path_rate=0.1, **settings)
    images, labels = torch.randn(batch, 3, side, side), torch.randint(CLASSES, (batch,))
    inputs = {"images": images, "labels": labels}
    return Job(model, inputs, lambda: F.cross_entropy(model(images), labels), model.set_grad_checkpointing)


@entry("vision transformer", "timm")
def vit():
    return _classifier(
        "vit_tiny_patch16_224", img_size=128, patch_size=8, embed_dim=WIDTH, depth=LAYERS, num_heads=HEADS
    )


@entry("vision transformer", "timm")
def swin():
    stages = {"embed_dim": WIDTH // 4, "depths": (2, 2, 2), "num_heads": (1, 2, 4)}
    return _classifier("swin_tiny_patch4_window7_224", img_size=128, window_size=8, **stages)


@entry("convolutional", "timm")
def resnet():
    return _classifier("resnet26", 2 * BATCH, channels=(16, 32, 64, 128))


@entry("convolutional", "timm")
def convnext():
    return _classifier("convnext_atto", 2 * BATCH, depths=(2, 2, 2, 2), dims=(24, 48, 96, 192))


@entry("convolutional", "timm")
def efficientnet():
    return _classifier("test_efficientnet", 4 * BATCH)


@entry("convolutional", "transformers")
def mobilenet_v1():
    import transformers as hf

    model = hf.MobileNetV1ForImageClassification(
        hf.MobileNetV1Config(depth_multiplier=0.25, num_labels=CLASSES)
    )
    images, labels = torch.randn(4 * BATCH, 3, 128, 128), torch.randint(CLASSES, (4 * BATCH,))
    return with_own_loss(model, pixel_values=images, labels=labels)

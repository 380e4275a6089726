"""SHIELD-V's CNN: torchvision's MobileNetV3-Large, initialized from the ImageNet weights that timm publishes."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models import mobilenet_v3_large

CHANNELS = 960
TORCHVISION_NORM_EPS = 1e-3
TIMM_NORM_EPS = 1e-5

# The layer names of timm's blocks, in the order of torchvision's state dict.
FIRST_BLOCK_LAYERS = ("conv_dw.", "bn1.", "conv_pw.", "bn2.")
INNER_BLOCK_LAYERS = (
    "conv_pw.",
    "bn1.",
    "conv_dw.",
    "bn2.",
    "se.conv_reduce.",
    "se.conv_expand.",
    "conv_pwl.",
    "bn3.",
)
LAST_BLOCK_LAYERS = ("conv.", "bn1.")
TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def build_mobilenet_features() -> nn.Sequential:
    return mobilenet_v3_large(num_classes=1).features


def convert_timm_state(path: Path, names: list[str]) -> dict[str, Tensor]:
    """Read timm's mobilenetv3_large_100 from `path`, keyed by `names`: the ordered keys of torchvision's features."""
    timm_state = load_file(path)
    blocks = sorted({name[: len("blocks.0.0.")] for name in timm_state if name.startswith("blocks.")})
    block_layers = [FIRST_BLOCK_LAYERS, *[INNER_BLOCK_LAYERS] * (len(blocks) - 2), LAST_BLOCK_LAYERS]
    prefixes = ["conv_stem.", "bn1."]
    prefixes += [block + layer for block, layers in zip(blocks, block_layers, strict=True) for layer in layers]
    tensors = [timm_state[prefix + name] for prefix in prefixes for name in TENSOR_NAMES if prefix + name in timm_state]
    # Shifting the variances compensates for the two libraries' different BatchNorm epsilons.
    return {
        name: tensor + (TIMM_NORM_EPS - TORCHVISION_NORM_EPS) if name.endswith("running_var") else tensor
        for name, tensor in zip(names, tensors, strict=True)
    }

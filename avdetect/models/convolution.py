"""Folding of BatchNorm layers into the preceding convolution, for inference."""

from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from avdetect.models.linear import can_use_onednn

# In the blocks of these timm modules, a BatchNorm that is registered after a convolution also runs directly after it.
SEQUENTIAL_TIMM_MODULES = ("timm.models.mobilenetv3", "timm.models._efficientnet_blocks")


class FoldedConv(nn.Module):
    """A channels-last convolution that replaces a zero-padded convolution and its BatchNorm."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv = fuse_conv_bn_eval(conv.eval(), norm.eval()).to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        x = x.to(conv.weight.dtype)
        if can_use_onednn(x) and not isinstance(conv.padding, str):  # torch would dispatch small convolutions to MKL
            return torch.mkldnn_convolution(
                x, conv.weight, conv.bias, conv.padding, conv.stride, conv.dilation, conv.groups
            )
        return conv(x)


def _get_norm_activation(norm: nn.Module) -> nn.Module | None:
    """Return the layer that replaces `norm` after folding, or None if `norm` is not a BatchNorm."""
    if type(norm) is nn.BatchNorm2d:
        return nn.Identity()
    if type(norm).__name__ == "BatchNormAct2d":  # timm's BatchNorm includes the activation
        return norm.get_submodule("act")
    return None


def fold_batch_norms(module: nn.Module) -> None:
    """Fold each BatchNorm in `module` that is known to follow a convolution. The result cannot be trained or saved."""
    for block in list(module.modules()):
        if not (isinstance(block, nn.Sequential) or type(block).__module__ in SEQUENTIAL_TIMM_MODULES):
            continue
        for (conv_name, conv), (norm_name, norm) in pairwise(list(block.named_children())):
            activation = _get_norm_activation(norm)
            if type(conv) is nn.Conv2d and conv.padding_mode == "zeros" and activation is not None:
                setattr(block, conv_name, FoldedConv(conv, cast(nn.BatchNorm2d, norm)))
                setattr(block, norm_name, activation)

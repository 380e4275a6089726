import pytest
import timm
import torch
from torch import nn

from avdetect.models.convolution import fold_batch_norms


def find_batch_norms(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]


@pytest.mark.parametrize(
    ("name", "is_fully_foldable"), [("mobilenetv3_large_100", True), ("efficientnet_b0", False), ("resnet18", False)]
)
@torch.no_grad()
def test_folding_preserves_timm_features(name, is_fully_foldable):
    torch.manual_seed(0)
    model = timm.create_model(name)
    images = torch.randn(4, 3, 64, 64)
    for norm in find_batch_norms(model):
        norm.momentum = 1
        norm.weight.uniform_(0.5, 1)
    model(images)  # sets the running statistics
    expected = model.eval().forward_features(images)
    fold_batch_norms(model)
    torch.testing.assert_close(model.forward_features(images), expected, atol=2e-3, rtol=1e-3)
    assert (find_batch_norms(model) == []) == is_fully_foldable

"""A workaround for a slow kernel in bf16 training on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

from avdetect.utils.precision import disable_autocast


def _run_in_fp32(layer: nn.Conv2d, x: Tensor) -> Tensor:
    with disable_autocast(x.device):
        return type(layer).forward(layer, x.float()).to(x.dtype)


@contextmanager
def force_fp32_depthwise(network: nn.Module, enabled: bool) -> Iterator[None]:
    """If `enabled`, run the strided or wide depthwise convolutions of `network` in fp32.

    oneDNN computes their gradients several times more slowly in bf16.
    """
    convolutions = [layer for layer in network.modules() if enabled and isinstance(layer, nn.Conv2d)]
    depthwise = [layer for layer in convolutions if layer.groups > 1]
    slow_layers = [layer for layer in depthwise if layer.stride[0] > 1 or layer.kernel_size[0] > 3]
    for layer in slow_layers:
        vars(layer)["forward"] = partial(_run_in_fp32, layer)
    try:
        yield
    finally:
        for layer in slow_layers:
            del vars(layer)["forward"]

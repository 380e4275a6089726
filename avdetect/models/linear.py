"""A linear layer that uses oneDNN for CPU inference."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
MIN_MULTIPLICATIONS = 2**21  # below this, the layout conversions cost more than oneDNN saves


def can_use_onednn(x: Tensor) -> bool:
    """Return whether `x` is in eager inference on x86. On AMD CPUs, oneDNN is twice as fast as torch's default, MKL."""
    is_recording = torch.is_grad_enabled() or torch.compiler.is_compiling()
    is_enabled = bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return HAS_ONEDNN and x.is_cpu and is_enabled and not is_recording


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """Apply `F.linear`, followed by GELU if `gelu` is true."""
    if can_use_onednn(x) and x.dtype == torch.float32 and x.numel() * len(weight) >= MIN_MULTIPLICATIONS:
        y = F.linear(x.to_mkldnn(), weight, bias).to_dense()
    else:
        y = F.linear(x, weight, bias)
    return F.gelu(y) if gelu else y


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, self.weight, self.bias)


def use_fast_linears(module: nn.Module) -> None:
    """Convert each `nn.Linear` in `module` to a `Linear`, in place."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear

"""The Gated DeltaNet mixer, with the tensor names of flash-linear-attention's layer."""

import math
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.models.linear import Linear
from avdetect.utils.devices import can_compile_kernels
from avdetect.utils.precision import disable_autocast

HEAD_COUNT = 6
KEY_SIZE = 64
VALUE_SIZE = 128
CONV_KERNEL_SIZE = 4
EPS = 1e-6
MAX_CHUNK_SIZE = 64  # tokens per triangular solve

DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def _solve_triangular(system: Tensor, diagonal: Tensor) -> Tensor:
    """Return (I + L)⁻¹ · diag(`diagonal`), where L is the strictly lower triangle of `system`."""
    if not torch.compiler.is_exporting():
        return torch.linalg.solve_triangular(system, diagonal.diag_embed(), upper=False, unitriangular=True)
    # ONNX has no solver. Each iteration merges the inverses of adjacent diagonal blocks, doubling the block size.
    size = system.shape[-1]
    indices = torch.arange(size, device=system.device)
    inverse = torch.eye(size, device=system.device)
    for level in range(math.ceil(math.log2(size))):
        block_indices = indices // 2**level
        off_diagonal_mask = (block_indices[:, None] == block_indices + 1) & (block_indices % 2 == 0)
        inverse = inverse - inverse @ (system * off_diagonal_mask) @ inverse
    return inverse * diagonal[..., None, :]


def apply_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Apply the gated delta rule in fp32, starting from a zero state.

    `q`, `k` and `v` are [batch, tokens, heads, channels]. The log decay `g` and the update rate `beta` are [batch,
    tokens, heads]. Each chunk of tokens takes one triangular solve, and only the state is passed between chunks.
    """
    batch_size, token_count = g.shape[:2]
    chunk_count = math.ceil(token_count / MAX_CHUNK_SIZE)
    chunk_size = math.ceil(token_count / chunk_count)

    def split_chunks(x: Tensor) -> Tensor:
        padded = F.pad(x.float(), (0, 0, 0, 0, 0, chunk_count * chunk_size - token_count))
        return rearrange(padded, "b (n c) h d -> n (b h) c d", c=chunk_size).contiguous()

    with disable_autocast(q.device):
        q = split_chunks(q * q.shape[-1] ** -0.5)
        k = split_chunks(k)
        v = split_chunks(v)
        g = split_chunks(g[..., None])
        beta = split_chunks(beta[..., None])
        # Each exponent is summed directly: a difference of two cumulative sums loses the gradients under strong decay.
        decay = g.expand(-1, -1, -1, chunk_size).tril(-1).cumsum(-2).exp().tril()
        decay_from_start = g.cumsum(-2).exp()
        write_weights = _solve_triangular(beta * (k @ k.mT) * decay, beta[..., 0])
        read_weights = (q @ k.mT) * decay
        keys_at_end = (k * decay[..., -1, :, None]).mT
        q = q * decay_from_start
        k = k * decay_from_start

        state = v.new_zeros(v.shape[1], k.shape[-1], v.shape[-1])
        outputs = []
        for index in range(chunk_count):
            update = write_weights[index] @ torch.baddbmm(v[index], k[index], state, alpha=-1)
            output = torch.baddbmm(read_weights[index] @ update, q[index], state)
            outputs.append(output.unflatten(0, (batch_size, -1)).transpose(1, 2))
            state = torch.baddbmm(state * decay_from_start[index, :, -1:], keys_at_end[index], update)
        return torch.cat(outputs, 1)[:, :token_count]


def apply_fused_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Compute `apply_delta_rule` in bf16 with flash-linear-attention's GPU kernels."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(q.bfloat16(), k.bfloat16(), v.bfloat16(), g=g.float(), beta=beta.bfloat16())[0]


@cache
def can_use_fused_kernels(device: torch.device, needs_backward: bool) -> bool:
    """Return whether `apply_fused_delta_rule` runs on `device`, with its backward pass if `needs_backward` is true."""
    if not can_compile_kernels(device) or find_spec("fla") is None:
        return False
    from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_4_0, TRITON_ABOVE_3_7_1

    # The library's `chunk_bwd_dqkwg` raises under this condition, because Triton miscompiles that kernel.
    backward_raises = IS_NVIDIA_HOPPER and TRITON_ABOVE_3_4_0 and not TRITON_ABOVE_3_7_1
    return not (needs_backward and backward_raises)


class CausalConv(nn.Conv1d):
    """A causal depthwise convolution followed by SiLU, on [batch, tokens, channels]."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, CONV_KERNEL_SIZE, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        # Viewing the tokens as a channels-last image of height 1 avoids a copy.
        image = F.pad(x, (0, 0, CONV_KERNEL_SIZE - 1, 0))[:, None].permute(0, 3, 1, 2)
        convolved = F.conv2d(image, self.weight[:, :, None], self.bias, groups=self.groups)
        return F.silu(convolved[:, :, 0].mT)


def _normalize_l2(x: Tensor) -> Tensor:
    x = x.float()
    return x * (x.square().sum(-1, keepdim=True) + EPS).rsqrt()


class GatedDeltaNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        key_width = HEAD_COUNT * KEY_SIZE
        value_width = HEAD_COUNT * VALUE_SIZE
        self.q_proj = Linear(width, key_width, bias=False)
        self.q_conv1d = CausalConv(key_width)
        self.k_proj = Linear(width, key_width, bias=False)
        self.k_conv1d = CausalConv(key_width)
        self.v_proj = Linear(width, value_width, bias=False)
        self.v_conv1d = CausalConv(value_width)
        self.g_proj = Linear(width, value_width, bias=False)
        self.a_proj = Linear(width, HEAD_COUNT, bias=False)
        self.b_proj = Linear(width, HEAD_COUNT, bias=False)
        self.o_proj = Linear(value_width, width, bias=False)
        self.o_norm = nn.RMSNorm(VALUE_SIZE, EPS)
        self.A_log = nn.Parameter(torch.empty(HEAD_COUNT).uniform_(EPS, 16).log())
        time_step = torch.empty(HEAD_COUNT).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.dt_bias = nn.Parameter(time_step.expm1().log())  # the inverse of softplus

    def forward(self, x: Tensor, rule: DeltaRule = apply_delta_rule) -> Tensor:
        q = _normalize_l2(self.q_conv1d(self.q_proj(x)).unflatten(-1, (HEAD_COUNT, KEY_SIZE)))
        k = _normalize_l2(self.k_conv1d(self.k_proj(x)).unflatten(-1, (HEAD_COUNT, KEY_SIZE)))
        v = self.v_conv1d(self.v_proj(x)).unflatten(-1, (HEAD_COUNT, VALUE_SIZE))
        g = -self.A_log.exp() * F.softplus(self.a_proj(x).float() + self.dt_bias)
        beta = self.b_proj(x).float().sigmoid()
        mixed = rule(q, k, v, g, beta)
        return self.o_proj(self.o_norm(mixed.float()).flatten(2) * F.silu(self.g_proj(x)))

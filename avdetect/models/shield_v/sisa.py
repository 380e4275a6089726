"""SISA: causal softmax attention whose scores add a decaying, rotating state-space term and a forget gate."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.models.linear import Linear
from avdetect.utils.precision import disable_autocast

HEAD_COUNT = 6
HEAD_SIZE = 64
STATE_SIZE = 32


def _compute_suffix_sums(x: Tensor) -> Tensor:
    """For each token of `x`, [batch, tokens, channels], return the sum over all later tokens."""
    return F.pad(x[:, 1:].flip(1).cumsum(1).flip(1), (0, 0, 0, 1))


class LastTokenSisa(nn.Module):
    """Computes only the last token's output, because the network uses no other output of its final layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.W_Q = Linear(width, HEAD_COUNT * HEAD_SIZE, bias=False)
        self.W_K = Linear(width, HEAD_COUNT * HEAD_SIZE, bias=False)
        self.W_V = Linear(width, HEAD_COUNT * HEAD_SIZE, bias=False)
        self.W_O = Linear(HEAD_COUNT * HEAD_SIZE, width, bias=False)
        self.W_B = Linear(width, HEAD_COUNT * STATE_SIZE, bias=False)
        self.W_C = Linear(width, HEAD_COUNT * STATE_SIZE, bias=False)
        self.alpha_proj = Linear(width, HEAD_COUNT)
        self.forget_proj = Linear(width, HEAD_COUNT)
        self.theta_proj = Linear(width, HEAD_COUNT * STATE_SIZE // 2, bias=False)
        self.lambda_raw = nn.Parameter(torch.full((HEAD_COUNT,), -1.0))
        for layer in (self.W_Q, self.W_K, self.W_V, self.W_O, self.W_B, self.alpha_proj, self.forget_proj):
            nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(self.W_C.weight)
        nn.init.normal_(self.theta_proj.weight, std=0.01)
        nn.init.constant_(self.alpha_proj.bias, -5)
        nn.init.constant_(self.forget_proj.bias, 4)

    def compute_attention(self, x: Tensor) -> Tensor:
        """Return the attention weights of the last token of `x`, as [batch, tokens, heads]."""
        last_token = x[:, -1:]
        products = (self.W_Q(last_token).float() * self.W_K(x)).unflatten(-1, (HEAD_COUNT, HEAD_SIZE))
        content_scores = products.sum(-1) / HEAD_SIZE**0.5
        with disable_autocast(x.device):  # 16-bit rounding errors would accumulate in the sums
            decay = (-_compute_suffix_sums(F.softplus(self.alpha_proj(x)))).exp()
            log_forget = _compute_suffix_sums(F.logsigmoid(self.forget_proj(x)))
            angle = _compute_suffix_sums(self.theta_proj(x))
        # The dot product of two rotated 2D vectors depends only on the difference of their rotation angles.
        c_x, c_y = self.W_C(last_token).float().unflatten(-1, (-1, 2)).unbind(-1)
        b_x, b_y = self.W_B(x).float().unflatten(-1, (-1, 2)).unbind(-1)
        pair_scores = (c_x * b_x + c_y * b_y) * angle.cos() + (c_x * b_y - c_y * b_x) * angle.sin()
        state_scores = pair_scores.unflatten(-1, (HEAD_COUNT, -1)).sum(-1)
        return (content_scores + F.softplus(self.lambda_raw) * decay * state_scores + log_forget).softmax(1)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, [batch, tokens, width], to the last token's output, [batch, width]."""
        values = self.W_V(x).unflatten(-1, (HEAD_COUNT, HEAD_SIZE))
        return self.W_O((self.compute_attention(x)[..., None] * values).sum(1).flatten(1))

"""Classification losses on logits. A NaN target means that the label is unknown, and the sample is ignored.

The `compute_` functions return `MaskedLosses`, whose shapes do not depend on the targets. `known_bce`, `known_focal`
and `token_bce` return only the known entries, which synchronizes a GPU with the host.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class MaskedLosses(NamedTuple):
    values: Tensor  # finite placeholders where `mask` is false
    mask: Tensor  # true for the entries of `values` that count

    def select_values(self) -> Tensor:
        return self.values[self.mask]


def compute_bce(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> MaskedLosses:
    """Return the binary cross-entropy of each entry of `targets`, with label `smoothing`."""
    is_known = ~targets.isnan()
    soft_targets = targets.nan_to_num() * (1 - smoothing) + smoothing / 2
    known_logits = logits.float().masked_fill(~is_known, 0)  # an ignored logit may be NaN
    return MaskedLosses(F.binary_cross_entropy_with_logits(known_logits, soft_targets, reduction="none"), is_known)


def compute_multiple_instance_bce(
    logits: Tensor, targets: Tensor, other_logits: Tensor, smoothing: float = 0.0
) -> MaskedLosses:
    """Return `compute_bce`, plus a term for each row where `other_logits` is not NaN.

    In such a row, this instance or the other one is fake. The loss is on the probability of either (noisy-OR), so
    an instance gets no gradient where the other one already explains the label. `other_logits` gets no gradient.
    """
    is_bag = ~other_logits.isnan()
    logits = logits.float()
    other_logits = other_logits.detach().float().nan_to_num()
    either_logits = torch.stack([logits, other_logits, logits + other_logits]).logsumexp(dim=0)
    return compute_bce(torch.where(is_bag, either_logits, logits), targets.masked_fill(is_bag, 1), smoothing)


def compute_token_bce(
    logits: Tensor, targets: Tensor, labels: Tensor, other_logits: Tensor | None = None
) -> MaskedLosses:
    """Return one loss per row of the token `logits`, [rows, ...].

    Where `targets` does not locate the forgery, the tokens' mean odds are compared with the row's entry in `labels`.
    `other_logits` is as in `compute_multiple_instance_bce`.
    """
    logits = logits.flatten(1).float()
    token_losses = compute_bce(logits, targets.flatten(1))
    is_located = token_losses.mask.all(dim=1)
    pooled_logits = logits.logsumexp(dim=1) - math.log(logits.shape[1])
    if other_logits is None:
        other_logits = torch.full_like(labels, torch.nan)
    pooled_losses = compute_multiple_instance_bce(pooled_logits, labels, other_logits)
    values = torch.where(is_located, token_losses.values.mean(dim=1), pooled_losses.values)
    return MaskedLosses(values, is_located | pooled_losses.mask)


def compute_focal_loss(logits: Tensor, targets: Tensor, alpha: float, gamma: float) -> MaskedLosses:
    """Return the focal loss of each entry of `targets`, weighted by `alpha` if fake and 1 − `alpha` if real."""
    bce, is_known = compute_bce(logits, targets)
    class_weights = torch.where(targets == 1, alpha, 1 - alpha)
    return MaskedLosses(class_weights * (-torch.expm1(-bce)) ** gamma * bce, is_known)


def known_bce(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return `compute_bce` for the known entries of `targets`."""
    return compute_bce(logits, targets, smoothing).select_values()


def known_focal(logits: Tensor, targets: Tensor, alpha: float, gamma: float) -> Tensor:
    """Return `compute_focal_loss` for the known entries of `targets`."""
    return compute_focal_loss(logits, targets, alpha, gamma).select_values()


def token_bce(logits: Tensor, targets: Tensor, labels: Tensor, other_logits: Tensor | None = None) -> Tensor:
    """Return `compute_token_bce` for the rows with known `targets` or `labels`."""
    return compute_token_bce(logits, targets, labels, other_logits).select_values()


def compute_entropy(probabilities: Tensor) -> Tensor:
    """Return the entropy of each row of `probabilities`, in nats."""
    probabilities = probabilities.float()
    return -(probabilities * probabilities.clamp(min=1e-9).log()).sum(dim=-1)

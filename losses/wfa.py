"""Weighted forgery alignment (WFA): a contrastive loss on hash codes, with soft labels from token similarity.

`avdetect.research` exports this module, so its function and parameter names are public API.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

LABEL_TEMPERATURE = 0.2
CODE_TEMPERATURE = 0.3
STEP_TEMPERATURE = 0.15
LAG_TEMPERATURE = 0.1  # for the softmax over lags
CHUNK_VALUES = 2**24  # maximum count of cosine similarities in memory at once


def sign_straight_through(u: Tensor) -> Tensor:
    """Return the sign of `u`, with sign(0) = +1 and the gradient of the identity."""
    return torch.where(u >= 0, 1.0, -1.0).to(u.dtype) + (u - u.detach())


def mutual_attention(x: Tensor, y: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Mix the tokens of `x` and of `y`, weighted by a softmax over their cosine similarities.

    The mixed `x` has the length of `y`, and the mixed `y` has the length of `x`.
    """
    cosines = F.normalize(x, dim=-1) @ F.normalize(y, dim=-1).mT / temperature
    return cosines.mT.softmax(dim=-1) @ x, cosines.softmax(dim=-1) @ y


@torch.no_grad()
def high_bit_similarity(x: Tensor, y: Tensor) -> Tensor:
    """Return G[n, m]: the mean, over the tokens of `x[n]`, of the highest cosine similarity to a token of `y[m]`."""
    queries = F.normalize(x, dim=-1)
    keys = F.normalize(y, dim=-1).flatten(0, 1)
    chunk_size = max(CHUNK_VALUES // (x.shape[1] * len(keys)), 1)
    similarities = []
    for chunk in queries.split(chunk_size):
        best_cosines = (chunk @ keys.T).unflatten(-1, y.shape[:2]).amax(dim=-1)
        similarities.append(best_cosines.float().mean(dim=1))
    return torch.cat(similarities)


def weighted_labels(similarity: Tensor) -> Tensor:
    """Return W[n, m] = P[n, m] / P[m, m], where P is the row softmax of `similarity`."""
    probabilities = (similarity / LABEL_TEMPERATURE).softmax(dim=-1)
    return probabilities / probabilities.diagonal()


def mend_labels(weights: Tensor, identity_mix: float, normalise: bool, allowed: Tensor | None) -> Tensor:
    """Adjust the published soft labels, `weights`.

    Pairs outside `allowed` are zeroed. If `normalise` is true, each row is scaled to sum to 1. The result is blended
    with the identity matrix, whose weight is `identity_mix`.
    """
    if allowed is not None:
        weights = weights * allowed
    if normalise:
        weights = weights / weights.sum(dim=-1, keepdim=True).clamp(min=1e-9)
    identity = torch.eye(len(weights), device=weights.device) * (weights.diagonal() > 0)
    return (1 - identity_mix) * weights + identity_mix * identity


def allowed_pairs(x_fake: Tensor, y_fake: Tensor, across_streams: bool) -> Tensor:
    """Return the mask of pairs that may be positives, given the labels `x_fake` and `y_fake` (0, 1, or NaN if unknown).

    Within a stream, these are the pairs of the same class, and each sample with itself. If `across_streams` is true,
    they are the pairs of samples that are real in both streams.
    """
    if across_streams:
        is_real = (x_fake == 0) & (y_fake == 0)
        return is_real[:, None] & is_real
    return (x_fake[:, None] == y_fake) | torch.eye(len(x_fake), dtype=torch.bool, device=x_fake.device)


def code_loss(x: Tensor, y: Tensor, weights: Tensor, quantise: Callable[[Tensor], Tensor] | None) -> Tensor:
    """Return the cross-entropy between the soft labels `weights` and the similarities of the codes `x` and `y`.

    The similarity is the mean product of the codes after `quantise`, or their cosine if `quantise` is None.
    """
    with torch.autocast(x.device.type, enabled=False):
        x = x.float()
        y = y.float()
        similarity = quantise(x) @ quantise(y).T / x.shape[-1] if quantise else F.normalize(x) @ F.normalize(y).T
        return -(weights * (similarity / CODE_TEMPERATURE).log_softmax(dim=-1)).sum(dim=-1).mean()


def _normalize_codes(codes: Tensor, quantize: bool) -> Tensor:
    """Return `codes` with unit L2 norm, binarized if `quantize` is true."""
    if quantize:
        return sign_straight_through(codes.float()) / codes.shape[-1] ** 0.5
    return F.normalize(codes.float(), dim=-1)


def step_loss(x: Tensor, y: Tensor, weights: Tensor | None, identity_mix: float, quantise: bool, reach: int) -> Tensor:
    """Return the WFA loss between two streams' per-step codes `x` and `y`, each [windows, steps, bits].

    A step's negatives are the other steps of all windows. Its positive is the same step of the other stream, at the
    lag of at most `reach` steps that fits its window best. If the soft labels `weights` are given, the loss on the
    positive has the weight `identity_mix`, and the cross-entropy with `weights` has the remainder.
    """
    with torch.autocast(x.device.type, enabled=False):
        x = _normalize_codes(x, quantise)
        y = _normalize_codes(y, quantise)
        similarity = x.flatten(0, 1) @ y.flatten(0, 1).T / STEP_TEMPERATURE
        log_probabilities = (similarity.log_softmax(dim=0) + similarity.log_softmax(dim=1)) / 2
        within_window = log_probabilities.view(*x.shape[:2], *y.shape[:2]).diagonal(0, 0, 2).movedim(-1, 0)
        lags = range(-reach, reach + 1)
        by_lag = torch.stack([within_window.diagonal(lag, 1, 2).mean(dim=1) for lag in lags], dim=1)
        lag_weights = (by_lag.detach() / LAG_TEMPERATURE).softmax(dim=1)
        matched_loss = -(lag_weights * by_lag).sum(dim=1).mean()
        if weights is None:
            return matched_loss
        return identity_mix * matched_loss - (1 - identity_mix) * (weights * log_probabilities).sum(dim=1).mean()

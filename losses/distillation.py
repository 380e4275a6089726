"""Feature distillation. Targets are detached, because the embeddings could otherwise collapse to a constant."""

from torch import Tensor
from torch.nn import functional as F


def embedding_error(prediction: Tensor, target: Tensor) -> Tensor:
    """Return each sample's mean squared error between `prediction` and the layer-normalized `target`.

    The normalization gives the targets of all streams the same scale.
    """
    normalized_target = F.layer_norm(target.detach().float(), target.shape[-1:])
    return F.mse_loss(prediction.float(), normalized_target, reduction="none").flatten(1).mean(dim=1)

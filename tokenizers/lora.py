"""Low-rank adaptation (LoRA) of linear and convolutional layers."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

ORIGINAL_WEIGHT_SUFFIX = "parametrizations.weight.original"  # torch's name for the `weight` of a parametrized layer


class LowRankUpdate(nn.Module):
    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        fan_in = weight[0].numel()
        self.down = nn.Parameter(torch.randn(rank, fan_in) / fan_in**0.5)
        self.up = nn.Parameter(torch.zeros(len(weight), rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.up @ self.down).view_as(weight)


def add_lora(layer: nn.Linear | nn.Conv2d, rank: int) -> None:
    parametrize.register_parametrization(layer, "weight", LowRankUpdate(layer.weight, rank), unsafe=True)


def is_lora(parameter_name: str) -> bool:
    return parameter_name.endswith((".up", ".down"))


def merge_lora(network: nn.Module) -> None:
    """Merge every low-rank update in `network` into its weight, for inference."""
    for layer in list(network.modules()):
        if parametrize.is_parametrized(layer, "weight"):
            parametrize.remove_parametrizations(layer, "weight")


def map_to_lora_names(state: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Rename the weights in `state` that `network` has parametrized with a low-rank update."""
    lora_names = {
        name.replace(ORIGINAL_WEIGHT_SUFFIX, "weight"): name
        for name in network.state_dict()
        if name.endswith(ORIGINAL_WEIGHT_SUFFIX)
    }
    return {lora_names.get(name, name): tensor for name, tensor in state.items()}

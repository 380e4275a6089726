"""The interface that a network implements for training, inference and plots."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from avdetect.data.batch import Batch
from avdetect.models.config import Subset
from avdetect.models.config import subsets_of as subsets_of
from avdetect.recipes.base import Recipe
from avdetect.utils.backbones import Backbone
from avdetect.utils.settings import Settings


@dataclass
class Output:
    logits: Tensor  # [windows, subsets], in `subsets_of` order; NaN where a window has none of a subset's streams
    features: dict[str, Tensor] = field(default_factory=dict)  # [windows, n] each; the key "features" is required
    details: dict[str, Tensor] = field(default_factory=dict)  # [windows] each, averaged into a result's `details`
    # Forgery probabilities: "video" is [windows, rows, columns] over the crop, and "audio" is [windows, times].
    maps: dict[str, Tensor] = field(default_factory=dict)
    # Per face stream, [windows, lags]: the agreement of its hash codes with the audio's, from early audio to late
    # audio. NaN where a window lacks either stream.
    agreement: dict[str, Tensor] = field(default_factory=dict)


class Network(nn.Module, ABC):
    """A detector's network. It takes a recipe's unnormalized arrays, and a higher logit means fake.

    `avdetect.research` exports this class, so its method and field names are public API.
    """

    streams: Subset
    settings_type: ClassVar[type[Settings]]
    recipe_type: ClassVar[type[Recipe]]
    detects: str  # completes the sentence "Looks for ..."
    attention_caption: ClassVar[str] = "Attention"  # names the tokens whose attention is plotted
    cpu_batch: ClassVar[int] = 8  # default batch sizes for inference
    gpu_batch: ClassVar[int] = 64

    def __init__(self, settings: Any, recipe: Any) -> None:
        super().__init__()
        self.settings = settings
        self.recipe = recipe

    @abstractmethod
    def forward(self, batch: Batch) -> Output: ...

    def backbones(self) -> list[Backbone]:
        """Return the pretrained files from which training starts."""
        return []

    def frozen_backbones(self) -> list[Backbone]:
        """Return the backbones that supply frozen tensors, which a saved model can omit."""
        return self.backbones()

    def pretrained_state(self, files: dict[Backbone, Path]) -> dict[str, Tensor]:
        """Return the entries of this network's state dict that come from the backbone `files`."""
        return {}

    def is_pretrained(self, parameter: str) -> bool:
        """Return whether the parameter named `parameter` trains at the backbone's learning rate."""
        return False

    def lr_scale(self, parameter: str) -> float:
        """Return the learning rate multiplier of the parameter named `parameter`."""
        return 1.0

    def compile_hot_parts(self) -> None:
        """Apply `torch.compile` to the layers for which a long run amortizes the compilation time."""

    def optimise(self, fast: bool) -> None:
        """Convert the loaded network in place, on its device, for inference only.

        `fast` allows 16-bit arithmetic and compilation.
        """

    def attention_by_head(self, batch: Batch) -> dict[str, Tensor]:
        """Return the attention of the classifying tokens for the rows of `batch.inputs`, as [rows, layers, heads, ...].

        The last dimensions are [time, height, width] for "video", [bands from low to high, time] for "audio" and
        [time] for "landmarks". A stream that is masked from those tokens has zeros.
        """
        return {}

    def attention(self, batch: Batch) -> dict[str, Tensor]:
        """Return `attention_by_head`, averaged over layers and heads."""
        return {stream: maps.mean(dim=(1, 2)) for stream, maps in self.attention_by_head(batch).items()}

"""A network of one stem and its auxiliary head: the frame and voice classifiers, and HashFormer's stem training."""

from pathlib import Path
from typing import Self

from pydantic import Field
from torch import Tensor

from avdetect.models.base import Batch, Network, Output, Subset
from avdetect.models.convolution import fold_batch_norms
from avdetect.models.linear import use_fast_linears
from avdetect.models.stem_settings import AnyStem
from avdetect.recipes.talking import TalkingRecipe
from avdetect.tokenizers.base import StemOutput
from avdetect.tokenizers.lora import is_lora, map_to_lora_names, merge_lora
from avdetect.utils.backbones import Backbone
from avdetect.utils.errors import AvdetectError
from avdetect.utils.settings import Settings


class StemClassifierSettings(Settings):
    stem: AnyStem
    width: int = Field(default=128, ge=8, le=4096)

    def pin_revisions(self) -> Self:
        return self.model_copy(update={"stem": self.stem.pin_revisions()})


class StemClassifier(Network):
    streams: Subset = ("video", "audio", "landmarks")  # an instance has only its stem's stream
    settings_type = StemClassifierSettings
    recipe_type = TalkingRecipe

    def __init__(self, settings: StemClassifierSettings, recipe: TalkingRecipe) -> None:
        super().__init__(settings, recipe)
        self.stem = settings.stem.build_stem(recipe, settings.width)
        if not self.stem.has_head:
            raise AvdetectError(f"network.stem has the kind {settings.stem.kind}, which has no auxiliary head")
        self.streams = (self.stem.stream,)
        self.detects = "synthetic voices" if self.stem.stream == "audio" else "forged faces"

    def run_stem(self, batch: Batch) -> StemOutput:
        """Run the stem on the cached features of `batch` if it has any, and otherwise on its inputs."""
        if not batch.features:
            return self.stem(self.stem.extract_features(batch.inputs))
        (features,) = batch.features.values()
        return self.stem(features.float())

    def forward(self, batch: Batch) -> Output:
        features = self.stem.extract_features(batch.inputs)
        pooled = features.reshape(len(features), -1, features.shape[-1]).mean(dim=1)
        return Output(self.stem(features).logit[:, None], {"features": pooled, self.stem.stream: pooled})

    def backbones(self) -> list[Backbone]:
        backbone = self.stem.get_backbone()
        return [backbone] if backbone else []

    def pretrained_state(self, files: dict[Backbone, Path]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for path in files.values():
            state |= {f"stem.{name}": tensor for name, tensor in self.stem.load_pretrained_state(path).items()}
        return map_to_lora_names(state, self)

    def is_pretrained(self, parameter: str) -> bool:
        return ".encoder." in parameter and not is_lora(parameter)

    def optimise(self, fast: bool) -> None:
        merge_lora(self)
        use_fast_linears(self)
        fold_batch_norms(self)

"""The torch API for custom detectors and training loops."""

from avdetect.data.dataset import WindowDataset
from avdetect.data.samples import Example, Sample
from avdetect.losses import wfa
from avdetect.losses.classification import known_bce, known_focal, token_bce
from avdetect.losses.distillation import embedding_error
from avdetect.models.base import Batch, Network, Output, subsets_of
from avdetect.models.registry import register
from avdetect.recipes.base import Recipe
from avdetect.recipes.shield import ShieldRecipe
from avdetect.recipes.still import StillRecipe
from avdetect.recipes.talking import TalkingRecipe
from avdetect.utils.settings import Settings

__all__ = [
    "Batch",
    "Example",
    "Network",
    "Output",
    "Recipe",
    "Sample",
    "Settings",
    "ShieldRecipe",
    "StillRecipe",
    "TalkingRecipe",
    "WindowDataset",
    "embedding_error",
    "known_bce",
    "known_focal",
    "register",
    "subsets_of",
    "token_bce",
    "wfa",
]

"""The input of the still-image detectors: the full image, resized to a square."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import Field

from avdetect.media.images import read_image
from avdetect.recipes.base import Progress, Recipe, Window


class StillRecipe(Recipe):
    medium = "image"

    size: int = Field(default=224, ge=16, le=1024)

    def read(self, path: Path, limit: int | None = None) -> Iterator[Window | Progress]:
        image, notes = read_image(path)
        resized = image.resize((self.size, self.size), Image.Resampling.BILINEAR)
        yield Window(0, 0, {"image": np.array(resized)})
        yield Progress(0, 0, notes=notes)


class ThumbnailRecipe(StillRecipe):
    size: int = Field(default=32, ge=16, le=1024)

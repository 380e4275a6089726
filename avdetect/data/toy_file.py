"""Write a single toy file that a given recipe can read."""

from pathlib import Path

from PIL import Image

from avdetect.data.toy import load_portrait, synthesize_toy_voice, toy_frames
from avdetect.media.writer import write_clip
from avdetect.recipes.base import Recipe
from avdetect.utils.files import name_write_errors

MIN_SECONDS = 3


def write_toy_file(recipe: Recipe, directory: Path) -> Path:
    """Write an image or a clip for `recipe` into `directory`, and return its path."""
    if recipe.medium == "image":
        path = directory / "toy.png"
        with name_write_errors(directory):
            Image.fromarray(load_portrait()).save(path)
        return path
    seconds = max(getattr(recipe, "seconds", 0), MIN_SECONDS)
    return write_clip(directory / "toy.mp4", toy_frames(seconds), synthesize_toy_voice(seconds))

"""Pretrained weight files, each identified by its Hugging Face repository and its SHA-256."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_file_sha256, is_out_of_space, name_write_errors

DIRECTORY_VARIABLE = "AVDETECT_BACKBONES"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def download_file(repository: str, filename: str, hint: str, revision: str | None = None) -> Path:
    """Return the local path of `filename` in a Hugging Face `repository`, downloading it only if it is not cached.

    `hint` is appended to the error message if the download fails.
    """
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    try:
        cached_path = try_to_load_from_cache(repository, filename, revision=revision)
        if isinstance(cached_path, str):
            return Path(cached_path)
        with name_write_errors(Path(constants.HF_HUB_CACHE)):
            return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # the hub client also raises the exceptions of its HTTP library
        if is_out_of_space(error):
            raise
        raise AvdetectError(f"cannot download {filename} of {repository} ({type(error).__name__}). {hint}") from error


def locate_backbone_file(repository: str, filenames: Sequence[str], revision: str | None = None) -> Path:
    """Return the first of `filenames` that `repository` contains. If AVDETECT_BACKBONES is set, search only there."""
    directory = os.environ.get(DIRECTORY_VARIABLE)
    if directory:
        paths = [Path(directory, repository, filename) for filename in filenames]
        for path in paths:
            if path.is_file():
                return path
        raise AvdetectError(f"{DIRECTORY_VARIABLE} is set, but {paths[0]} does not exist")
    errors = []
    for filename in filenames:
        hint = f"To work offline, save it as DIR/{repository}/{filename} and set {DIRECTORY_VARIABLE}=DIR."
        try:
            return download_file(repository, filename, hint, revision)
        except AvdetectError as error:
            errors.append(error)
    raise errors[0]


def read_tensors(path: Path) -> dict[str, Tensor]:
    return torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)


@dataclass(frozen=True)
class Backbone:
    repository: str
    revision: str | None
    sha256: str
    filename: str = WEIGHT_FILES[0]

    def fetch_weights(self) -> Path:
        """Return the path of the weights file, after verifying its SHA-256."""
        path = locate_backbone_file(self.repository, [self.filename], self.revision)
        if compute_file_sha256(path) != self.sha256:
            raise AvdetectError(f"{path} is not the expected backbone (SHA-256 {self.sha256}); download it again")
        return path


DINOV2_SMALL = Backbone(
    "timm/vit_small_patch14_dinov2.lvd142m",
    "4610ca143709d58a633b6397a74412c2c3842454",
    "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
)
WHISPER_TINY = Backbone(
    "openai/whisper-tiny",
    "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "7ebd0e69e78190ffe1438491fa05cc1f5c1aa3a4c4db3bc1723adbb551ea2395",
)
WAV2VEC2_BASE = Backbone(
    "facebook/wav2vec2-base-960h",
    "22aad52d435eb6dbaf354bdad9b0da84ce7d6156",
    "8aa76ab2243c81747a1f832954586bc566090c83a0ac167df6f31f0fa917d74a",
)
MOBILENET_V3 = Backbone(
    "timm/mobilenetv3_large_100.ra_in1k",
    "96f46a1c52932f27492dff66c72378eb99b443a7",
    "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
)
VIT_BASE = Backbone(
    "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "063c6c38a5d8510b2e57df480445e94b231dad2c",
    "32aa17d6e17b43500f531d5f6dc9bc93e56ed8841b8a75682e1bb295d722405b",
)

"""Retrain the bundled models: split the manifests by source, then train HashFormer and SHIELD-V. It resumes.

Usage: python scripts/train_starter.py OUT MANIFEST...
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
import yaml
from safetensors.torch import load_file, save_file

import avdetect
from avdetect.cli import run_job
from avdetect.data.combine import combine_manifests
from avdetect.data.manifest import write_manifest
from avdetect.media.suffixes import VIDEO_SUFFIXES
from avdetect.models.decision import UNTRAINED_DECISION
from avdetect.models.serialization import Model, build_network, load_model
from avdetect.training.config import BUILT_IN_CONFIG_DIRECTORY, load_config
from avdetect.utils.backbones import MOBILENET_V3
from avdetect.utils.errors import AvdetectError

TERMS = "This model is for non-commercial research. It misses some fakes, so finding no signs does not clear a clip."

# SHIELD-V's CNN is trained as a full-depth stem, at the size of a face in SHIELD-V's crop. A sample then has a tenth
# of the pixels, and a blend's mask supervises each cell.
SHIELD_CNN_OVERRIDES = [
    "network.stems.frames={depth: 5, field: 224, size: 144, cells: 5}",
    "stem_training.frames={epochs: 4, backbone_rate: 5.0e-4}",
]


def split_by_source(manifests: list[Path]) -> pd.DataFrame:
    sources = yaml.safe_load((BUILT_IN_CONFIG_DIRECTORY / "splits" / "starter.yaml").read_bytes())
    val_sources = [name for names in sources["val"].values() for name in names]
    test_sources = [name for names in sources["test"].values() for name in names]
    clips, dropped = combine_manifests(manifests, None, test_sources, val_sources, ())
    print(f"{len(clips)} clips; {len(dropped)} more are excluded because their person is in a held-out source")
    return clips


def select_face_clips(clips: pd.DataFrame) -> pd.DataFrame:
    """Return the videos in `clips`, labeled by the face alone."""
    faces = clips[clips["path"].str.endswith(tuple(VIDEO_SUFFIXES))]
    return faces.assign(fake=faces["video_fake"] == 1, audio_fake=float("nan"))


def write_initial_shield(encoder: torch.nn.Module, directory: Path) -> None:
    """Write a SHIELD-V whose CNN is the stem's `encoder`. Both are MobileNetV3-Large."""
    config = load_config("shield-v-starter")
    torch.manual_seed(config.training.seed)
    network = build_network(config.architecture, config.network, config.recipe, "config")
    tuned = {name.removeprefix("model."): tensor.contiguous() for name, tensor in encoder.state_dict().items()}
    with TemporaryDirectory() as temporary_directory:
        weights_path = Path(temporary_directory, "cnn.safetensors")
        save_file(load_file(MOBILENET_V3.fetch_weights()) | tuned, weights_path)
        network.load_state_dict(network.state_dict() | network.pretrained_state({MOBILENET_V3: weights_path}))
    model_config = config.build_model_config().model_copy(update={"decisions": {"video": UNTRAINED_DECISION}})
    Model(network, model_config).save(directory)


def train_shield(output_directory: Path) -> Path:
    initial_directory = output_directory / "shield-start"
    if not initial_directory.exists():
        pipeline = avdetect.Experiment("starter", output_directory / "manifest.csv", SHIELD_CNN_OVERRIDES).pipeline
        if not pipeline.train_stem("frames", output_directory / "logs"):
            raise AvdetectError("SHIELD-V needs real and fake faces")
        write_initial_shield(pipeline.stems["frames"].encoder, initial_directory)
    overrides = ["network.freeze_cnn=true"]
    return avdetect.train(
        "shield-v-starter",
        output_directory / "faces.csv",
        output_directory / "shield-run",
        overrides,
        init=initial_directory,
    )


def write_bundle(model_directory: Path, directory: Path, **changes: object) -> None:
    if not directory.exists():
        model = load_model(model_directory)
        model.config = model.config.model_copy(update={"notes": [TERMS], **changes})
        model.save(directory, portable=True)
    print(f"To bundle it, copy {directory} into avdetect/weights/")


def main(output_directory: Path, manifests: list[Path]) -> None:
    clips = split_by_source(manifests)
    write_manifest(clips, output_directory / "manifest.csv")
    write_manifest(select_face_clips(clips), output_directory / "faces.csv")
    starter = avdetect.train("starter", output_directory / "manifest.csv", output_directory / "run")
    write_bundle(starter, output_directory / "starter")
    # Resetting `network` clears `freeze_cnn`, so that fine-tuning the bundled model also trains its CNN.
    write_bundle(train_shield(output_directory), output_directory / "shield-v-starter", network={})


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    run_job(lambda: main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]]))

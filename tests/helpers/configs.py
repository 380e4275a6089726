"""Overrides that shrink a built-in config to toy size."""

from avdetect.training.config import load_config

MINIMAL_TRAINING = "{epochs: 1, samples: 2, batch_size: 2, accumulate: 1, probe_samples: 2, precision: 32-true}"
SMALL_STEMS = [
    "network.stems.frames={backbone: timm/resnet18.a1_in1k, depth: 2}",
    "network.stems.speech={backbone: openai/whisper-tiny, depth: 1}",
    "network.stems.spectrum={backbone: timm/resnet18.a1_in1k, depth: 2}",
]
SIZE_OVERRIDES = {
    "face-encoder": ["network.stem={backbone: timm/resnet18.a1_in1k, depth: 2}"],
    "hashformer-large": [*SMALL_STEMS, "network.depth=1"],
    "hashformer-published": ["network.depth=1"],
    "shield-v-card": ["recipe={frames: 2, min_seconds: 1}"],
    "vit-spoof": ["recipe.size=32", "network={pretrained: false, width: 32, depth: 1, heads: 2}"],
    "voice-classifier": ["network.stem={backbone: openai/whisper-tiny, depth: 1}"],
    "voice-encoder": ["network.stem={backbone: openai/whisper-tiny, depth: 1}"],
}


def get_toy_overrides(name):
    config = load_config(name)
    overrides = [f"training={MINIMAL_TRAINING}", "data.windows=1", "calibrate=false", *SIZE_OVERRIDES.get(name, [])]
    overrides += [f"stem_training.{stem}={MINIMAL_TRAINING}" for stem in config.stem_training]
    for stem, head in config.head_training.items():
        if head.plain_samples:
            overrides.append(f"head_training.{stem}.plain_samples=2")
    if config.training.kept_samples:
        overrides.append("training.kept_samples=4")
    if config.training.plain_samples:
        overrides.append("training.plain_samples=2")
    return overrides

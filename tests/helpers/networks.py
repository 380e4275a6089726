"""Build small HashFormer networks and random inputs for them."""

import numpy as np
import torch

from avdetect.data.labels import Labels
from avdetect.data.samples import Sample, collate_samples
from avdetect.models.base import Batch
from avdetect.models.hashformer.network import STREAMS, get_contents
from avdetect.models.serialization import build_network, load_pretrained_state
from avdetect.recipes.base import Window
from avdetect.training.config import load_config


def build_hashformer(name="toy", overrides=()):
    torch.manual_seed(0)
    config = load_config(name, overrides).pin_revisions()
    network = build_network(config.architecture, config.network, config.recipe, "test")
    network.load_state_dict(network.state_dict() | load_pretrained_state(network))
    for head in (network.clip_head, *(head.linear for head in network.stream_heads.values())):
        torch.nn.init.normal_(head.weight, std=0.3)
    return network.eval(), config


def make_window(recipe, seed, streams=STREAMS, voice_over=False):
    rng = np.random.default_rng(seed)
    inputs = {
        "video": rng.integers(0, 256, (len(recipe.crops), recipe.size, recipe.size, 3), np.uint8),
        "audio": rng.standard_normal(recipe.samples, np.float32) * np.linspace(0.1, 1, recipe.samples, dtype="f4"),
        "landmarks": rng.random((recipe.frames, 468, 3), np.float32),
        "mouth": rng.integers(0, 256, (recipe.frames, 48, 48), np.uint8),
    }
    return Window(0, 1, inputs, voice_over=voice_over).select_streams(streams)


def compute_logits(network, *windows):
    with torch.no_grad():
        return network(Batch.stack_windows(windows, STREAMS)).logits


def make_example(windows, labels, views=1):
    """Collate `windows` into a training example. If `views` is 2, the second view is each window reversed in time."""
    reversed_windows = [
        Window(0, 1, {name: array[::-1].copy() for name, array in window.inputs.items()}) for window in windows
    ]
    samples = []
    for window, label in zip([*windows, *reversed_windows][: views * len(windows)], labels * views, strict=True):
        masks = {
            "video": np.full((len(window.inputs.get("video", ())), 14, 14), label, "f4"),
            "audio": np.full(25, label, "f4"),
        }
        synced = not label and "audio" in window.inputs and len(window.streams) > 1
        masks = {stream: mask for stream, mask in masks.items() if stream in window.inputs}
        samples.append(Sample(window, Labels(*[label] * 4), synced, masks))
    return collate_samples(samples, STREAMS)


def encode_batch(network, batch):
    return network.encode_streams(batch, get_contents(network.run_stems(batch)))

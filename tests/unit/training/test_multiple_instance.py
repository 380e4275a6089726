"""The logits that a stream is pooled with under a multiple-instance label."""

from types import SimpleNamespace

import torch

from avdetect.data.batch import Batch
from avdetect.data.labels import Labels
from avdetect.data.samples import build_example
from avdetect.models.hashformer.network import STREAMS
from avdetect.training.multiple_instance import UNOBSERVED_VOICE_LOGIT, get_dropped_logits, get_other_logits

NAN = torch.nan
UNATTRIBUTED = Labels(NAN, NAN, NAN, 1)
REAL = Labels(0, 0, 0, 0)
STREAM_LOGITS = {"video": -3.0, "audio": -1.0, "landmarks": 4.0}


def compute_other_logits(present_streams, retained_streams, labels=UNATTRIBUTED):
    """Return an example with one sample for each entry of the two lists, and its other logits by stream."""
    sample_count = len(present_streams)
    present = {stream: torch.tensor([stream in streams for streams in present_streams]) for stream in STREAMS}
    batch = Batch(inputs={}, present=present, voice_over=torch.zeros(sample_count, dtype=torch.bool))
    samples = [SimpleNamespace(labels=labels, synced=False, masks={})] * sample_count
    example = build_example(batch, samples, retained_streams)
    logits = {stream: torch.full([sample_count], logit) for stream, logit in STREAM_LOGITS.items()}
    return example, {stream: get_other_logits(example, stream, logits) for stream in STREAMS}


def assert_logits(actual, expected):
    torch.testing.assert_close(actual, torch.tensor(expected), equal_nan=True)


def test_stream_is_pooled_with_other_track():
    present_streams = [STREAMS, ["video", "audio"], ["audio"], ["video"]]
    _, other_logits = compute_other_logits(present_streams, present_streams)
    assert_logits(other_logits["audio"], [-3, -3, NAN, NAN])
    assert_logits(other_logits["video"], [-1, -1, NAN, UNOBSERVED_VOICE_LOGIT])


def test_clip_logit_is_pooled_with_dropped_track():
    retained_streams = [STREAMS, ["video", "landmarks"], ["landmarks"], ["audio"], ["audio", "landmarks"]]
    present_streams = [STREAMS] * len(retained_streams)
    assert_logits(get_dropped_logits(*compute_other_logits(present_streams, retained_streams)), [NAN, -1, -1, -3, NAN])
    assert get_dropped_logits(*compute_other_logits(present_streams, retained_streams, REAL)).isnan().all()

import math
from collections import Counter
from types import SimpleNamespace

import cv2
import numpy as np
import pandas as pd
import pytest

from avdetect.data import pseudo
from avdetect.data.augment import AUGMENTATIONS
from avdetect.data.cache import WindowCache
from avdetect.data.labels import Labels, select_label_tracks
from avdetect.data.manifest import read_manifest
from avdetect.data.prepare import prepare_clips
from avdetect.data.samples import DataSettings, SampleDataset, filter_by_streams
from avdetect.data.sampling import PairSampler, SampleSpec
from avdetect.data.toy import synthesize_toy_voice
from avdetect.media.writer import AUDIO_DELAYS, roundtrip_audio_codec, write_clip
from avdetect.recipes.talking import TalkingRecipe
from avdetect.utils.errors import AvdetectError
from avdetect.utils.locations import get_cache_directory

NAN = math.nan
ALL_STREAMS = ("video", "audio", "landmarks")


def make_row(fake=True, video=NAN, audio=NAN, video_spans="", audio_spans=""):
    return SimpleNamespace(
        fake=fake, video_fake=video, audio_fake=audio, video_spans=video_spans, audio_spans=audio_spans
    )


@pytest.mark.parametrize(
    ("clip", "tracks", "retained_streams", "target"),
    [
        (make_row(video=1, audio=0), ALL_STREAMS, ["audio"], 0),
        (make_row(video=1, audio=0), ALL_STREAMS, ["landmarks"], 1),
        (make_row(video=0, audio=1), ALL_STREAMS, ["video", "landmarks"], 0),
        (make_row(video=0, audio=1), ALL_STREAMS, ALL_STREAMS, 1),
        (make_row(video=1), ALL_STREAMS, ["audio"], NAN),
        (make_row(), ALL_STREAMS, ["video"], NAN),
        (make_row(), ALL_STREAMS, ["video", "audio"], 1),
        (make_row(), ["video"], ["video"], 1),
        (make_row(), ["audio"], ["audio"], 1),
        (make_row(), [], ["image"], 1),
        (make_row(video=0, audio=1), ["video"], ["video"], 0),
        (make_row(False, 0, 0), ALL_STREAMS, ALL_STREAMS, 0),
    ],
)
def test_target_depends_on_retained_streams(clip, tracks, retained_streams, target):
    np.testing.assert_equal(Labels.derive_from_row(clip, tracks).get_subset_label(retained_streams), target)


@pytest.mark.parametrize(
    ("tracks", "streams", "stream", "expected"),
    [
        (["video", "audio"], ALL_STREAMS, "audio", NAN),
        (["video", "audio"], ["audio"], "audio", NAN),
        (["audio"], ["audio"], "audio", 1),
        (["video", "audio"], ALL_STREAMS, "video", NAN),
        (["video", "audio"], ["video"], "video", 1),
    ],
)
def test_fake_video_without_stream_labels_never_labels_voice(tracks, streams, stream, expected):
    labels = Labels.derive_from_row(make_row(), select_label_tracks(tracks, streams))
    np.testing.assert_equal(labels.get_subset_label([stream]), expected)
    assert labels.is_unattributed == math.isnan(expected)


def test_windows_of_partly_fake_clip_are_labeled_by_spans():
    clip = make_row(video=1, audio=0, video_spans="1.2-1.9")
    assert [
        Labels.derive_from_row(clip, ALL_STREAMS, (start, start + 1)).get_subset_label(ALL_STREAMS)
        for start in (0, 1, 2)
    ] == [
        0,
        1,
        0,
    ]


def make_clips(group_count=6, methods=("swap", "lips")):
    rows = []
    for group in range(group_count):
        for recording in range(2):
            real = f"{group}-{recording}"
            streams = frozenset(ALL_STREAMS if recording else ["video", "landmarks"])
            rows.append((real, "", False, 0, str(group), "", "set", streams))
            rows += [
                (f"{real}-{method}", real, True, 1, str(group), method, "set", frozenset(ALL_STREAMS))
                for method in methods
            ]
    columns = ["path", "original", "fake", "video_fake", "group", "method", "dataset", "streams"]
    return pd.DataFrame(rows, columns=columns).assign(face_size=200.0)


def test_fake_is_paired_with_original_and_same_streams():
    clips = make_clips()
    sampler = PairSampler(clips, seed=1)
    methods = Counter()
    for pair_index in range(96):
        pair = sampler.sample_pair(pair_index)
        real, fake = sorted((clips.loc[spec.clip_index] for spec in pair), key=lambda clip: clip.fake)
        assert fake.original == real.path
        assert pair[0].streams == pair[1].streams == real.streams
        if pair_index % 2 == 0:
            methods[fake.group, fake.method] += 1
    assert len(methods) == 12
    assert set(methods.values()) == {4}


def test_pairs_have_matching_face_sizes():
    clips = make_clips(40).assign(original="", group=lambda rows: rows.path, dataset=lambda rows: rows.path)
    is_large = (clips.index % 5 > 0) == clips.fake  # four in five fakes, and one in five real clips
    clips["face_size"] = np.where(is_large, 400.0, 100.0)
    specs = PairSampler(clips, 0).sample_batch(0, 1000)
    face_sizes = clips.face_size[[spec.clip_index for spec in specs]].to_numpy().reshape(-1, 2)
    assert np.mean(face_sizes[:, 0] == face_sizes[:, 1]) > 0.6  # random pairing gives a third
    assert [spec.face_size for spec in specs] == face_sizes.min(axis=1).repeat(2).tolist()


def test_beauty_smooths_some_faces_and_leaves_others_unchanged():
    frames = np.random.default_rng(0).integers(120, 136, (2, 64, 64, 3), np.uint8)
    outputs = [
        AUGMENTATIONS["beauty"][0]({"video": frames}, np.random.default_rng(seed))["video"] for seed in range(40)
    ]
    changed = [output for output in outputs if not np.array_equal(output, frames)]
    assert 4 <= len(changed) <= 16 and all(output.std() < frames.std() / 2 for output in changed)


def test_rank_batches_partition_single_process_batch():
    sampler = PairSampler(make_clips(), seed=1)
    assert sampler.sample_batch(3, 4, 0, 2) + sampler.sample_batch(3, 4, 1, 2) == sampler.sample_batch(3, 8)
    assert [spec.clip_index for spec in sampler.sample_batch(0, 16)] != [
        spec.clip_index for spec in PairSampler(make_clips(), 2).sample_batch(0, 16)
    ]


def test_real_clips_alone_require_pseudo_fakes():
    clips = make_clips(methods=())
    with pytest.raises(AvdetectError, match="pseudo_share"):
        PairSampler(clips, 0)
    specs = PairSampler(clips, 0, pseudo_probability=0.1, pseudo_kinds=["face"]).sample_batch(0, 8)
    assert [spec.pseudo_kind for spec in specs] == [None, "face"] * 4


@pytest.fixture(scope="module")
def toy_clips(toy_manifest):
    rows = read_manifest(toy_manifest).head(8)
    return filter_by_streams(
        prepare_clips(rows, WindowCache(get_cache_directory(), TalkingRecipe(size=64), 2)).clips, ALL_STREAMS
    )


def test_stream_dropout_retains_one_stream_and_updates_target(toy_clips):
    samples = SampleDataset(
        toy_clips, ALL_STREAMS, TalkingRecipe(size=64), DataSettings(stream_dropout=0.5), view_count=1
    )
    specs = PairSampler(toy_clips, 0).sample_batch(0, 200)
    example = samples.collate([samples[spec] for spec in specs])
    rows = toy_clips.loc[[spec.clip_index for spec in specs]]
    video, audio, landmarks = example.stream_mask.numpy().T
    assert len({tuple(retained_streams) for retained_streams in example.stream_mask.tolist()}) == 7
    expected = ((video | landmarks) & (rows.video_fake == 1)) | (audio & (rows.audio_fake == 1))
    assert example.target.tolist() == expected.astype(float).tolist()


@pytest.mark.parametrize(
    ("kind", "stream"), [("face", "video"), ("mouth", "video"), ("voice", "audio"), ("mismatch", "audio")]
)
def test_pseudo_fake_changes_one_stream(toy_clips, kind, stream):
    samples = SampleDataset(toy_clips, ALL_STREAMS, TalkingRecipe(size=64), DataSettings(), view_count=1)
    real = samples.rows[0].entry.load_window(0)
    real.voice_over = False
    pseudo_fake = samples.create_pseudo_fake(samples.rows[0], real, kind, slice(None), np.random.default_rng(0))
    assert [name for name in ALL_STREAMS if not np.array_equal(pseudo_fake.inputs[name], real.inputs[name])] == [stream]
    assert ("mask" in pseudo_fake.inputs) == (stream == "video")
    assert pseudo.LABELS[kind].get_subset_label(ALL_STREAMS) == 1
    assert pseudo.LABELS[kind].get_subset_label([stream]) == (kind != "mismatch")
    if kind == "mouth":
        np.testing.assert_array_equal(pseudo_fake.inputs["video"][:, :16], real.inputs["video"][:, :16])


def test_blend_mask_stays_aligned_through_paired_augmentation(toy_clips):
    real = toy_clips[~toy_clips.fake].reset_index(drop=True)
    samples = SampleDataset(real, ALL_STREAMS, TalkingRecipe(size=64), DataSettings(augmentation="sharing"))
    sampler = PairSampler(real, 0, pseudo_probability=1, pseudo_kinds=["mouth"])
    inside = []
    outside = []
    for pair_index in range(20):
        original, blend = map(samples.load_sample, sampler.sample_pair(pair_index))
        assert original.synced and not blend.synced and not original.masks["video"].any()
        difference = cv2.absdiff(original.window.inputs["video"][0], blend.window.inputs["video"][0]).mean(axis=-1)
        mask = cv2.resize(blend.masks["video"][0], (64, 64))
        inside.append(difference[mask > 0.5].mean())
        outside.append(difference[mask == 0].mean())
    assert np.mean(inside) > 4 * np.mean(outside)


@pytest.mark.parametrize("augmentation", ["sharing", "beauty"])
def test_only_sharing_downscales_larger_face_of_pair(toy_clips, monkeypatch, augmentation):
    monkeypatch.setitem(AUGMENTATIONS, augmentation, AUGMENTATIONS["none"])
    samples = SampleDataset(toy_clips, ALL_STREAMS, TalkingRecipe(size=64), DataSettings(augmentation=augmentation))
    specs = (SampleSpec(0, (0, 0, 0), 0, frozenset(ALL_STREAMS), face_size=size) for size in (math.inf, 24))
    full_sharpness, sharpness = (
        cv2.Laplacian(samples.load_sample(spec).window.inputs["video"][0], cv2.CV_32F).std() for spec in specs
    )
    assert sharpness < full_sharpness / 2 if augmentation == "sharing" else sharpness == full_sharpness


def test_background_audio_is_added_to_both_classes(toy_clips, monkeypatch):
    monkeypatch.setitem(AUGMENTATIONS, "sharing", AUGMENTATIONS["none"])
    baseline, augmented = (
        SampleDataset(toy_clips, ("audio",), TalkingRecipe(size=64), DataSettings(augmentation=name))
        for name in ("none", "sharing")
    )
    specs = PairSampler(toy_clips, 0).sample_batch(0, 120)
    baseline_audio = baseline.collate([baseline[spec] for spec in specs]).batch.inputs["audio"]
    augmented_audio = augmented.collate([augmented[spec] for spec in specs]).batch.inputs["audio"]
    changed = (baseline_audio != augmented_audio).any(dim=1)
    assert changed[::2].tolist() == changed[1::2].tolist() and 0.1 < changed.float().mean() < 0.4


def test_spans_select_cached_windows_and_set_audio_mask(tmp_path):
    write_clip(tmp_path / "long.m4a", samples=synthesize_toy_voice(30))
    manifest = tmp_path / "manifest.csv"
    manifest.write_text("path,label,audio_spans,split\nlong.m4a,fake,1.2-1.6,train")
    clips = filter_by_streams(
        prepare_clips(read_manifest(manifest), WindowCache(tmp_path / "cache", TalkingRecipe(), 2)).clips, ALL_STREAMS
    )
    assert [window.start for window in clips.entry[0].windows] == [
        pytest.approx(1, abs=0.15),
        pytest.approx(15, abs=1.1),
    ]
    sample = SampleDataset(clips, ALL_STREAMS, TalkingRecipe(), DataSettings()).load_sample(
        SampleSpec(0, (0, 0, 0), 0.9, frozenset(ALL_STREAMS))
    )
    fake_times = sample.window.start + (np.flatnonzero(sample.masks["audio"]) + 0.5) / 25
    assert (sample.labels.audio, fake_times.min(), fake_times.max()) == pytest.approx((1, 1.2, 1.6), abs=0.05)


@pytest.mark.parametrize("name", ["sharing", "conference", "flips", "camera"])
def test_augmentation_is_seeded_and_preserves_shapes_and_dtypes(toy_clips, name):
    augment, stream = AUGMENTATIONS[name]
    inputs = toy_clips.entry[0].load_window(0).inputs
    inputs = inputs if stream == "video" else {"image": inputs["video"][0]}
    results = [augment(inputs, np.random.default_rng(seed)) for seed in (*range(12), 0)]
    np.testing.assert_equal(results[0], results[-1])
    assert any(not np.array_equal(result[stream], inputs[stream]) for result in results)
    signatures = [{key: (array.shape, array.dtype) for key, array in result.items()} for result in [inputs, *results]]
    assert all(signature == signatures[0] for signature in signatures)


@pytest.mark.parametrize("codec", AUDIO_DELAYS)
def test_audio_codecs_preserve_timing(codec):
    voice = synthesize_toy_voice(1)
    lag = np.correlate(roundtrip_audio_codec(voice, codec, 32_000), voice[2000:-2000]).argmax() - 2000
    assert abs(lag) <= 2

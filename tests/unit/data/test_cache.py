import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from avdetect.data.cache import WindowCache
from avdetect.data.manifest import read_manifest
from avdetect.data.prepare import prepare_clips
from avdetect.recipes.base import Window
from avdetect.recipes.talking import TalkingRecipe
from avdetect.utils.errors import AvdetectError


@pytest.fixture
def rows(toy_manifest, tmp_path):
    for name in ("real", "both"):
        shutil.copy(toy_manifest.with_name(f"test-9-{name}.mp4"), tmp_path / f"{name}.mp4")
    (tmp_path / "manifest.csv").write_text("path,label,split\nreal.mp4,real,train\nboth.mp4,fake,train\n")
    return read_manifest(tmp_path / "manifest.csv")


@pytest.fixture
def cache(tmp_path):
    return WindowCache(tmp_path / "cache", TalkingRecipe(size=64), 2)


def get_modification_times(cache):
    return {file: file.stat().st_mtime_ns for file in cache.directory.rglob("*") if file.is_file()}


def test_cache_is_lossless_and_second_run_writes_nothing(rows, cache):
    entry = prepare_clips(rows, cache).clips.entry[0]
    windows = [event for event in cache.recipe.read(Path(rows.path[0])) if isinstance(event, Window)]
    np.testing.assert_equal(
        [entry.load_window(index).inputs for index in range(2)], [window.inputs for window in windows]
    )
    initial_times = get_modification_times(cache)
    assert prepare_clips(rows, cache).compute_coverage().loc["fake"].to_dict() == {
        "clips": 1,
        "face": 1,
        "landmarks": 1,
        "audio": 1,
    }
    assert get_modification_times(cache) == initial_times


def test_changed_file_changed_recipe_and_corrupt_entry_are_cache_misses(rows, cache):
    real, fake = prepare_clips(rows, cache).clips.entry
    expected = fake.load_window(0).inputs
    stat = Path(rows.path[0]).stat()
    shutil.copyfile(rows.path[1], rows.path[0])
    os.utime(rows.path[0], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    fake.file.write_bytes(fake.file.read_bytes()[:-100])
    np.testing.assert_equal(
        [entry.load_window(0).inputs for entry in prepare_clips(rows, cache).clips.entry], [expected] * 2
    )
    assert WindowCache(cache.directory, TalkingRecipe(size=32), 2).find_entry(Path(rows.path[1])) is None
    assert cache.get_entry_path(Path(rows.path[0])) != real.file


def test_unreadable_clips_are_reported_with_row_numbers(rows, cache, caplog):
    Path(rows.path[1]).write_text("not a video")
    prepared = prepare_clips(rows, cache)
    assert prepared.clips.name.tolist() == ["real.mp4"]
    assert prepared.failed.row.tolist() == [3]
    assert "row 3, both.mp4: not a video" in caplog.text
    Path(rows.path[0]).unlink()
    with pytest.raises(AvdetectError, match=r"real\.mp4: no such file"):
        prepare_clips(rows, cache)


def test_full_disk_leaves_no_entry_and_next_run_succeeds(rows, cache, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(AvdetectError, match="No space left"):
            prepare_clips(rows, cache)
    assert get_modification_times(cache) == {}
    assert len(prepare_clips(rows, cache).clips) == 2


def test_insufficient_disk_space_is_reported_after_sample(toy_manifest, cache, monkeypatch):
    monkeypatch.setattr("avdetect.data.prepare.CORE_COUNT", 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1000))
    with pytest.raises(AvdetectError, match="the cache needs about"):
        prepare_clips(read_manifest(toy_manifest), cache)
    assert len(get_modification_times(cache)) == 4


def test_concurrent_runs_use_one_cache(rows, cache):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(prepare_clips, [rows] * 2, [cache] * 2)
    np.testing.assert_equal(first.clips.entry[1].load_window(1).inputs, second.clips.entry[1].load_window(1).inputs)
    assert len(get_modification_times(cache)) == 2

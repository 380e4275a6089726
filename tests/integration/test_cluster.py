"""Preparing and scoring on a local Ray cluster."""

import os
import signal
from functools import partial

import numpy as np
import psutil
import pytest

import avdetect
from avdetect.data.cache import WindowCache
from avdetect.data.manifest import read_manifest
from avdetect.data.prepare import prepare_clips
from avdetect.inference.detector import Detector
from avdetect.recipes.talking import TalkingRecipe
from helpers.paths import REPOSITORY_ROOT, TESTS_DIRECTORY

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray reads this on import, before `connect_cluster` runs
ray = pytest.importorskip("ray", reason="needs the ray extra")


@pytest.fixture(scope="module", autouse=True)
def local_cluster():
    from avdetect.utils.cluster import connect_cluster

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, (TESTS_DIRECTORY, REPOSITORY_ROOT))))
        with connect_cluster("local"):
            yield


def test_cluster_scores_match_local_scores_and_are_cached(detector, toy_model, toy_manifest, monkeypatch):
    clips = [*sorted(toy_manifest.parent.glob("test-*")), toy_manifest]
    remote = avdetect.load(toy_model, cluster="local")
    results = list(remote.score_many(clips))
    for result, expected in zip(results, detector.score_many(clips), strict=True):
        assert (result.path, result.verdict, result.reason) == (expected.path, expected.verdict, expected.reason)
        assert result.logit == pytest.approx(expected.logit, abs=1e-3)
    monkeypatch.delattr("avdetect.inference.cluster_detector.map_on_cluster")
    assert list(remote.score_many(clips[:-1])) == results[:-1]


@pytest.mark.slow
def test_cluster_and_local_runs_share_cache_and_obey_no_store(toy_model, toy_manifest, tmp_path, monkeypatch):
    monkeypatch.setenv("AVDETECT_CACHE", str(tmp_path / "cache"))
    options = {"limit": 2, "device": "cpu"}
    avdetect.evaluate(toy_model, toy_manifest, cluster="local", store=False, **options)
    assert not (tmp_path / "cache").exists()
    remote = avdetect.evaluate(toy_model, toy_manifest, cluster="local", **options).summary()
    assert remote["failed"] == 0
    monkeypatch.delattr(Detector, "predict")
    assert avdetect.evaluate(toy_model, toy_manifest, **options).summary() == remote


@pytest.mark.slow
def test_code_change_invalidates_cache_and_rejects_outdated_node(toy_model, toy_manifest, monkeypatch):
    clips = [toy_manifest.with_name("test-9-real.mp4")]
    with avdetect.load(toy_model, cluster="local") as remote:
        assert [result.status for result in remote.score_many(clips)] == ["ok"]
        # This changes the source digest on the driver, but not in the actors' processes.
        monkeypatch.setattr("avdetect.inference.code_version._hash_files", lambda files: "edited")
        with pytest.raises(avdetect.AvdetectError, match="different weights or source code"):
            list(remote.score_many(clips))


def test_cluster_preparation_matches_local_preparation(toy_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr("avdetect.data.prepare.CORE_COUNT", 1)
    rows = read_manifest(toy_manifest).head(7)

    def prepare_inputs(address):
        cache = WindowCache(tmp_path / str(address), TalkingRecipe(size=32), 1)
        prepared = prepare_clips(rows, cache, address)
        return [entry.load_window(0).inputs for entry in prepared.clips.entry]

    np.testing.assert_equal(prepare_inputs("local"), prepare_inputs(None))


def test_indexed_gpu_is_rejected(toy_model):
    with pytest.raises(avdetect.AvdetectError, match="device must be cuda or cpu, got cuda:0"):
        avdetect.load(toy_model, "cuda:0", cluster="local")


def convert_to_uppercase(marker_path, path):
    """Return `path` in upper case. The first call for one of the paths kills its process."""
    if path == "clip 11" and not marker_path.exists():
        marker_path.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return path.upper()


def create_failing_job(marker_path):
    return partial(map, partial(convert_to_uppercase, marker_path))


def test_task_of_killed_worker_is_retried(tmp_path):
    from avdetect.utils.cluster import map_on_cluster

    paths = [f"clip {index}" for index in range(30)]
    results = list(map_on_cluster("local", create_failing_job, (tmp_path / "killed",), paths))
    assert results == [path.upper() for path in paths]
    assert (tmp_path / "killed").exists()


def test_local_cluster_uses_loopback_without_dashboard():
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children() if child.status() != "zombie"]
    assert any("raylet" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)
    assert ray.util.get_node_ip_address() == "127.0.0.1"

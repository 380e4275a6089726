import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client

import numpy as np
import pytest
import torch

from avdetect import workers
from avdetect.data.toy import load_portrait, toy_frames
from avdetect.faces import networks
from avdetect.faces.model_files import FAR_DETECTOR, MESH, NEAR_DETECTOR
from avdetect.faces.server import FaceServer
from avdetect.media.frame import resize_image
from avdetect.media.writer import write_clip
from avdetect.recipes.base import Window
from avdetect.recipes.talking import TalkingRecipe
from avdetect.utils.errors import AvdetectError
from avdetect.utils.threads import map_in_threads

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def server(device):
    return FaceServer(torch.device(device))


@pytest.fixture
def server_connection(server):
    networks.use_server(server.address)
    yield
    networks.use_server(None)


def make_test_images(side):
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    return [
        resize_image(load_portrait(), (side, side)),
        resize_image(load_portrait()[40:190, 55:205], (side, side)),
        noise,
    ]


@pytest.mark.parametrize(("name", "side"), [(MESH, 192), (NEAR_DETECTOR, 128), (FAR_DETECTOR, 192)])
def test_torch_batch_matches_litert(server, name, side):
    for image, outputs in zip(make_test_images(side), server.run_batch(name, make_test_images(side)), strict=True):
        for actual, expected in zip(outputs, networks.run_network(name, image), strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-3, rtol=1e-4, strict=True)


def test_concurrent_requests_are_batched(server, server_connection, monkeypatch):
    images = make_test_images(192)
    batch_sizes = []
    run_batch = server.run_batch

    def run_after_all_requests(name, batch):
        while not batch_sizes and server._requests.qsize() + len(batch) < len(images):
            threading.Event().wait(0.01)
        batch_sizes.append(len(batch))
        return run_batch(name, batch)

    monkeypatch.setattr(server, "run_batch", run_after_all_requests)
    outputs = list(
        map_in_threads(lambda image: networks.run_network(MESH, image), images, thread_count=3, prefetch_count=3)
    )
    assert max(batch_sizes) > 1
    np.testing.assert_allclose([row[0] for row in outputs], [row[0] for row in run_batch(MESH, images)], atol=2e-3)


def test_server_survives_error_and_wrong_key(server, server_connection):
    with pytest.raises(AuthenticationError):
        Client(server.address.socket, authkey=b"wrong")
    with pytest.raises(AvdetectError, match="face networks failed"):
        networks.run_network(MESH, np.zeros((8, 8, 3), np.uint8))
    assert networks.run_network(MESH, make_test_images(192)[1])[1].item() > 0


def test_worker_windows_match_through_server(device, tmp_path, monkeypatch):
    clip = write_clip(tmp_path / "a.mp4", toy_frames(1))
    recipe = TalkingRecipe(mouth=True)
    pool = workers.WorkerPool(1)
    requested_networks = []
    run_batch = FaceServer.run_batch

    def record_batch(server, name, images):
        requested_networks.append(name)
        return run_batch(server, name, images)

    def read_inputs():
        return [event.inputs for event in pool.stream_results(recipe.read, clip) if isinstance(event, Window)]

    (expected,) = read_inputs()
    monkeypatch.setenv(workers.FACE_DEVICE_VARIABLE, device)
    monkeypatch.setattr(FaceServer, "run_batch", record_batch)
    (actual,) = read_inputs()
    assert requested_networks.count(MESH) >= recipe.frames
    # Each frame is aligned by the previous frame's landmarks, so rounding errors grow to the mesh's jitter.
    assert np.abs(actual["landmarks"] - expected["landmarks"]).mean() < 1e-3
    assert all(np.abs(actual[name].astype(int) - expected[name]).mean() < 2 for name in ("video", "mouth"))
    monkeypatch.setenv(workers.FACE_DEVICE_VARIABLE, "abacus")
    with pytest.raises(AvdetectError, match="unknown device"):
        read_inputs()

"""The files of MediaPipe's three face networks. setup.py adds them to the package."""

import json
import os
from pathlib import Path

from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_file_sha256

DIRECTORY_VARIABLE = "AVDETECT_FACE_MODELS"
PACKAGE_DIRECTORY = Path(__file__).with_name("weights")
CHECKSUMS: dict[str, str] = json.loads((PACKAGE_DIRECTORY / "checksums.json").read_text())

MESH = "face_landmark/face_landmark.tflite"
NEAR_DETECTOR = "face_detection/face_detection_short_range.tflite"
FAR_DETECTOR = "face_detection/face_detection_full_range_sparse.tflite"
NETWORK_NAMES = (MESH, NEAR_DETECTOR, FAR_DETECTOR)


def get_model_path(name: str) -> Path:
    """Return the verified file `name`, from the directory in AVDETECT_FACE_MODELS if set, or else from the package."""
    directory = os.environ.get(DIRECTORY_VARIABLE)
    path = Path(directory or PACKAGE_DIRECTORY, name)
    if path.is_file() and compute_file_sha256(path) == CHECKSUMS[name]:
        return path
    problem = f"does not have the SHA-256 {CHECKSUMS[name]}" if path.is_file() else "does not exist"
    if directory:
        raise AvdetectError(f"{DIRECTORY_VARIABLE} is set, but {path} {problem}")
    raise AvdetectError(
        f"the face network {path} {problem}; reinstall avdetect, "
        f"or set {DIRECTORY_VARIABLE} to mediapipe/modules of the unpacked mediapipe 0.10.14 wheel"
    )

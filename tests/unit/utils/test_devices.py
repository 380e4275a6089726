import subprocess
import sys

import pytest
import torch

from avdetect.utils.devices import find_device
from avdetect.utils.errors import AvdetectError

HOST_PROGRAM = """
import torch
from avdetect.utils.devices import use_exact_inference
b = torch.backends
operators = dict(cuda=[b.cuda.matmul, b.cudnn.conv], cpu=[b.mkldnn.matmul, b.mkldnn.conv])
for setting in (
    "b.cudnn.conv.fp32_precision = 'ieee'; b.cuda.matmul.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('medium')",
    "b.fp32_precision = 'tf32'",
):
    exec(setting)
    for device_type, device_operators in operators.items():
        before = [operator.fp32_precision for operator in device_operators]
        with use_exact_inference(torch.device(device_type)):
            assert {operator.fp32_precision for operator in device_operators} <= {"ieee", "none"}
        assert [operator.fp32_precision for operator in device_operators] == before
"""


@pytest.fixture
def mock_gpus(monkeypatch):
    """Mock torch's CUDA devices, and return the mutable list of their compute capabilities."""
    mock_gpus = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(mock_gpus))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_100", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", mock_gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "GPU")
    return mock_gpus


@pytest.mark.parametrize(
    ("capabilities", "expected_device"),
    [([(6, 1)], "cpu"), ([(7, 0), (8, 9)], "cuda:1"), ([(9, 0)], "cpu"), ([(10, 3)], "cuda"), ([(13, 0)], "cuda")],
)
def test_default_device_has_compatible_kernels(mock_gpus, capabilities, expected_device):
    mock_gpus += capabilities
    assert find_device() == torch.device(expected_device)


def test_incompatible_or_missing_gpu_is_rejected(mock_gpus):
    mock_gpus.append((6, 1))
    with pytest.raises(AvdetectError, match=r"compute capability 6\.1"):
        find_device("cuda")
    with pytest.raises(AvdetectError, match="no device cuda:1"):
        find_device("cuda:1")


def test_exact_inference_overrides_and_restores_precision():
    process = subprocess.run([sys.executable, "-c", HOST_PROGRAM], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

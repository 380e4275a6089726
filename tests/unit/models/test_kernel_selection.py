"""GPU kernels are compiled and used only where they work."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from avdetect.models.hashformer import network as hashformer
from avdetect.models.shield_v.gated_delta import can_use_fused_kernels
from avdetect.utils.devices import can_compile_kernels
from helpers.networks import build_hashformer

CUDA = torch.device("cuda")


@pytest.fixture
def compiler_path(tmp_path, monkeypatch):
    """Return the path of the only compiler on $PATH."""
    pytest.importorskip("triton")
    path = tmp_path / "gcc"
    path.touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    can_use_fused_kernels.cache_clear()
    yield path
    can_use_fused_kernels.cache_clear()


def test_compilation_needs_gpu_and_configured_compiler(compiler_path, monkeypatch):
    assert can_compile_kernels(CUDA)
    assert not can_compile_kernels(torch.device("cpu"))
    monkeypatch.setenv("CC", "missing-compiler")
    assert not can_compile_kernels(CUDA)


@pytest.mark.parametrize("has_compiler", [False, True])
def test_fast_inference_compiles_only_with_compiler(compiler_path, monkeypatch, has_compiler):
    if not has_compiler:
        compiler_path.unlink()
    network, _ = build_hashformer()
    monkeypatch.setattr(hashformer, "has_fast_bf16", lambda device: True)
    vars(network)["subset_table"] = SimpleNamespace(device=CUDA, is_cuda=True)
    network.compile_hot_parts = Mock()
    network.optimise(fast=True)
    assert network.compile_hot_parts.called == has_compiler


def test_fused_kernels_need_compiler(compiler_path):
    compiler_path.unlink()
    assert not can_use_fused_kernels(CUDA, needs_backward=False)


@pytest.mark.parametrize(
    ("is_hopper", "triton_version", "supports_backward"),
    [
        (True, (3, 3, 1), True),
        (True, (3, 4, 0), False),
        (True, (3, 7, 0), False),
        (True, (3, 7, 1), True),
        (False, (3, 6, 0), True),
    ],
)
def test_fused_backward_is_avoided_where_it_raises(
    compiler_path, monkeypatch, is_hopper, triton_version, supports_backward
):
    fla_utils = pytest.importorskip("fla.utils")
    monkeypatch.setattr(fla_utils, "IS_NVIDIA_HOPPER", is_hopper)
    monkeypatch.setattr(fla_utils, "TRITON_ABOVE_3_4_0", triton_version >= (3, 4, 0))
    monkeypatch.setattr(fla_utils, "TRITON_ABOVE_3_7_1", triton_version >= (3, 7, 1))
    assert can_use_fused_kernels(CUDA, needs_backward=True) == supports_backward
    assert can_use_fused_kernels(CUDA, needs_backward=False)

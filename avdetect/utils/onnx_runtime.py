"""ONNX Runtime sessions, with telemetry disabled."""

import os
from typing import Any


def create_onnx_session(graph: bytes, thread_count: int) -> Any:
    """Return a CPU session that runs `graph` on `thread_count` threads."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when ONNX Runtime starts
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the program has started it already
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # decoders need the idle cores
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

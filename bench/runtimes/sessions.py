"""Opens a model in a peer, with the settings that all the commands share."""

import sys
from pathlib import Path
from typing import Any

import onnxruntime
import torch

# Without this module, OpenVINO and NNCF report nothing to their makers.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def open_in_onnxruntime(path: Path, threads: int = 0) -> Any:
    """By default, on as many threads as it chooses."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def open_in_openvino(model: Any, threads: int, precision: str = "f32", **more: Any) -> Any:
    import openvino

    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    return openvino.compile_model(model, "CPU", options | more).create_infer_request()


def compile_in_torch(model: Any) -> Any:
    torch._dynamo.reset()
    torch._inductor.config.freezing = True
    return torch.compile(model, dynamic=False, fullgraph=True)

"""What the peers' own tools make of a whole model. A file that is there already is kept."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

WEIGHTS_PER_SCALE = 32


def quantize_for_onnxruntime(dense: Path, folder: Path, *, fuses: bool) -> Path:
    """Dynamically, with a scale for each channel. If it `fuses`, its optimiser for transformers runs first."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    if not (path := folder / f"onnxruntime{'-fused' * fuses}.onnx").exists():
        if fuses:
            optimize_model(str(dense)).save_model_to_file(str(dense := folder / "fused.onnx"))
        quantize_dynamic(dense, path, per_channel=True, extra_options={"DefaultTensorType": 1})
    return path


def quantize_in_blocks(dense: Path, path: Path, bits: int) -> Path:
    """To ONNX Runtime's MatMulNBits, which rounds activations to bytes."""
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    if not path.exists():
        block = WEIGHTS_PER_SCALE if bits == 4 else 64
        config = nbits.DefaultWeightOnlyQuantConfig(block, is_symmetric=True, accuracy_level=4, bits=bits)
        quantizer = nbits.MatMulNBitsQuantizer(str(dense), algo_config=config)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))
    return path


def quantize_for_openvino(dense: Path, folder: Path, samples: Sequence[Mapping[str, Any]]) -> Path:
    """By NNCF, which calibrates on `samples`."""
    import nncf
    import openvino

    if not (path := folder / "openvino.xml").exists():
        model, data = openvino.convert_model(dense), nncf.Dataset(samples)
        with contextlib.redirect_stdout(sys.stderr):
            model = nncf.quantize(model, data, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(samples))
        openvino.save_model(model, path, compress_to_fp16=False)
    return path

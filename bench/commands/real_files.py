"""Exports pretrained models in three ways. Each is compiled as it is, rewritten and routed, beside ONNX Runtime."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import mod_mlir
from measure.agreement import TOLERANCE, Feed, find_model_error
from mod_mlir._tools import run_tool
from models.hub import CACHE, export_with_optimum
from runtimes.sessions import open_in_onnxruntime

DEBERTA = "DeBERTa-v3, random"
# The transformers class, and Optimum's task.
ENCODER, SEQ2SEQ = ("AutoModel", "feature-extraction"), ("AutoModelForSeq2SeqLM", "text2text-generation-with-past")
MODELS = {
    "intfloat/e5-small-v2": ENCODER,
    "sentence-transformers/all-mpnet-base-v2": ENCODER,
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("AutoModelForSequenceClassification", "text-classification"),
    "FacebookAI/roberta-base": ENCODER,
    "FacebookAI/xlm-roberta-base": ENCODER,
    "facebook/bart-large-cnn": SEQ2SEQ,
    "google-t5/t5-small": SEQ2SEQ,
    "google/flan-t5-small": SEQ2SEQ,
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", "automatic-speech-recognition-with-past"),
    "facebook/dinov2-small": ENCODER,
    DEBERTA: ENCODER,
}
EXPORTERS = "TorchScript", "dynamo", "Optimum"
ENCODER_FILE = "encoder_model.onnx"


def find_source(name: str) -> str:
    if name != DEBERTA:
        return name
    if not (folder := CACHE / "deberta-v3").exists():
        sizes = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6, "intermediate_size": 1536}
        positions = {"position_buckets": 256, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
        relative = {"relative_attention": True, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
        torch.manual_seed(0)
        config = transformers.DebertaV2Config(vocab_size=30000, **sizes, **positions, **relative)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


class FirstOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, inputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs = model, inputs

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        return self.model(**dict(zip(self.inputs, tensors, strict=True)))[0]


def export_with_torch(source: str, class_name: str, path: Path, dynamo: bool) -> None:
    """With the exporter's own defaults, as a user's file would be."""
    # The dynamo exporter cannot decompose T5's fused attention, nor TorchScript's Whisper's decoder without a mask.
    options: dict[str, Any] = {"attn_implementation": "eager"} if dynamo and "t5" in source else {}
    model = getattr(transformers, class_name).from_pretrained(source, dtype=torch.float32, **options)
    model.config.use_cache, ids = False, torch.arange(5, 19).reshape(2, 7)
    example = {
        "input_ids": {"input_ids": ids, "attention_mask": (ids < 17).long()},
        "input_features": {
            "input_features": torch.zeros(2, 80, 3000),
            "decoder_attention_mask": (ids[:, :5] < 16).long(),
        },
        "pixel_values": {"pixel_values": torch.zeros(2, 3, 224, 224)},
    }[model.main_input_name]
    if model.config.is_encoder_decoder:
        example["decoder_input_ids"] = ids[:, :5].clone()
    lengths = {name: {1: "targets" if name.startswith("decoder") else "sequence"} for name in example}
    axes = {name: {0: "batch"} | (lengths[name] if value.ndim == 2 else {}) for name, value in example.items()}
    options = {"input_names": list(example), "output_names": ["output"], "opset_version": 18, "external_data": False}
    options |= {"dynamic_shapes": (list(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    with contextlib.redirect_stdout(sys.stderr):
        whole = FirstOutput(model, list(example)).eval()
        torch.onnx.export(whole, (list(example.values()),), path, dynamo=dynamo, verbose=False, **options)


def export_files(name: str, exporter: str, folder: Path) -> list[Path]:
    """Optimum gives an encoder and a decoder apart."""
    (class_name, task), path = MODELS[name], folder / "model.onnx"
    if exporter != "Optimum":
        export_with_torch(find_source(name), class_name, path, exporter == "dynamo")
        return [path]
    export_with_optimum(find_source(name), task, folder)
    return [folder / ENCODER_FILE, folder / "decoder_model_merged.onnx"] if task.endswith("with-past") else [path]


def make_feed(name: str, folder: Path, session: Any) -> Feed:
    """Two sequences, of which one is padded, at other lengths than the exporter saw."""
    frames, random = (1500 if "whisper" in name else 37), np.random.default_rng(0)
    sizes = {"batch": 2, "past": 0, "target": 19, "decoder": 19, "channels": 3, "height": 224, "width": 224}
    feed: Feed = {}
    for port in session.get_inputs():
        shape = [
            dim if isinstance(dim, int) else next((n for word, n in sizes.items() if word in dim), frames)
            for dim in port.shape
        ]
        if port.name == "encoder_hidden_states":
            # Noise is several times as large, and puts PyTorch's own f32 Flan-T5 1e-3 away from its f64.
            encoder = open_in_onnxruntime(folder / ENCODER_FILE)
            feed[port.name] = encoder.run(None, make_feed(name, folder, encoder))[0]
        elif port.type == "tensor(float)":
            feed[port.name] = random.standard_normal([2, 80, 3000] if port.name == "input_features" else shape, "f4")
        elif "input_ids" in port.name:
            feed[port.name] = random.integers(1000, 20000, shape)
        elif "mask" in port.name:
            feed[port.name] = (np.arange(shape[1]) < [[shape[1]], [shape[1] - 9]]).astype("i8")
        else:
            feed[port.name] = np.zeros(shape, bool if port.type == "tensor(bool)" else "i8")
    return feed


def measure_error(name: str, path: Path, *copies: Path) -> float:
    """The largest of the file's and its copies', beside ONNX Runtime on the file."""
    session = open_in_onnxruntime(path)
    feed = make_feed(name, path.parent, session)
    return max(find_model_error(mod_mlir.compile(each), session, feed) for each in (path, *copies))


def try_file(name: str, path: Path) -> str:
    errors = []
    try:
        run_tool("mod-opt", path, "-o", written := path.with_stem(f"{path.stem}-written"))
        errors.append(measure_error(name, path, written))
        mod_mlir.convert(path, routed := path.with_stem(f"{path.stem}-routed"), preset="paper")
        errors.append(measure_error(name, routed))
    except mod_mlir.Error as error:
        print(f"{name}, {path.name}: {error}", file=sys.stderr)
    cells = [f"{error:.0e}" + ("" if error <= TOLERANCE else " WRONG") for error in errors]
    return ", ".join([*cells, "refused"][:2])


def try_exporter(name: str, exporter: str) -> str:
    # Nothing is kept: the exports and libraries of the whole table come to over 30 GB.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MOD_CACHE_DIR"] = folder
        try:
            paths = export_files(name, exporter, Path(folder))
        except (subprocess.CalledProcessError, RuntimeError) as error:
            print(f"{name}, {exporter}: {getattr(error, 'stderr', error)}", file=sys.stderr)
            return "does not export"
        return "; ".join(try_file(name, path) for path in paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="; ".join(MODELS))
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"| Model | {' | '.join(args.exporters)} |\n|---{'|---' * len(args.exporters)}|")
    for name in args.models:
        cells = [try_exporter(name, exporter) for exporter in args.exporters]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Pretrained models from the Hugging Face Hub, as ONNX files in a cache folder."""

import os
import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "mod-mlir-models"

# Name -> the transformers class that is exported, or None for a model published as ONNX.
MODELS = {
    "openai-community/gpt2": "GPT2LMHeadModel",
    "google-bert/bert-base-uncased": "BertModel",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "Xenova/all-MiniLM-L6-v2": None,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "DistilBertForSequenceClassification",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "LlamaForCausalLM",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "BertForSequenceClassification",
    "sentence-transformers/all-MiniLM-L12-v2": "BertModel",
    "distilbert/distilgpt2": "GPT2LMHeadModel",
}
OPTIMUM_PACKAGES = "optimum-onnx==0.1.0", "sentence-transformers<6"
# Its transformers decorate DeBERTa's helpers with what PyTorch has dropped.
OPTIMUM_PRELUDE = """
import sys, torch
torch.jit.script = lambda function: function
"""
OPTIMUM_EXPORT = """
from optimum.exporters.onnx import main_export
main_export(*sys.argv[1:], do_validation=False, library_name="transformers")
"""


def run_with_optimum(script: str, *arguments: str | Path) -> str:
    """What it prints. Optimum needs older transformers than ours, so it gets an environment that borrows all else."""
    home = CACHE / "optimum"
    python, stamp, packages = home / "bin/python", home / "installed", " ".join(OPTIMUM_PACKAGES)
    if not stamp.exists() or stamp.read_text() != packages:
        venv.create(home, with_pip=True)
        Path(sysconfig.get_path("purelib", vars={"base": home}), "ours.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([python, "-m", "pip", "install", "--quiet", *OPTIMUM_PACKAGES], check=True, capture_output=True)
        stamp.write_text(packages)
    command = [python, "-c", OPTIMUM_PRELUDE + script, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def export_with_optimum(source: str, task: str, folder: Path) -> None:
    run_with_optimum(OPTIMUM_EXPORT, source, folder, task)


def fetch(name: str, class_name: str | None = None) -> Path:
    """The ONNX file of the model `name`, downloaded and exported on first use. Any but MODELS needs a class."""
    class_name = class_name or MODELS[name]
    if class_name is None:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, "onnx/model.onnx"))
    path = CACHE / f"{name.rpartition('/')[2]}.onnx"
    if path.exists():
        return path

    import torch
    import transformers

    from mod_mlir._pretrained.pytorch import export_first_output

    model = getattr(transformers, class_name).from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    example = {"input_ids": torch.arange(14).reshape(2, 7), "attention_mask": torch.ones(2, 7, dtype=torch.int64)}
    if class_name == "BertForSequenceClassification":  # It takes pairs.
        example["token_type_ids"] = torch.zeros(2, 7, dtype=torch.int64)
    if model.main_input_name == "pixel_values":
        example = {"pixel_values": torch.zeros(2, 3, model.config.image_size, model.config.image_size)}
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as partial:
        export_first_output(model, example, "output", Path(partial, path.name))
        for file in sorted(Path(partial).iterdir(), reverse=True):  # The model follows its external data.
            file.rename(CACHE / file.name)
    return path


def fetch_with_cache(name: str) -> Path:
    """A language model with inputs and outputs for its cache, as Optimum exports it."""
    if not (path := CACHE / f"{name.rpartition('/')[2]}-with-past/model.onnx").exists():
        export_with_optimum(name, "text-generation-with-past", path.parent)
    return path

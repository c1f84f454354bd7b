"""ONNX Runtime's own generation loop, onnxruntime-genai, around a decoder with Optimum's names for its cache."""

import json
import tempfile
from pathlib import Path
from typing import Any

import onnxruntime_genai as genai

genai.disable_telemetry_events()


class GenerationLoop:
    def __init__(self, path: Path, repository: Path, threads: int) -> None:
        """The `repository` has the model's config.json."""
        config = json.loads((repository / "config.json").read_text())
        sizes = ("hidden_size", "num_attention_heads", "num_hidden_layers", "num_key_value_heads")
        decoder = {name: config[name] for name in sizes} | {
            "filename": "model.onnx",
            "head_size": config["head_dim"],
            "session_options": {"intra_op_num_threads": threads},
        }
        model = {name: config[name] for name in ("eos_token_id", "pad_token_id", "vocab_size")} | {
            "type": config["model_type"],
            "context_length": config["max_position_embeddings"],
            "decoder": decoder,
        }
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.onnx").symlink_to(path.resolve())
            Path(folder, "genai_config.json").write_text(json.dumps({"model": model, "search": {}}))
            self._model = genai.Model(folder)

    def __call__(self, ids: Any, count: int) -> list[int]:
        """The `count` tokens that follow one prompt, greedily."""
        settings, length = genai.GeneratorParams(self._model), ids.size + count
        settings.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = genai.Generator(self._model, settings)
        generator.append_tokens(ids.ravel())
        while not generator.is_done():
            generator.generate_next_token()
        return list(generator.get_sequence(0)[ids.size :])

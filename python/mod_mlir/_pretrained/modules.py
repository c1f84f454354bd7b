"""What sentence-transformers does before and after a repository's transformer."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes  # noqa: F401 (It teaches NumPy, and so safetensors, bfloat16.)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from .._tools import Error
from .repository import Repository
from .tasks import Task

Floats = NDArray[np.float32]
Step = Callable[[Floats], Floats]

# Each takes the rows of a text's tokens, and their places from 1.
POOLINGS: dict[str, Callable[[Floats, Floats], Any]] = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / math.sqrt(len(rows)),
    "weightedmean": lambda rows, places: places @ rows / places.sum(),
    "lasttoken": lambda rows, _: rows[-1],
}
# Earlier releases store a flag for each of those, in the same order.
_POOLING_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
ACTIVATIONS: dict[str, Callable[[Floats], Any]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, otypes="f")(x / math.sqrt(2))) / 2,
}
# Settings of the Transformer module that change its inputs, or its model, in ways that are not followed.
_REFUSED = ("processing_kwargs", "query_expansion", "query_length", "document_length", "tokenizer_args", "config_args")


def find_activation(repository: Repository, path: str) -> Step:
    """`path` names a class of PyTorch, which is not imported."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in ACTIVATIONS:
        raise Error(f"{repository.name} has the activation {path}; expected one of torch.nn's {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


class Modules:
    """An embedding model that lists none has its tokens' mean. A classifier may list only its transformer."""

    def __init__(self, repository: Repository, task: Task) -> None:
        self.repository, self._embeds = repository, task is Task.EMBEDDING
        self.poolings: tuple[str, ...] = ("mean",)
        self.pools_prompt = True
        self.settings: dict[str, Any] = repository.read("config_sentence_transformers.json")
        files = repository.find("sentence_*_config.json")
        self._transformer: dict[str, Any] = repository.read(files[0]) if files else {}
        self.lowers_case = bool(self._transformer.get("do_lower_case"))
        self._check_transformer()
        self.steps: list[Step] = []
        """What follows pooling."""
        for place, module in enumerate(repository.read("modules.json", list)):
            self._add(place, str(module.get("type")), str(module.get("path", "")))

    def _refuse(self, what: str) -> Error:
        return Error(f"{self.repository.name} has {what}, which is not supported")

    def _check_transformer(self) -> None:
        for name in _REFUSED:
            if self._transformer.get(name):
                raise self._refuse(f"the setting '{name}'")
        if set(self._transformer.get("modality_config", ["text"])) != {"text"}:
            raise self._refuse("a 'modality_config' for more than plain text")
        if self._transformer.get("transformer_task") not in (None, "feature-extraction", "sequence-classification"):
            raise self._refuse(f"the 'transformer_task' {self._transformer['transformer_task']}")

    def _add(self, place: int, name: str, path: str) -> None:
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        config = self.repository.read(f"{path}/config.json")
        if any(config.get(f"module_{side}_name") not in (None, "sentence_embedding") for side in ("input", "output")):
            raise self._refuse(f"the module {name} on other features than the pooled ones")
        match min(place, 2), kind:
            case 0, "Transformer" if not path:
                pass
            case 1, "Pooling" if config and self._embeds:
                self._read_pooling(config)
            case 2, "Dense":
                self.steps.append(self._read_dense(path, config))
            case 2, "LayerNorm":
                self.steps.append(self._read_norm(path))
            case 2, "Normalize":
                self.steps.append(lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12))
            case _, "Dropout":
                pass
            case _:
                raise self._refuse(
                    f"the module {name} in '{path}'" + " with no config.json" * (kind == "Pooling" and not config)
                )

    def _read_pooling(self, config: Mapping[str, Any]) -> None:
        flagged = [
            mode for mode, flag in zip(POOLINGS, _POOLING_FLAGS, strict=True) if config.get(f"pooling_mode_{flag}")
        ]
        modes = config.get("pooling_mode") or flagged or "mean"
        self.poolings = (modes,) if isinstance(modes, str) else tuple(modes)
        self.pools_prompt = config.get("include_prompt", True)
        for mode in set(self.poolings) - set(POOLINGS):
            raise self._refuse(f"the pooling '{mode}'")

    def _read_weights(self, path: str, *needed: str) -> dict[str, Floats]:
        file = f"{path}/model.safetensors"
        try:
            weights = load_file(self.repository.folder / file) if file in self.repository.settings else {}
        except (SafetensorError, OSError, TypeError) as error:
            raise Error(f"cannot read {file} of {self.repository.name}: {error}") from None
        if not set(needed) <= set(weights):
            raise Error(f"{self.repository.name} lacks {file}, with {' and '.join(needed)}")
        return {name: each.astype(np.float32) for name, each in weights.items()}

    def _read_dense(self, path: str, config: Mapping[str, Any]) -> Step:
        weights = self._read_weights(path, "linear.weight")
        activate = find_activation(self.repository, config.get("activation_function", "torch.nn.Tanh"))

        def run(x: Floats) -> Floats:
            y = activate(x @ weights["linear.weight"].T + weights.get("linear.bias", 0))
            if not config.get("use_residual"):
                return y
            return y + (x @ weights["residual.weight"].T if "residual.weight" in weights else x)

        return run

    def _read_norm(self, path: str) -> Step:
        weights = self._read_weights(path, "norm.weight", "norm.bias")
        scale, shift = weights["norm.weight"], weights["norm.bias"]
        return lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + shift

    @property
    def max_length(self) -> int | None:
        """In tokens. A longer text is cut."""
        if stated := self._transformer.get("max_seq_length"):
            return int(stated)
        limits = self.repository.tokenizer.model_max_length, self.repository.config.get("max_position_embeddings")
        # A tokenizer without a limit has a huge one.
        return min((each for each in limits if each and 0 < each < 2**31), default=None)

    def find_prompt(self, name: str | None) -> str:
        prompts = self.settings.get("prompts") or {}
        name = name or self.settings.get("default_prompt_name")
        if name and name not in prompts:
            raise Error(f"{self.repository.name} has no prompt '{name}', only {list(prompts)}")
        return str(prompts.get(name) or "")

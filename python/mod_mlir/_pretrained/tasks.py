"""What a repository's model does, and the ONNX files that do it."""

from enum import Enum
from pathlib import Path

from .._tools import Error
from .repository import Repository


class Task(Enum):
    """Each value says what such a model is."""

    EMBEDDING = "an embedding model"
    CLASSIFICATION = "a classifier or a reranker"
    CONTINUATION = "a language model"
    TEXT_TO_TEXT = "a text-to-text model"
    SPEECH = "a speech model"

    @property
    def parts(self) -> tuple[str, ...]:
        """The stems of its ONNX files, as Optimum names them."""
        return ("encoder_model", "decoder_model") if self in (Task.TEXT_TO_TEXT, Task.SPEECH) else ("model",)


def get_architecture(repository: Repository) -> str:
    return str((repository.config.get("architectures") or [""])[0])


def find_task(repository: Repository) -> Task:
    config, architecture = repository.config, get_architecture(repository)
    is_bare = architecture.endswith(("Model", "ForMaskedLM")) or not architecture
    if architecture.endswith("ForSequenceClassification"):
        return Task.CLASSIFICATION
    if "modules.json" in repository.settings:
        return Task.EMBEDDING
    if architecture == "WhisperForConditionalGeneration":
        return Task.SPEECH
    if "vocab_size" in config and not repository.find("preprocessor_config.json"):
        if architecture.endswith(("ForCausalLM", "LMHeadModel")) and not config.get("is_encoder_decoder"):
            return Task.CONTINUATION
        if architecture.endswith(("ForConditionalGeneration", "MTModel")):
            return Task.TEXT_TO_TEXT
        if is_bare and not config.get("is_encoder_decoder"):
            return Task.EMBEDDING
    raise Error(
        f"{repository.name} is a {architecture or config.get('model_type')}, which is not supported by name: expected "
        "text embeddings, a text classifier, a reranker, a language model or Whisper. Export it, and give the ONNX file"
    )


def find_onnx(repository: Repository, task: Task, progress: bool) -> list[Path]:
    """A file for each of the task's parts: the repository's own, or else exported once."""
    own = [_find_own(repository, part) for part in task.parts]
    if not all(own):
        from .exports import find_export

        return find_export(repository, task, progress)
    for file in own:
        repository.fetch(file, f"{file}[._]*data*")
    return [repository.folder / file for file in own]


def _find_own(repository: Repository, part: str) -> str:
    """A decoder that takes no cache comes first, as the compiler makes its own."""
    decoders = ("decoder_model", "decoder_model_merged") if part != "encoder_model" else ()
    has_encoder = repository.find("encoder_model.onnx", "onnx/encoder_model.onnx")
    stems = (part,) if part == "model" and has_encoder else (part, *decoders)
    files = (f"{folder}{stem}.onnx" for stem in stems for folder in ("onnx/", ""))
    return next((file for file in files if repository.find(file)), "")

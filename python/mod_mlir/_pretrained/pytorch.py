"""Exports a model of transformers, with the inputs and outputs that Optimum gives it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from .._tools import Error
from ..torch._export import export
from .repository import Repository, summarize
from .tasks import Task, get_architecture

_PAST = "past_key_values"
_CLASSES = {
    Task.EMBEDDING: "AutoModel",
    Task.CLASSIFICATION: "AutoModelForSequenceClassification",
    Task.CONTINUATION: "AutoModelForCausalLM",
    Task.TEXT_TO_TEXT: "AutoModelForSeq2SeqLM",
    Task.SPEECH: "AutoModelForSpeechSeq2Seq",
}


class _Part(nn.Module):  # type: ignore[misc]
    def __init__(self, model: nn.Module, run: Callable[..., dict[str, Tensor]]) -> None:
        super().__init__()
        self.model, self._run = model.requires_grad_(False), run

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self._run(self.model, **inputs)


def export_first_output(model: nn.Module, example: Mapping[str, Tensor], output: str, path: Path) -> None:
    """That of `model(**example)`, under the name `output`."""
    export(_Part(model, lambda model, **inputs: {output: model(**inputs)[0]}), example, path, dropout=False)


def make_text_example(length: int = 7) -> dict[str, Tensor]:
    return {"input_ids": torch.full((2, length), 3), "attention_mask": torch.ones(2, length, dtype=torch.int64)}


@contextmanager
def _hushing() -> Iterator[None]:
    """What transformers would report of a checkpoint is either harmless or an error here."""
    logging = transformers.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def _load(repository: Repository, task: Task) -> nn.Module:
    architecture = get_architecture(repository)
    if architecture and not hasattr(transformers, architecture):
        raise Error(f"{repository.name} is a {architecture}, which transformers lacks; its own code is never run")
    if "quantization_config" in repository.config:
        raise Error(f"{repository.name} has a 'quantization_config'; take the original, and a lower precision here")
    kind = architecture if architecture.endswith("EncoderModel") else _CLASSES[task]
    model, loading = getattr(transformers, kind).from_pretrained(
        repository.folder,
        dtype=torch.float32,
        attn_implementation="eager",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    # transformers draws what is missing at random. An embedding does not pass through BERT's pooler.
    if missing := sorted(name for name in loading["missing_keys"] if not name.startswith("pooler.")):
        raise Error(f"{repository.name} lacks {len(missing)} of the weights of a {type(model).__name__}: {missing[0]}")
    model.config.use_cache = False
    return model.eval()


def _decode(model: nn.Module, input_ids: Tensor, encoder_hidden_states: Tensor, **masks: Tensor) -> dict[str, Tensor]:
    given = {name.removeprefix("encoder_"): mask for name, mask in masks.items()}
    return {"logits": model(decoder_input_ids=input_ids, encoder_outputs=(encoder_hidden_states,), **given).logits}


def _export_halves(model: nn.Module, task: Task, folder: Path) -> None:
    config, source = model.config, make_text_example()
    targets = {
        "input_ids": make_text_example(5)["input_ids"],
        "encoder_hidden_states": torch.zeros(2, 7, config.d_model),
    }
    if task is Task.SPEECH:
        source = {"input_features": torch.zeros(2, config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        targets["encoder_attention_mask"] = source["attention_mask"]
    encoder, decoder = (folder / f"{part}.onnx" for part in task.parts)
    export_first_output(model.get_encoder(), source, "last_hidden_state", encoder)
    export(_Part(model, _decode), targets, decoder, dropout=False)


def _takes(model: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def _continue(model: nn.Module, **inputs: Tensor) -> dict[str, Tensor]:
    past, cache = [inputs.pop(name) for name in list(inputs) if name.startswith(_PAST)], transformers.DynamicCache()
    for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
        cache.update(keys, values, layer)
    # transformers is renaming this argument.
    keyword = "cache" if _takes(model, "cache") else _PAST
    outputs = {"logits": model(**inputs, **{keyword: cache}, use_cache=True).logits}
    for i, layer in enumerate(cache.layers):
        outputs |= {f"present.{i}.key": layer.keys, f"present.{i}.value": layer.values}
    return outputs


def _export_with_cache(model: nn.Module, path: Path) -> None:
    """The compiler makes a cache of its own. This one is for other runtimes, in a fitted folder."""
    with torch.no_grad():
        _, *present = _continue(model, **make_text_example(3)).items()
    example = make_text_example(7) | {"attention_mask": make_text_example(10)["attention_mask"]}
    if _takes(model, "position_ids"):
        example["position_ids"] = torch.arange(3, 10).repeat(2, 1)
    past = {name.replace("present", _PAST): tensor for name, tensor in present}
    export(_Part(model, _continue), example | past, path, dropout=False, axes=dict.fromkeys(past, (0, 2)))


def export_task(repository: Repository, task: Task, folder: Path) -> None:
    try:
        with _hushing():
            model, example = _load(repository, task), make_text_example()
            if len(task.parts) == 2:
                return _export_halves(model, task, folder)
            if task is Task.CONTINUATION:
                return _export_with_cache(model, folder / "model.onnx")
            if _takes(model, "token_type_ids") and "token_type_ids" in repository.tokenizer.model_input_names:
                example["token_type_ids"] = torch.zeros_like(example["input_ids"])
            output = "last_hidden_state" if task is Task.EMBEDDING else "logits"
            export_first_output(model, example, output, folder / "model.onnx")
    except Error:
        raise
    except Exception as error:  # A model's code, and each layer of the exporter, raise kinds of their own.
        raise Error(f"cannot export {repository.name} to ONNX: {summarize(error.__cause__ or error)}") from error

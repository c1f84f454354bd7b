"""Tiny random models, saved as transformers and sentence-transformers save them."""

import json
import shutil
import warnings
import wave

import numpy as np
import tokenizers
import torch
import transformers

from mod_mlir._pretrained.repository import Repository
from mod_mlir._pretrained.tasks import find_onnx, find_task

WORDS = [f"w{i}" for i in range(40)]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
WHISPER_TOKENS = ["<|startoftranscript|>", "<|en|>", "<|fr|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>"]
# Weights are large, so that a model's choices depend on its input, and are seldom close.
BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
BERT |= {"vocab_size": 48, "max_position_embeddings": 32, "initializer_range": 0.3}
HALVES = {"d_model": 32, "init_std": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
for half in ("encoder", "decoder"):
    HALVES |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 64}


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def update_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def make_word_tokenizer():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return transformers.BertTokenizer({word: i for i, word in enumerate(vocabulary)}, do_lower_case=False)


def make_byte_tokenizer(*special):
    """A character of several bytes takes several tokens."""
    names = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": list(special)}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, **roles)


def _save(folder, kind, config, *others):
    torch.manual_seed(0)
    model = kind(config).eval()
    for each in (model, *others):
        each.save_pretrained(folder)
    return model


class _Outputs(torch.nn.Module):
    def __init__(self, model, run):
        super().__init__()
        self.model, self.run = model, run

    def forward(self, *tensors):
        return self.run(self.model, *tensors)[0]


def _publish(path, model, run, example, output):
    """As ONNX alone, from the older exporter, which takes a tenth of the time."""
    path.parent.mkdir(exist_ok=True)
    axes = {name: {0: "batch"} | ({1: "tokens"} if each.ndim == 2 else {}) for name, each in example.items()}
    names = {"input_names": list(example), "output_names": [output], "dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(_Outputs(model, run).eval(), tuple(example.values()), path, dynamo=False, **names)
    (path.parents[1] / "model.safetensors").unlink(missing_ok=True)


def _publish_classifier(folder, model, *inputs):
    example = dict.fromkeys(("input_ids", "attention_mask", *inputs), torch.ones(2, 5, dtype=torch.int64))
    _publish(folder / "onnx/model.onnx", model, torch.nn.Module.__call__, example, "logits")
    return model


def save_embedder(folder):
    return _save(folder, transformers.BertModel, transformers.BertConfig(**BERT), make_word_tokenizer())


def save_reranker(folder):
    config = transformers.BertConfig(**BERT | {"num_hidden_layers": 1}, num_labels=1)
    model = _save(folder, transformers.BertForSequenceClassification, config, make_word_tokenizer())
    return _publish_classifier(folder, model, "token_type_ids")


def save_classifier(folder):
    sizes = {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 64, "vocab_size": 48, "initializer_range": 0.3}
    config = transformers.DistilBertConfig(**sizes, id2label=dict(enumerate(["no", "maybe", "yes"])))
    model = _save(folder, transformers.DistilBertForSequenceClassification, config, make_word_tokenizer())
    return _publish_classifier(folder, model)


def save_chat_model(folder):
    tokenizer = make_byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    sizes = BERT | {"vocab_size": len(tokenizer), "max_position_embeddings": 128, "num_hidden_layers": 1}
    return _save(folder, transformers.LlamaForCausalLM, transformers.LlamaConfig(**sizes), tokenizer)


def save_bart(folder):
    config = transformers.BartConfig(**HALVES, vocab_size=259, max_position_embeddings=64)
    return _save(folder, transformers.BartForConditionalGeneration, config, make_byte_tokenizer())


def save_whisper(folder):
    """Its window is two seconds."""
    tokenizer = make_byte_tokenizer(*WHISPER_TOKENS)
    start, english, french, translate, transcribe, plain = tokenizer.convert_tokens_to_ids(WHISPER_TOKENS)
    sizes = HALVES | {"vocab_size": len(tokenizer), "max_source_positions": 100, "max_target_positions": 24}
    sizes |= {"encoder_layers": 2, "decoder_start_token_id": start, "begin_suppress_tokens": None}
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    kind = transformers.WhisperForConditionalGeneration
    model = _save(folder, kind, transformers.WhisperConfig(**sizes), tokenizer, extractor)
    model.generation_config = transformers.GenerationConfig(
        **{name: sizes[name] for name in ("pad_token_id", "eos_token_id", "decoder_start_token_id")},
        lang_to_id={"<|en|>": english, "<|fr|>": french},
        task_to_id={"translate": translate, "transcribe": transcribe},
        forced_decoder_ids=[[1, None], [2, transcribe]],
        no_timestamps_token_id=plain,
        is_multilingual=True,
        suppress_tokens=[0, 1, 2, *range(97, len(tokenizer))],
        begin_suppress_tokens=[*range(3, 40)],
        repetition_penalty=2.0,
        max_length=24,
    )
    model.generation_config.save_pretrained(folder)
    heard = {"input_features": torch.zeros(2, 80, 200)}
    _publish(
        folder / "onnx/encoder_model.onnx", model.get_encoder(), torch.nn.Module.__call__, heard, "last_hidden_state"
    )

    def decode(model, ids, states):
        mask = torch.ones_like(ids)
        return model(decoder_input_ids=ids, decoder_attention_mask=mask, encoder_outputs=(states,), use_cache=False)

    written = {"input_ids": torch.ones(2, 5, dtype=torch.int64), "encoder_hidden_states": torch.zeros(2, 100, 32)}
    _publish(folder / "onnx/decoder_model.onnx", model, decode, written, "logits")
    return model


def copy_with_onnx(source, target):
    """A repository with its own ONNX, and no other weights. Its settings can change without another export."""
    repository = Repository(source)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("model.safetensors", "onnx"))
    shutil.copytree(find_onnx(repository, find_task(repository), progress=False)[0].parent, target / "onnx")
    return target


def make_sound(seconds, rate=16000, pitch=440):
    """A siren that fades in and out."""
    time = np.arange(int(seconds * rate)) / rate
    return 0.4 * np.sin(np.pi * time / seconds) * np.sin(2 * np.pi * pitch * time + 40 * np.sin(9 * time))


def write_wave(path, *channels, rate=16000):
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), 2, rate, 0, "NONE", ""))
        file.writeframes((np.stack(channels, 1) * 2**15).round().astype("<i2").tobytes())
    return path

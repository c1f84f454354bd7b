"""Text, images and tensors, as the inputs of a model."""

import copy
import itertools
import random
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._session import Port
from .._tools import Error, PathLike
from ..torch._kernels import get_type
from .data import Batch, Source
from .options import Options
from .paths import list_files
from .rows import Chat, Row, read_rows
from .teacher import Teacher

_DEFAULT_LENGTHS = {"all": 256, "prompt": 1024}
# More than a fit of hours can use. Of a longer file, a seeded part is tokenized.
_MOST_CHARACTERS = 20_000_000
_TEXT_ROLES = ("tokens", "mask", "token_types", "positions", "unused")
_IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")


def open_source(name: PathLike, teacher: Teacher, options: Options) -> Source:
    path = Path(name)
    source: Source
    if path.is_dir():
        source = Images(path, teacher, options)
    elif path.suffix.lower() == ".npz":
        source = Tensors(path, teacher)
    else:
        source = Text(path, teacher, options)
    source.name, source.batch_size = str(path), _get_size(teacher.inputs[0], 0)
    return source


def _get_size(port: Port, axis: int) -> int | None:
    return port.shape[axis] if axis < len(port.shape) and port.shape[axis] > 0 else None


def _load_pretrained(kind: str, flag: str, name: PathLike | None, path: Path) -> Any:
    if name is None:
        raise Error(f"{path} needs the option '--{flag}': the model's Hugging Face name, or a folder")
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Each layer below raises kinds of its own.
        raise Error(f"option '--{flag}': cannot load '{name}': {str(error).strip().splitlines()[0]}") from None


class Text(Source):
    """A sample is a row. For a model that generates, it is a stretch of all rows, with line breaks between them."""

    def __init__(self, path: Path, teacher: Teacher, options: Options) -> None:
        self._tokens = self._find_tokens(path, teacher)
        self._ports = [(port, teacher.roles[port.name]) for port in teacher.inputs]
        self._fixed = _get_size(self._tokens, 1)
        self._limit, self.can_pad = teacher.longest, "mask" in teacher.roles.values()
        length = self._fixed or options.length or min(_DEFAULT_LENGTHS[options.route], self._limit)
        self._tokenizer = _load_pretrained("AutoTokenizer", "tokenizer", options.tokenizer, path)
        rows = read_rows(path, options, self._apply_template)
        rows.keep(self._limit_size(rows.texts, options.seed), "at random, as more than a fit can use")
        self._types: list[list[int]] | None = None
        if teacher.generates or (self._fixed and not self.can_pad):
            lines = [row[0] if rows.are_chats else "\n".join(row) + "\n" for row in rows.texts]
            ids = self._tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"]
            before, _ = self._find_wrapping()
            if rows.are_chats and ids[0][: len(before)] == before:  # Every stretch gets these anyway.
                del ids[0][: len(before)]
            self._cut(list(itertools.chain.from_iterable(ids)), length)
        else:
            rows.keep(list(dict.fromkeys(rows.texts)), "repeating another")
            columns = map(list, zip(*rows.texts, strict=True))
            wanted = {"add_special_tokens": not rows.are_chats, "return_token_type_ids": True}
            found = self._tokenizer(*columns, truncation=True, max_length=length, **wanted)
            self._ids, self._types = found["input_ids"], found["token_type_ids"]
            self.lengths = [len(ids) for ids in self._ids]
        self.summary = rows.describe()

    def _apply_template(self, chat: Chat) -> str:
        """The template writes the special tokens too."""
        if not self._tokenizer.chat_template:
            raise Error("it has none; give the --tokenizer of a chat model")
        return str(self._tokenizer.apply_chat_template(chat, tokenize=False))

    @staticmethod
    def _find_tokens(path: Path, teacher: Teacher) -> Port:
        """The input that takes them. It is an error unless the others can be made too."""
        found: dict[str, Port] = {}
        for port in teacher.inputs:
            role = teacher.roles[port.name]
            if role not in _TEXT_ROLES or len(port.shape) != 2 or (role in found and role != "unused"):
                raise Error(f"cannot make the input '{port.name}' from the text in {path}; give tensors in a .npz file")
            found[role] = port
        if "tokens" not in found:
            raise Error(f"the model has no input for the tokens of {path}; give tensors in a .npz file")
        return found["tokens"]

    @staticmethod
    def _limit_size(rows: list[Row], seed: int) -> list[Row]:
        share = _MOST_CHARACTERS / sum(len(cell) for row in rows for cell in row)
        draw = random.Random(seed)
        runs = [rows[start : start + 64] for start in range(0, len(rows), 64)]
        return [row for run in runs if draw.random() < share for row in run] or runs[0]

    def _find_wrapping(self) -> tuple[list[int], list[int]]:
        """The special tokens before a text, and after it."""
        found = self._tokenizer("a", return_special_tokens_mask=True)
        ids, special = found["input_ids"], found["special_tokens_mask"]
        if all(special):
            return [], []
        return ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]

    def _cut(self, stream: list[int], length: int) -> None:
        before, after = self._find_wrapping()
        step = max(length - len(before) - len(after), 1)
        self._ids = [before + stream[i : i + step] + after for i in range(0, len(stream) - step + 1, step)]
        self._types, self.lengths = None, [len(ids) for ids in self._ids]

    def collate(self, samples: Sequence[int]) -> Batch:
        width = self._fixed or max(self.lengths[i] for i in samples)

        def pad(rows: list[list[int]], value: int) -> torch.Tensor:
            return torch.tensor([rows[i] + [value] * (width - len(rows[i])) for i in samples])

        positions = torch.arange(width).repeat(len(samples), 1)
        made = {
            "tokens": pad(self._ids, self._tokenizer.pad_token_id or 0),
            "mask": positions < torch.tensor([[self.lengths[i]] for i in samples]),
            "token_types": pad(self._types, 0) if self._types else torch.zeros_like(positions),
            "positions": positions,
            "unused": torch.zeros_like(positions),
        }
        return {port.name: made[role].to(get_type(port)) for port, role in self._ports}

    def count_tokens(self, batch: Batch) -> int:
        return int(batch[self._tokens.name].shape[1])

    def name_tokens(self, sample: int) -> list[str]:
        return [self._tokenizer.decode([token]) for token in self._ids[sample]]

    def recut(self, samples: Sequence[int], length: int) -> Source | None:
        if self._fixed or length > self._limit:
            return None
        before, after = map(len, self._find_wrapping())
        other = copy.copy(self)
        other._cut([token for i in sorted(samples) for token in self._ids[i][before : -after or None]], length)
        return other if other.lengths else None


class Images(Source):
    """Every picture under a folder. Each is read when it is needed."""

    def __init__(self, path: Path, teacher: Teacher, options: Options) -> None:
        if len(teacher.inputs) != 1 or len(teacher.inputs[0].shape) != 4:
            names = [port.name for port in teacher.inputs]
            raise Error(f"{path} is a folder, which should hold images, but the model takes {names}")
        self._port = teacher.inputs[0]
        self._files = list_files(path, _IMAGE_SUFFIXES)
        if not self._files:
            raise Error(f"{path} holds no images: expected files that end in {', '.join(_IMAGE_SUFFIXES)}")
        self._processor = _load_pretrained("AutoImageProcessor", "processor", options.processor, path)
        for file in self._files:  # Now, rather than minutes into the fit.
            self._read(file, decode=False)
        self.lengths = [teacher.count_tokens(self.collate([0]))] * len(self._files)
        self.summary = f"read {len(self._files):,} images. The first sample is {self._files[0].relative_to(path)}"

    @staticmethod
    def _read(file: Path, decode: bool = True) -> Any:
        from PIL import Image, ImageOps

        try:
            with Image.open(file) as image:
                return ImageOps.exif_transpose(image).convert("RGB") if decode else image.verify()
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise Error(f"cannot read the image {file}: {error}") from None

    def collate(self, samples: Sequence[int]) -> Batch:
        pixels = self._processor([self._read(self._files[i]) for i in samples], return_tensors="pt")["pixel_values"]
        return {self._port.name: pixels.to(get_type(self._port)).contiguous()}


class Tensors(Source):
    """An array for each input, with the samples along its first axis."""

    def __init__(self, path: Path, teacher: Teacher) -> None:
        try:
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
                self._tensors = {port.name: self._read(path, file, port) for port in teacher.inputs}
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise Error(f"cannot read {path} as arrays of numbers: {error}") from None
        counts = {name: len(tensor) for name, tensor in self._tensors.items()}
        if len(set(counts.values())) > 1 or not all(counts.values()):
            raise Error(f"{path}: expected as many samples of each input, and some, got {counts}")
        self.lengths = [teacher.count_tokens(self.collate([0]))] * max(counts.values())
        self.summary = f"read {len(self.lengths):,} samples from the arrays {', '.join(map(repr, counts))}"

    @staticmethod
    def _read(path: Path, file: Any, port: Port) -> torch.Tensor:
        if port.name not in file:
            raise Error(f"{path} has no array for the input '{port.name}', only {list(file)}")
        array, kind = file[port.name], get_type(port)
        fits = array.ndim == len(port.shape) and all(
            wanted in (-1, size) for wanted, size in zip(port.shape[1:], array.shape[1:], strict=True)
        )
        if not fits or array.dtype.kind not in ("biuf" if kind.is_floating_point else "biu"):
            expected = f"{kind}{[-1, *port.shape[1:]]}".removeprefix("torch.")
            raise Error(f"{path}: expected '{port.name}' to be {expected}, got {array.dtype}{list(array.shape)}")
        if not np.isfinite(array).all():
            raise Error(f"{path}: '{port.name}' holds a NaN or an infinity")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False)).to(kind)

    def collate(self, samples: Sequence[int]) -> Batch:
        return {name: tensor[list(samples)] for name, tensor in self._tensors.items()}

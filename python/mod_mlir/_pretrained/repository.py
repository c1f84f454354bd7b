"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from .._tools import Error, PathLike

# All of a model but its transformer's weights. They are named, since a folder may hold private files too.
_SETTINGS = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "spm.model", "sentencepiece.*model", "tokenizer.model"),
    *("source.spm", "target.spm", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "LICEN[CS]E*", "NOTICE*"),
    *("[0-9]_*/config.json", "[0-9]_*/model.safetensors"),
)

# transformers would announce that, but it is as it should be.
logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in record.getMessage())


class _Silent(tqdm):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def summarize(error: BaseException) -> str:
    """Libraries follow their first line with pages of advice."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class Repository:
    """The settings are in `folder` from the start. Weights are downloaded when they are asked for."""

    def __init__(self, name: PathLike, revision: str | None = None) -> None:
        self.name = os.fsdecode(name)
        self.is_local = os.path.isdir(self.name)
        if self.is_local:
            if revision:
                raise Error(f"{self.name} is a folder, which has no revision '{revision}'")
            self.folder = Path(self.name).absolute()
            self._files = self._list_folder()
        elif os.path.lexists(self.name):
            raise Error(f"{self.name} is a file; expected a model's folder, or its name on the Hugging Face Hub")
        else:
            self._open_hub(revision)
        if "config.json" not in self._files:
            raise Error(f"{self.name} has no config.json, so it is not a model of transformers")
        self.settings = self.fetch(*_SETTINGS)
        self.config: dict[str, Any] = self.read("config.json")

    def _list_folder(self) -> list[str]:
        found = (*self.folder.glob("*"), *self.folder.glob("*/*"))
        return sorted(file.relative_to(self.folder).as_posix() for file in found if file.is_file())

    def _open_hub(self, revision: str | None) -> None:
        """The client turns to its cache if the Hub cannot be reached."""
        with self._explaining():
            wanted = {"revision": revision, "allow_patterns": "config.json", "tqdm_class": _Silent}
            self.folder = Path(huggingface_hub.snapshot_download(self.name, **wanted))
        try:
            tree = huggingface_hub.get_cached_repo_tree(self.name, revision=self.folder.name)
            self._files = sorted(each.path for each in tree)
        except errors.CachedRepoTreeNotFoundError:  # Offline, with what another library downloaded.
            self._files = self._list_folder()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise Error(f"{self.name} is gated: accept its terms on the Hub, and run `hf auth login`") from None
        except errors.HFValidationError:
            raise Error(f"{self.name} is neither a folder nor a model's name on the Hugging Face Hub") from None
        except errors.RepositoryNotFoundError:
            problem = f"{self.name} is neither a folder nor a model on the Hugging Face Hub"
            raise Error(f"{problem}; if it is private, run `hf auth login`") from None
        except errors.LocalEntryNotFoundError as error:
            problem = f"{self.name} is neither a folder nor wholly in the cache, and the Hub did not give it"
            raise Error(f"{problem}: {summarize(error.__cause__ or error)}") from None
        except Exception as error:  # The HTTP client has kinds of its own.
            raise Error(f"cannot download {self.name}: {summarize(error)}") from None

    def find(self, *patterns: str) -> list[str]:
        """The files that match, from the repository's top."""
        return [file for file in self._files if any(PurePosixPath("/", file).match(f"/{each}") for each in patterns)]

    def fetch(self, *patterns: str) -> list[str]:
        """Those files, once they are in `folder`."""
        files = self.find(*patterns)
        for file in files:
            if not (self.folder / file).exists():
                with self._explaining():
                    huggingface_hub.hf_hub_download(self.name, file, revision=self.folder.name)
        return files

    def read(self, file: str, kind: type = dict) -> Any:
        """One of the settings' JSON files, which is empty if it is not there."""
        if file not in self.settings:
            return kind()
        try:
            value = json.loads((self.folder / file).read_bytes())
        except (OSError, ValueError) as error:
            raise Error(f"cannot read {file} of {self.name}: {error}") from None
        if not isinstance(value, kind):
            raise Error(f"cannot read {file} of {self.name}: expected a {kind.__name__}, got {value!r:.40}")
        return value

    def load(self, kind: str, what: str) -> Any:
        """By that class of transformers."""
        import transformers

        try:
            return getattr(transformers, kind).from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # Each layer below raises kinds of its own.
            if "trust_remote_code" in str(error):
                raise Error(f"the {what} of {self.name} needs the repository's own code, which is never run") from None
            raise Error(f"cannot load the {what} of {self.name}: {summarize(error)}") from None

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.load("AutoTokenizer", "tokenizer")
        # Without its files, transformers makes one that knows only the special tokens.
        files: Sequence[str] = [*tokenizer.vocab_files_names.values()]
        if files and not self.find("tokenizer.json", *files):
            raise Error(f"{self.name} has no tokenizer: expected {' or '.join(files)}")
        return tokenizer

"""Fits a model by its name or its folder, and writes a folder like it."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from .._pretrained.modules import Modules
from .._pretrained.repository import Repository
from .._pretrained.tasks import Task, find_onnx, find_task
from .._tools import Error, PathLike, run_tool, spell_path
from . import processes
from .options import Options
from .paths import follow
from .result import FitResult

FitFile = Callable[[Path, Path, Options], FitResult]

# A multiple of the mean has the same cosines.
_POOLINGS = {"mean": "mean", "mean_sqrt_len_tokens": "mean", "cls": "cls", "lasttoken": "last"}
_USUAL_LENGTH = 256


class _Folder:
    """It is written under another name, where a checkpoint outlasts an interruption, and appears once it is whole."""

    def __init__(self, target: PathLike) -> None:
        self._name, self._path = os.fsdecode(target), follow(Path(target))
        # A folder that is there may be a mount, or someone's working folder, so it is filled and not replaced.
        self._is_there = self._path.is_dir()
        self.partial = self._path / "partial" if self._is_there else self._path.with_name(f"{self._path.name}.partial")
        self._check_free()
        if not os.access(self.partial.parent, os.W_OK):
            raise Error(f"cannot write {self._name}: expected a name in a folder that can be written")
        left = [each for each in self.partial.rglob("*") if not each.match("onnx") and not each.match("*.checkpoint")]
        if left or self.partial.is_file():
            raise Error(f"cannot write {self._name}: {self.partial} holds more than a checkpoint; move it away")

    def _check_free(self) -> None:
        if os.path.lexists(self._path) and not (self._path.is_dir() and set(self._path.iterdir()) <= {self.partial}):
            raise Error(
                f"cannot write {self._name}: it exists, and is not an empty folder; remove it, or give another -o"
            )

    def redirect(self, path: PathLike | None) -> PathLike | None:
        """For a file that is to lie in the folder."""
        return self.partial / Path(path).name if path and follow(Path(path)).parent == self._path else path

    @contextlib.contextmanager
    def writing(self, repository: Repository) -> Iterator[Path]:
        """Where the ONNX goes."""
        (self.partial / "onnx").mkdir(parents=True, exist_ok=True)
        try:
            yield self.partial / "onnx"
        finally:
            for each in (self.partial / "onnx", self.partial):
                with contextlib.suppress(OSError):  # It holds the result, or a checkpoint.
                    each.rmdir()
        try:
            self._publish(repository)
        except (Error, OSError) as error:
            raise Error(f"{error}\nthe fitted model is in {self.partial}") from None

    def _publish(self, repository: Repository) -> None:
        for file in repository.settings:
            (self.partial / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(repository.folder / file, self.partial / file)
        self._check_free()
        if not self._is_there:
            self.partial.rename(self._path)
            return
        # Nothing takes it for a model until it has its configuration.
        for each in sorted(self.partial.iterdir(), key=lambda each: each.name == "config.json"):
            each.rename(self._path / each.name)
        self.partial.rmdir()


def _complete(options: Options, repository: Repository, task: Task) -> Options:
    """With what the repository says, where the user has said nothing."""
    options = replace(options, tokenizer=options.tokenizer or repository.folder)
    if task is Task.CONTINUATION:
        return options
    modules = Modules(repository, task)
    if not options.length and (modules.max_length or _USUAL_LENGTH) < _USUAL_LENGTH:
        options = replace(options, length=modules.max_length)
    if task is Task.EMBEDDING and not options.pooling:
        if len(modules.poolings) > 1 or modules.poolings[0] not in _POOLINGS:
            pooling = " and ".join(modules.poolings)
            raise Error(f"{repository.name} pools by {pooling}, which cannot be distilled; give the nearest --pooling")
        options = replace(options, pooling=_POOLINGS[modules.poolings[0]])
    return options


def _fit_speech(repository: Repository, folder: _Folder, options: Options) -> FitResult:
    from .speech.run import SpeechRun, check_options

    check_options(options)
    if processes.get_size() > 1:
        raise Error(f"{Task.SPEECH.value} is fitted in one process, and not under torchrun")
    encoder, decoder = find_onnx(repository, Task.SPEECH, not options.quiet)
    with folder.writing(repository) as onnx:
        result = SpeechRun(repository, (encoder, decoder), onnx / "encoder_model.onnx", options).execute()
        run_tool("mod-opt", spell_path(decoder), "-o", onnx / decoder.name)
    return result


def fit_repository(name: PathLike, target: PathLike, options: Options, fit_file: FitFile) -> FitResult:
    """A `target` that ends in .onnx or .mlir gets only that file."""
    folder = None if Path(target).suffix in (".onnx", ".mlir") else _Folder(target)
    if not os.path.exists(options.data):
        raise Error(f"cannot read {options.data}: no such file")
    repository = Repository(name)
    task = find_task(repository)
    if task is Task.TEXT_TO_TEXT:
        raise Error(f"{repository.name} is {task.value}, which cannot be fitted by name")
    if task is Task.SPEECH:
        if not folder:
            raise Error(f"cannot write {target}: {task.value} has two ONNX files, so give -o a folder")
        return _fit_speech(repository, folder, options)
    options = _complete(options, repository, task)
    (dense,) = find_onnx(repository, task, not options.quiet)
    if not folder:
        return fit_file(dense, Path(target), options)
    if processes.get_rank():  # Only the first of torchrun's processes writes.
        (folder.partial / "onnx").mkdir(parents=True, exist_ok=True)
        return fit_file(dense, folder.partial / "onnx/model.onnx", replace(options, report=None, second_data=None))
    with folder.writing(repository) as onnx:
        return fit_file(dense, onnx / "model.onnx", replace(options, report=folder.redirect(options.report)))

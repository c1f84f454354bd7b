"""From a model's name to an answer.

`repository` has a model's files, `tasks` says what it does, and `exports` makes the ONNX that it lacks. `encoders`,
`generation` and `speech` run it, by the repository's `modules` and its settings for `sampling`. Hugging Face's
libraries take seconds to import, so this file and `base` do without them.
"""

from .._tools import PathLike
from .base import Pretrained, Setup

__all__ = ["Pretrained", "from_pretrained"]


def from_pretrained(
    name: PathLike,
    *,
    revision: str | None = None,
    target: str = "cpu",
    precision: str | None = None,
    threads: int = 0,
    progress: bool = True,
) -> Pretrained:
    """Compiles and loads a model, by its name on the Hugging Face Hub or from a folder.

    `target`, `precision` and `threads` are those of `compile`. `progress` lets long work show on standard error.
    """
    from .encoders import Classifier, Embedder
    from .generation import Generator
    from .repository import Repository
    from .speech import Transcriber
    from .tasks import Task, find_task

    repository = Repository(name, revision)
    task = find_task(repository)
    kinds: dict[Task, type[Pretrained]] = {
        Task.EMBEDDING: Embedder,
        Task.CLASSIFICATION: Classifier,
        Task.CONTINUATION: Generator,
        Task.TEXT_TO_TEXT: Generator,
        Task.SPEECH: Transcriber,
    }
    return kinds[task](repository, task, Setup(target, precision, threads, progress))

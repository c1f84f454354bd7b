"""Fits routing to a pretrained model. Only `options`, `result` and `command` import without the `fit` extra.

`run` leads through the stages. `teacher` opens the model, `sources` the user's files, and `lessons` keeps the dense
outputs. `probe` and `survey` measure each unit, `prices` time it, `planner` spends the budget, and `trials` corrects
that. A `draft` is a plan's model by least squares, and `rounds` trains it as a `student`. `exam` and `budget` judge it,
and `review`, `verdict` and `report` show the outcome.
`prompt` has the stages of --route=prompt, and `speech` those for Whisper. `folder` wraps them for a model's name.
"""

import os
from pathlib import Path
from typing import Any

from .._tools import Error, PathLike
from .options import Options
from .result import FitResult

__all__ = ["FitResult", "fit"]


def fit(source: PathLike, target: PathLike, /, **options: Any) -> FitResult:
    """Routes the dense model `source` as far as a budget allows, and writes it to `target`.

    The options are mod-fit's flags, with underscores. Only `data` is required.
    """
    settings = Options(**options)
    try:
        if os.path.isfile(source) or (Path(source).suffix in (".onnx", ".mlir") and not os.path.isdir(source)):
            return _fit_file(source, target, settings)
        from .folder import fit_repository

        return fit_repository(source, target, settings, _fit_file)
    except ModuleNotFoundError as error:
        raise Error(f"fitting needs the module {error.name}: pip install 'mod-mlir[fit]'") from None


def _fit_file(source: PathLike, target: PathLike, options: Options) -> FitResult:
    from .prompt.run import PromptRun
    from .run import Run

    return (PromptRun if options.route == "prompt" else Run)(source, target, options).execute()

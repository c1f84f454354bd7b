"""The stages of a fit of Whisper's encoder."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ..._description import describe_after
from ..._model import Model, compile
from ..._pretrained.repository import Repository
from ..._pretrained.speech import Decoder, listen
from ..._tools import Error, run_tool
from ..clock import Clock
from ..options import Options
from ..result import FitResult
from .judge import OUTPUT, Judge
from .padding import Floats, fit_router, fit_update
from .recordings import Recordings

_OPTIONS = ("data", "quality", "flops", "max_loss", "minutes", "seed", "threads", "quiet")
# The windows that each regression gets, if its share of the time allows. More do not help.
_ROUTER_WINDOWS, _UPDATE_WINDOWS, _SHARE = 96, 32, 0.25
_RANK = 16
# The start of a window takes the blocks whatever it holds. A short clip loses its last word without some padding to end
# it, and a router that sees one token cannot tell where that is. These shares are tried in turn, to meet a budget.
_FOR_SPEED, _FOR_QUALITY = (0.3, 0.15, 0), (0.3, 0.5, 0.75)
_INPUT = "mod.input.0"
_CONVERT = f"--mod-convert=blocks=all select=threshold keys=routed nested=true otherwise=linear rank={_RANK}"


def check_options(options: Options) -> None:
    for each in fields(options):
        if each.name not in _OPTIONS and getattr(options, each.name) != each.default:
            raise Error(f"option '--{each.name.replace('_', '-')}' does not apply to a speech model")


class SpeechRun:
    def __init__(self, repository: Repository, files: Sequence[Path], target: Path, options: Options) -> None:
        self._repository, self._target, self._options = repository, target, options
        self._encoder, self._decoder = files

    def execute(self) -> FitResult:
        self._clock, result = Clock(self._options.minutes, self._options.quiet), None
        try:
            with tempfile.TemporaryDirectory(prefix="mod-mlir-") as folder:
                self._folder = Path(folder)
                result = self._fit()
                return result
        finally:
            self._clock.close(finished=result is not None)

    def _fit(self) -> FitResult:
        clock, options = self._clock, self._options
        clock.show("reading the data")
        extractor = self._repository.load("AutoFeatureExtractor", "feature extractor")
        recordings = Recordings(Path(options.data), extractor, options.seed)
        clock.tell(recordings.summary)
        clock.show("compiling the dense model")
        found = describe_after(self._encoder, "--emit-bytecode", "-o", self._folder / "dense.mlir")
        if found["routers"]:
            raise Error(f"{self._repository.name} is routed already; fit the dense model")
        blocks, last = len(found["blocks"]), f"mod.block.{len(found['blocks']) - 1}"
        decoder = Decoder(self._repository, compile(self._decoder, decode=True, threads=options.threads))
        tokens = self._repository.config["max_source_positions"]
        exposing = "--mod-convert=blocks=0 capacity=1", "--mod-expose=what=input,blocks"
        stem = self._compile(*exposing, f"--mod-outputs=names={_INPUT}")
        dense = self._compile(*exposing, f"--mod-outputs=names={_INPUT},{last},{OUTPUT}")

        windows = clock.ration(recordings.scatter(_ROUTER_WINDOWS), _SHARE, "telling sound from padding")
        router = fit_router(((each, listen(stem, each)[_INPUT]) for each in windows), options.seed)
        windows = clock.ration(recordings.vary(_UPDATE_WINDOWS), _SHARE, "learning the padding's rows")
        outputs = (listen(dense, each) for each in windows)
        update = fit_update(((each[_INPUT], each[last]) for each in outputs), router, _RANK)
        weights = self._store(blocks, router, *update)

        held = clock.ration(recordings.get_held(), _SHARE, "transcribing the held-back clips")
        judge = Judge(self._repository, decoder, dense, held)
        for kept in _FOR_SPEED if options.flops else _FOR_QUALITY:
            clock.show(f"scoring, with the first {kept:.0%} of a window always taken")
            passes = f"{_CONVERT} keep-first={max(round(kept * tokens), 1)}", weights
            score = judge.score(self._compile(*passes, "--mod-expose=what=rows", "--mod-count-flops"))
            is_good = score.loss <= (options.max_loss or math.inf) and score.quality.mean >= (options.quality or 0)
            if is_good and score.flops <= (options.flops or 1):
                break
        if not is_good:
            flag = "quality" if options.quality else "max-loss"
            raise Error(f"option '--{flag}': the lightest routing loses {score.loss:.4f}, and keeps {score.quality}")
        warnings = []
        if score.flops > (options.flops or 1):
            warnings.append(
                f"the held-back clips take {score.flops:.1%} of the FLOPs, as only their padding is skipped"
            )
        self._transform(*passes, "-o", str(self._target))
        capacities = dict.fromkeys(map(str, range(blocks)), score.taken)
        verdict = f"The decoder predicts the same next token for {score.quality} of the held-back texts' tokens."
        figures = score.flops, score.loss, "KL divergence", capacities, 0
        return FitResult(*figures, warnings, [recordings.summary], quality=score.quality, verdict=verdict)

    def _transform(self, *arguments: str) -> None:
        run_tool("mod-opt", "dense.mlir", *arguments, cwd=self._folder)

    def _compile(self, *passes: str) -> Model:
        """Replaces the last library, which stays mapped for as long as it is used."""
        self._transform(*passes, "--emit-bytecode", "-o", "next.mlir")
        run_tool("mod-compile", "next.mlir", "--cpu=native", "-o", "library.so", cwd=self._folder)
        return Model(self._folder / "library.so", self._options.threads)

    def _store(self, blocks: int, router: Floats, down: Floats, up: Floats) -> str:
        """The pass that loads these. Later routers take all that is left to them, and later updates stay at zero."""
        taking_all = np.append(np.zeros(len(down)), 1)
        weights = {"mod.otherwise.0.down": down, "mod.otherwise.0.up": up}
        for block, each in enumerate([router, *[taking_all] * (blocks - 1)]):
            weights |= {f"mod.router.{block}.weight": each[:-1], f"mod.router.{block}.bias": each[-1:]}
        save_file(
            {name: each.astype(np.float32, order="C") for name, each in weights.items()}, self._folder / "weights"
        )
        return "--mod-load-weights=file=weights"

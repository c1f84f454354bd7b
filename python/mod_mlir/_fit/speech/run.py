"""The stages of a fit of Whisper's encoder."""

import tempfile
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from ..._description import describe_after
from ..._model import Model, compile
from ..._pretrained.repository import Repository
from ..._pretrained.sampling import Sampling
from ..._pretrained.speech import Decoder, listen
from ..._tools import Error, run_tool
from ..clock import Clock
from ..options import Options
from ..result import FitResult
from .padding import Floats, fit_router, fit_update
from .recordings import Recordings

_OPTIONS = ("data", "flops", "max_loss", "minutes", "seed", "threads", "quiet")
# The windows that each regression gets, if its share of the time allows. More do not help.
_ROUTER_WINDOWS, _UPDATE_WINDOWS, _SHARE = 96, 32, 0.25
_RANK = 16
_INPUT, _OUTPUT = "mod.input.0", "last_hidden_state"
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
        exposing = "--mod-convert=blocks=0 capacity=1", "--mod-expose=what=input,blocks"
        stem = self._compile(*exposing, f"--mod-outputs=names={_INPUT}")
        dense = self._compile(*exposing, f"--mod-outputs=names={_INPUT},{last},{_OUTPUT}")

        windows = clock.ration(recordings.scatter(_ROUTER_WINDOWS), _SHARE, "telling sound from padding")
        router = fit_router(((each, listen(stem, each)[_INPUT]) for each in windows), options.seed)
        windows = clock.ration(recordings.vary(_UPDATE_WINDOWS), _SHARE, "learning the padding's rows")
        outputs = (listen(dense, each) for each in windows)
        update = fit_update(((each[_INPUT], each[last]) for each in outputs), router, _RANK)
        passes = _CONVERT, self._store(blocks, router, *update)

        clock.show("compiling the result")
        flops, loss = self._score(dense, self._compile(*passes, "--mod-count-flops"), decoder, recordings)
        if options.max_loss and loss > options.max_loss:
            raise Error(f"option '--max-loss': skipping the padding loses {loss:.4f}, and there is no lighter plan")
        warnings = []
        if options.flops and flops > options.flops:
            warnings.append(f"the held-back clips take {flops:.1%} of the FLOPs, as only their padding is skipped")
        self._transform(*passes, "-o", str(self._target))
        capacities = dict.fromkeys(map(str, range(blocks)), flops)
        return FitResult(flops, loss, "KL divergence of the text", capacities, 0, warnings, [recordings.summary])

    def _transform(self, *arguments: str) -> None:
        run_tool("mod-opt", "dense.mlir", *arguments, cwd=self._folder)

    def _compile(self, *passes: str) -> Model:
        """Replaces the last library, which stays mapped for as long as it is used."""
        self._transform(*passes, "--emit-bytecode", "-o", "next.mlir")
        run_tool("mod-compile", "next.mlir", "-o", "library.so", cwd=self._folder)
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

    def _score(self, dense: Model, fitted: Model, decoder: Decoder, recordings: Recordings) -> tuple[float, float]:
        """The share of the FLOPs, and the mean divergence at each token of the dense model's text."""
        sampling, flops, divergences = Sampling(self._repository, {"do_sample": False}), [], []
        for features in self._clock.ration(recordings.get_held(), _SHARE, "scoring"):
            expected, got = listen(dense, features), listen(fitted, features)
            tokens = _write(decoder, expected[_OUTPUT], sampling)
            logits = (decoder.predict(each[_OUTPUT], tokens[:-1]) for each in (expected, got))
            p, q = (_log_softmax(each) for each in logits)
            divergences.append((np.exp(p) * (p - q)).sum(1))
            flops.append(got["mod.flops"])
        return float(np.mean(flops)), float(np.concatenate(divergences).mean())


def _write(decoder: Decoder, states: Floats, sampling: Sampling) -> list[int]:
    """The prompt, and then the text."""
    tokens = decoder.make_prompt(states, decoder.find_language(None), decoder.find_task(None))
    decoder.write([states], list(tokens), sampling, lambda _, token: tokens.append(token))
    return tokens


def _log_softmax(logits: Floats) -> Any:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))

"""Synthetic speech, from Piper's voices and eSpeak NG's. Those that are fitted on are not those that are scored."""

import itertools
import json
import random
import re
import subprocess
import wave
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from runtimes.sessions import open_in_onnxruntime

FITTED_VOICES = ("piper:bryce", "piper:kristin", "piper:norman", "espeak:en-us", "espeak:en-gb+f3")
SCORED_VOICES = ("piper:john", "piper:ljspeech")
RATE = 22050


def read_sentences(path: Path) -> Iterator[str]:
    """SST-2's, where they are plain words without its spelling of brackets, in a seeded order."""
    rows = (line.split("\t")[0].strip() for line in path.read_text().splitlines())
    plain = [
        re.sub(r" (?=[,.']|n't)", "", row) + "." for row in rows if re.fullmatch(r"(?!.*rrb)[a-z ,']{25,130}", row)
    ]
    return iter(random.Random(0).sample(plain, len(plain)))


@cache
def _load_piper(name: str) -> Any:
    from huggingface_hub import hf_hub_download
    from piper import PiperConfig, PiperVoice

    file = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
    model, config = (Path(hf_hub_download("rhasspy/piper-voices", each)) for each in (file, f"{file}.json"))
    return PiperVoice(open_in_onnxruntime(model, threads=1), PiperConfig.from_dict(json.loads(config.read_bytes())))


def _speak(text: str, voice: str) -> Any:
    engine, _, name = voice.partition(":")
    if engine == "piper":
        return np.concatenate([chunk.audio_float_array for chunk in _load_piper(name).synthesize(text)])
    sound = subprocess.run(["espeak-ng", "-v", name, "--stdout", text], capture_output=True, check=True).stdout
    return np.frombuffer(sound[44:], "<i2") / 2**15


def record(folder: Path, sentences: Iterator[str], voices: Sequence[str], seconds: Sequence[float]) -> None:
    """A clip for each of `seconds`, beside its text, with a level and a hiss of its own.

    Up to 10 seconds it is one sentence that is no longer. Otherwise it is as many as fit, and a pause to that length.
    """
    draw = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number, (most, voice) in enumerate(zip(seconds, itertools.cycle(voices))):
        texts, samples = list[str](), np.zeros(0)
        while not texts or most > 10:
            spoken = np.pad(_speak(text := next(sentences), voice), (RATE // 8, RATE // 4))
            if len(samples) + len(spoken) <= most * RATE:
                texts, samples = [*texts, text], np.concatenate([samples, spoken])
            elif texts:
                samples = np.pad(samples, (0, int(most * RATE) - len(samples)))
                break
        hiss = draw.normal(0, 10 ** draw.uniform(-5, -2), len(samples))
        with wave.open(str(folder / f"{number:03}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((10 ** draw.uniform(3.2, 4.4) * (samples + hiss)).astype("<i2").tobytes())
        (folder / f"{number:03}.txt").write_text(" ".join(texts))

"""Sound, as Whisper hears it. FFmpeg's libraries decode and resample it, through PyAV."""

import itertools
import os
from collections.abc import Iterable
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from .._tools import Error, PathLike

Samples = NDArray[np.float32]

# A long recording is cut in the last third of a window, where it is quietest for so many seconds.
_PAUSE_SECONDS = 0.3


def _resample(frames: Iterable[av.AudioFrame], rate: int) -> Samples:
    """The channels are averaged, where FFmpeg's own mix would be louder than any of them."""
    pieces = [np.zeros(0, np.float32)]
    for _, alike in itertools.groupby(frames, lambda frame: (frame.rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("fltp", rate=rate)
        for frame in itertools.chain(alike, [None]):
            pieces += [each.to_ndarray().mean(0, dtype=np.float32) for each in resampler.resample(frame)]
    return np.concatenate(pieces)


def _check(samples: Samples, name: str) -> Samples:
    if not np.isfinite(samples).all():
        raise Error(f"{name} holds a NaN or an infinity")
    return samples


def read_file(path: PathLike, rate: int) -> Samples:
    """The first sound track. FFmpeg gets neither the name, which it might take for a URL, nor leave to open others."""
    name = os.fsdecode(path)
    try:
        with (
            open(path, "rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise Error(f"{name} has no sound")
            return _check(_resample(container.decode(audio=0), rate), name)
    except (OSError, av.FFmpegError) as error:
        raise Error(f"cannot read {name} as audio: {error.strerror or error}") from None


def read_array(array: Any, given: int, rate: int) -> Samples:
    """One channel, or a column for each."""
    samples = np.asarray(array)
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or (samples.ndim == 2 and not 0 < samples.shape[1] <= 8):
        got = f"{samples.dtype}{list(samples.shape)}"
        raise Error(f"expected a file, or floats from -1 to 1 with a column for each channel, got {got}")
    if not (isinstance(given, int) and 0 < given < 2**31):
        raise Error(f"expected 'sampling_rate' to be a positive integer, got {given!r}")
    mono = _check((samples.mean(1) if samples.ndim == 2 else samples).astype(np.float32), "the audio")
    if given == rate or not len(mono):
        return mono
    frame = av.AudioFrame.from_ndarray(mono[None], "fltp", "mono")
    frame.rate = given
    return _resample([frame], rate)


def cut_at_pauses(samples: Samples, extractor: Any) -> list[Samples]:
    """Pieces that each fit a window."""
    window, pause, pieces = extractor.n_samples, int(_PAUSE_SECONDS * extractor.sampling_rate), []
    while len(samples) > window:
        first = 2 * window // 3
        energy = np.cumsum(np.square(samples[first:window], dtype=np.float64))
        end = first + int((energy[pause:] - energy[:-pause]).argmin()) + pause // 2
        pieces.append(samples[:end])
        samples = samples[end:]
    return [*pieces, samples] if len(samples) else pieces


def make_features(piece: Samples, extractor: Any) -> NDArray[np.float32]:
    """Of a whole window. All frames of its padding are equal, so only the first few are computed."""
    length = min(len(piece) + 2 * extractor.n_fft, extractor.n_samples)
    features = extractor(piece, sampling_rate=extractor.sampling_rate, max_length=length)["input_features"][0]
    return np.pad(features, ((0, 0), (0, extractor.nb_max_frames - features.shape[1])), "edge").astype(np.float32)

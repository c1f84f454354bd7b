"""A folder of audio, as windows of features."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._pretrained.audio import Samples, cut_at_pauses, make_features, read_file
from ..._tools import Error
from ..paths import list_files

_SUFFIXES = (".aac", ".aif", ".aiff", ".flac", ".m4a", ".mp3", ".mp4", ".oga", ".ogg", ".opus", ".wav", ".webm", ".wma")
# More than the regressions can use.
_MOST_CLIPS = 400
# Clips are varied by gains between these powers of ten, as the level of the padding follows theirs.
_GAINS = (-1.5, 0.5)


class Recordings:
    """A clip is a file, or a window's worth of a longer one. A fifth of them are held back."""

    def __init__(self, path: Path, extractor: Any, seed: int) -> None:
        self._extractor, self._draw = extractor, random.Random(seed)
        if not (files := list_files(path, _SUFFIXES) if path.is_dir() else []):
            raise Error(f"{path} is not a folder of audio: expected files in it that end in {', '.join(_SUFFIXES)}")
        self._draw.shuffle(files)
        pieces = (each for file in files for each in cut_at_pauses(read_file(file, extractor.sampling_rate), extractor))
        clips = list(itertools.islice(filter(np.any, pieces), _MOST_CLIPS))
        if len(clips) < 2:
            raise Error(f"{path} gives too few clips with sound to hold some back: {len(clips)}")
        held = max(len(clips) // 5, 1)
        self._held, self._clips = clips[:held], clips[held:]
        minutes = sum(map(len, clips)) / extractor.sampling_rate / 60
        self.summary = f"{path}: read {len(clips):,} clips, {minutes:.1f} minutes in all, from {len(files):,} files"

    def get_held(self) -> Iterator[Samples]:
        return (make_features(clip, self._extractor) for clip in self._held)

    def vary(self, count: int) -> Iterator[Samples]:
        """Beginnings of clips, at other levels. So there is padding, even if all recordings are long."""
        for clip in itertools.islice(itertools.cycle(self._clips), count):
            length = self._draw.randint(self._extractor.n_samples // 30, self._extractor.n_samples // 2)
            yield make_features(clip[:length] * 10 ** self._draw.uniform(*_GAINS), self._extractor)

    def scatter(self, count: int) -> Iterator[Samples]:
        """The same, anywhere in the window, so that a place says nothing about its sound."""
        return (np.roll(each, self._draw.randrange(each.shape[1]), axis=1) for each in self.vary(count))

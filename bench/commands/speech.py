"""Transcribes synthetic speech with Whisper: dense and fitted, beside transformers and faster-whisper."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import faster_whisper
import jiwer
import torch
import transformers
from ctranslate2.converters import TransformersConverter

import mod_mlir
from models.folders import open_folder
from models.speech import FITTED_VOICES, SCORED_VOICES, read_sentences, record

NAME = "openai/whisper-base"
# The seconds of each clip, at most.
FITTED, SCORED = ([10] * 7 + [20]) * 8, {"short": [10] * 100, "long": [30] * 10}
PEER_TYPES = {"f32": "float32", "int8": "int8"}
Transcribe = Callable[[Path], str]


def prepare(data: Path, folder: Path, threads: int) -> None:
    """Whatever the folder lacks."""
    if not (folder / "fit").exists():
        record(folder / "fit", read_sentences(data / "sst2_train.tsv"), FITTED_VOICES, FITTED)
        sentences = read_sentences(data / "sst2_dev.tsv")
        for name, seconds in SCORED.items():
            record(folder / name, sentences, SCORED_VOICES, seconds)
    if not (folder / "fitted").exists():
        mod_mlir.fit(NAME, folder / "fitted", data=folder / "fit", threads=threads)
    if not (folder / "converted").exists():
        TransformersConverter(NAME, copy_files=["tokenizer.json"]).convert(str(folder / "converted"))


def open_runtimes(folder: Path, precision: str, threads: int) -> dict[str, Transcribe]:
    """All are greedy, and are told the language, which would cost faster-whisper a second pass of its encoder."""
    peer = faster_whisper.WhisperModel(str(folder / "converted"), "cpu", 0, PEER_TYPES[precision], threads)
    plain = {"beam_size": 1, "temperature": 0, "without_timestamps": True, "condition_on_previous_text": False}

    def in_faster_whisper(clip: Path) -> str:
        return "".join(each.text for each in peer.transcribe(str(clip), language="en", **plain)[0])

    def in_ours(name: str | Path) -> Transcribe:
        model = mod_mlir.from_pretrained(name, precision=precision, threads=threads)
        return lambda clip: model.transcribe(clip, language="en")

    return {"faster-whisper": in_faster_whisper, "Dense": in_ours(NAME), "Fitted": in_ours(folder / "fitted")}


def compare_with_transformers(clips: list[Path], threads: int) -> None:
    """Each detects the language."""
    model, processor = mod_mlir.from_pretrained(NAME, threads=threads), transformers.AutoProcessor.from_pretrained(NAME)
    reference, equal = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(NAME), 0
    for clip in clips:
        samples = faster_whisper.decode_audio(str(clip))
        tokens = reference.generate(**processor(samples, sampling_rate=16000, return_tensors="pt"))[0]
        equal += model.transcribe(samples) == processor.decode(tokens, skip_special_tokens=True).strip()
    print(f"{equal} of {len(clips)} texts equal those of transformers")


def measure(runtimes: dict[str, Transcribe], clips: list[Path], label: str, threads: int) -> None:
    """They take turns on each clip. One thread is timed by its own work, which leaves other programs out."""
    now = time.process_time if threads == 1 else time.perf_counter
    seconds, texts = dict.fromkeys(runtimes, 0.0), {name: list[str]() for name in runtimes}
    for run in runtimes.values():
        run(clips[0])
    for clip in clips:
        for name, run in runtimes.items():
            time.sleep(0.02)  # The last one's threads stop spinning.
            start = now()
            texts[name].append(run(clip))
            seconds[name] += now() - start
    normalize = transformers.AutoTokenizer.from_pretrained(NAME).normalize
    said = [normalize(clip.with_suffix(".txt").read_text()) for clip in clips]
    rates = {name: jiwer.wer(said, list(map(normalize, heard))) for name, heard in texts.items()}
    cells = (f"{1e3 * seconds[name] / len(clips):.0f} ms, {rates[name]:.1%}" for name in runtimes)
    print(f"| {label}, {len(' '.join(said).split())} words | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with sst2_train.tsv and sst2_dev.tsv; espeak-ng reads some")
    parser.add_argument("--keep", type=Path, help="a folder for the clips and models, which are then used again")
    parser.add_argument("--precisions", nargs="*", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--lengths", nargs="*", choices=SCORED, default=list(SCORED))
    parser.add_argument("--compared", type=int, default=10, help="the short clips that transformers gets; and two long")
    parser.add_argument("--clips", type=int, help="the most of each length")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    transformers.logging.set_verbosity_error()
    with open_folder(args.keep) as folder:
        prepare(args.data, folder, args.threads)
        clips = {name: sorted((folder / name).glob("*.wav")) for name in SCORED}
        if args.compared:
            compare_with_transformers(clips["short"][: args.compared] + clips["long"][:2], args.threads)
        print("| Clips: time of each, word error rate | faster-whisper | Dense | Fitted |\n|---|--:|--:|--:|")
        for precision in args.precisions:
            runtimes = open_runtimes(folder, precision, args.threads)
            for name in args.lengths:
                measure(runtimes, clips[name][: args.clips], f"{precision}, {name}", args.threads)


if __name__ == "__main__":
    main()

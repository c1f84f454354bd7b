"""Times decoding steps of GPT-2 small's and SmolLM2-135M's shapes, dense and routed, beside ONNX Runtime."""

import argparse
import dataclasses
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from safetensors.numpy import save_file

import mod_mlir
from decoder_shapes import HEAD_SIZE, SHAPES, Decoder, Shape
from mod_mlir._tools import run_tool

Array = NDArray[Any]
ROUTING = "blocks=odd select=threshold keys=routed router=normed gate=one keep-first=1"
# An eighth of normal scores are above this.
THRESHOLD = 1.15
LONG_PROMPTS = (512, 960)


def make_feed(shape: Shape, ids: Array, start: int, end: int) -> dict[str, Array]:
    feed = {"input_ids": np.ascontiguousarray(ids[:, start:end])}
    return feed if shape.is_llama else feed | {"position_ids": np.tile(np.arange(start, end), (len(ids), 1))}


class Ours:
    """Holds the first `prompt` of `ids`. A call feeds the others one at a time, and returns the last logits."""

    def __init__(self, model: mod_mlir.Model, shape: Shape, ids: Array, prompt: int) -> None:
        self.model, self.shape, self.batch, self.prompt = model, shape, len(ids), prompt
        feeds = [
            make_feed(shape, ids, 0, prompt),
            *(make_feed(shape, ids, t, t + 1) for t in range(prompt, ids.shape[1])),
        ]
        first, *self.steps = (feed | {"attention_mask": np.ones_like(feed["input_ids"])} for feed in feeds)
        model.reset()
        model.append(sequences=None, last=0, **first)

    def rewind(self) -> None:
        for sequence in range(self.batch):
            self.model.rewind(self.prompt, sequence)

    def __call__(self) -> Array:
        self.rewind()
        for feed in self.steps:
            outputs = self.model.append(sequences=None, last=1, **feed)
        return outputs["logits"]

    def count_bytes(self) -> tuple[float, int]:
        """After a call: the weights and cache that a step must read on average, and the cache that tokens fill."""
        takers = np.ones((self.shape.layers, self.batch, self.prompt + len(self.steps)), int)
        for sequence in range(self.batch):
            for block, positions in self.model.get_taken(sequence).items():
                takers[int(block), sequence] = np.isin(np.arange(takers.shape[2]), positions)
        blocks = takers[..., self.prompt :].any(1).sum()
        keys = (takers.cumsum(2) * takers)[..., self.prompt :].sum()
        read = (blocks * self.shape.block_bytes + keys * self.shape.token_bytes) / len(self.steps)
        return float(read) + self.shape.head_bytes, int(takers.sum()) * self.shape.token_bytes


class Theirs:
    """The same in ONNX Runtime, whose past and present share their memory."""

    def __init__(self, session: Any, shape: Shape, ids: Array, prompt: int) -> None:
        self.session, self.binding = session, session.io_binding()
        self.caches = []
        for port in session.get_inputs():
            if port.name.startswith("past."):
                zeros = np.zeros((len(ids), shape.groups, ids.shape[1], HEAD_SIZE), "f4")
                cache = onnxruntime.OrtValue.ortvalue_from_numpy(zeros)
                self.binding.bind_ortvalue_input(port.name, cache)
                self.binding.bind_ortvalue_output(port.name.replace("past", "present"), cache)
                self.caches.append(cache)
        spans = [(0, prompt), *((t, t + 1) for t in range(prompt, ids.shape[1]))]
        first, *self.steps = (
            make_feed(shape, ids, start, end) | {"attention_mask": np.ones((len(ids), end), np.int64)}
            for start, end in spans
        )
        self.binding.bind_output("logits")
        self.run(first)
        self.logits = np.empty((len(ids), 1, shape.vocabulary), "f4")
        self.binding.bind_output("logits", "cpu", 0, np.float32, self.logits.shape, self.logits.ctypes.data)

    def run(self, feed: dict[str, Array]) -> None:
        for name, array in feed.items():
            self.binding.bind_cpu_input(name, array)
        self.session.run_with_iobinding(self.binding)

    def __call__(self) -> Array:
        for feed in self.steps:
            self.run(feed)
        return self.logits


def measure_bandwidth(folder: Path, threads: int) -> float:
    source, program = Path(__file__).with_name("read_bandwidth.c"), folder / "read_bandwidth"
    subprocess.run(["clang-22", "-O2", "-march=native", "-pthread", source, "-o", program], check=True)
    return float(subprocess.check_output([program, str(threads)]))


def prepare(name: str, shape: Shape, args: argparse.Namespace) -> tuple[mod_mlir.Model, mod_mlir.Model, Any]:
    dense, routed = args.keep / f"{name}-{shape.layers}.onnx", args.keep / f"{name}-{shape.layers}-routed.onnx"
    if not routed.exists():
        Decoder(shape).write(dense)
        biases = {f"mod.router.{block}.bias": np.array([-THRESHOLD], "f4") for block in range(1, shape.layers, 2)}
        save_file(biases, args.keep / "biases.safetensors")
        passes = "--mod-drop-cache", f"--mod-convert={ROUTING}", "--mod-load-weights=file=biases.safetensors"
        run_tool("mod-opt", dense.name, *passes, "-o", routed.name, cwd=args.keep)
    models = []
    for path in (dense, routed):
        run_tool("mod-compile", path, "--decode", "-o", path.with_suffix(".so"))
        models.append(mod_mlir.load(path.with_suffix(".so"), args.threads))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = args.threads, 3
    session = None if args.quick else onnxruntime.InferenceSession(dense, options, providers=["CPUExecutionProvider"])
    return models[0], models[1], session


def time_steps(runs: list[Any], rounds: int) -> list[float]:
    """Milliseconds per step: the median of the rounds, in which the contestants take turns."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, samples in zip(runs, times, strict=True):
            time.sleep(0.1)  # The last contestant's threads stop spinning.
            start = time.perf_counter()
            run()
            samples.append(1e3 * (time.perf_counter() - start) / len(run.steps))
    return [statistics.median(samples) for samples in times]


def describe_profile(run: Ours) -> list[str]:
    rows: dict[str, list[mod_mlir.Launch]] = defaultdict(list)
    run.rewind()
    for feed in run.steps:
        for launch in run.model.profile_append(sequences=None, **feed):
            rows[launch.kernel].append(launch)
    times = {kernel: 1e3 * sum(each.seconds for each in rows[kernel]) / len(run.steps) for kernel in rows}
    lines = [f"| Kernel, at batch {run.batch} | First node | Launches | ms per step |", "|---|---|--:|--:|"]
    for kernel in sorted(rows, key=lambda kernel: -times[kernel]):
        lines.append(
            f"| {kernel} | {rows[kernel][0].node} | {len(rows[kernel]) // len(run.steps)} | {times[kernel]:.3f} |"
        )
    return lines


def run(args: argparse.Namespace) -> None:
    dense_table = ["| Shape | Batch | Prompt | Read, MB | ms | Share of the bandwidth | ONNX Runtime, ms | Speed-up |"]
    routed_table = [
        "| Shape | Batch | Taken | ms | Speed-up | Bytes allow | Share of that | Cache, MB | Filled | If dense |"
    ]
    tables = [dense_table, routed_table]
    for table in tables:
        table.append("|---" + "|--:" * (table[0].count("|") - 2) + "|")
    bandwidth = measure_bandwidth(args.keep, args.threads)
    for name in args.shapes:
        shape = dataclasses.replace(SHAPES[name], layers=args.layers or SHAPES[name].layers)
        dense, routed, session = prepare(name, shape, args)
        for batch, prompt in [(1, args.prompt), (8, args.prompt), *((1, n) for n in LONG_PROMPTS if not args.quick)]:
            ids = np.random.default_rng(0).integers(shape.vocabulary, size=(batch, prompt + args.steps))
            ours = [
                Ours(model, shape, ids, prompt) for model in ([dense, routed] if prompt == args.prompt else [dense])
            ]
            theirs = [Theirs(session, shape, ids, prompt)] if session else []
            for expected in (each() for each in theirs):
                if not (error := np.abs(ours[0]() - expected).max() / np.abs(expected).max()) < 2e-4:
                    raise SystemExit(f"error: {name} differs from ONNX Runtime by {error:.2g}")
            times = time_steps([*ours, *theirs], args.rounds)
            read, filled = ours[0].count_bytes()
            peer = f"{times[-1]:.1f} | {times[-1] / times[0]:.2f}" if theirs else " | "
            share = read / times[0] / 1e6 / bandwidth
            dense_table.append(
                f"| {name} | {batch} | {prompt} | {read / 1e6:.0f} | {times[0]:.1f} | {share:.0%} | {peer} |"
            )
            if prompt != args.prompt:
                continue
            routed_read, routed_filled = ours[1].count_bytes()
            gain, allowed = times[0] / times[1], read / routed_read
            taken = 1 - (filled - routed_filled) / (filled * (shape.layers // 2) / shape.layers)
            caches = " | ".join(f"{n / 1e6:.1f}" for n in (routed.cache_bytes, routed_filled, dense.cache_bytes))
            speed = f"{times[1]:.1f} | {gain:.2f} | {allowed:.2f} | {gain / allowed:.0%}"
            routed_table.append(f"| {name} | {batch} | {taken:.0%} | {speed} | {caches} |")
            if args.profile:
                tables.append(describe_profile(ours[args.profile == "routed"]))
    print(f"f32, {args.threads} threads; read bandwidth {bandwidth:.1f} GB/s; ONNX Runtime {onnxruntime.__version__}")
    for table in tables:
        print("", *table, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--layers", type=int, help="instead of the shape's number")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="leave out ONNX Runtime and the long prompts")
    parser.add_argument("--profile", nargs="?", const="dense", choices=["dense", "routed"], help="time each kernel")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the models there for the next run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.keep = args.keep or Path(folder)
        args.keep.mkdir(parents=True, exist_ok=True)
        run(args)


if __name__ == "__main__":
    main()

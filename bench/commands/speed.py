"""Times GPT-2 small's 12 blocks, dense and with preset=paper, beside ONNX Runtime and PyTorch."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from safetensors.torch import save_file

import mod_mlir
from measure.agreement import TOLERANCE, find_error
from measure.gauges import measure_peak
from measure.timing import Run, time_in_turns
from mod_mlir._tools import run_tool
from models.torch_blocks import build_gpt2, draw_gpt2_input
from runtimes.sessions import open_in_onnxruntime

OURS, TORCH, ORT = "mod-mlir", "PyTorch, eager", "ONNX Runtime"
# ONNX Runtime gets attention both decomposed and as its own op, and is judged by its fastest row.
OPSETS = (20, 23)


def export(model: Any, x: Any, path: Path, opset: int) -> Path:
    torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y"], opset_version=opset, verbose=False)
    return path


def prepare(folder: Path, length: int, threads: int) -> dict[tuple[str, str], Run]:
    """Every contestant, by its model and its name."""
    x = draw_gpt2_input(length)
    dense, routed = build_gpt2(x)
    feed = {"x": x.numpy()}

    def in_onnxruntime(path: Path) -> Run:
        session = open_in_onnxruntime(path, threads)
        return lambda: session.run(None, feed)[0]

    def compiled(path: Path) -> Run:
        run_tool("mod-compile", path, "-o", path.with_suffix(".so"))
        model = mod_mlir.load(path.with_suffix(".so"), threads)
        return lambda: model(**feed)["y"]

    runs: dict[tuple[str, str], Run] = {}
    for kind, model in (("dense", dense), ("topk", routed)):
        runs[kind, TORCH] = lambda model=model: model(x).numpy()  # type: ignore[misc]
        for opset in OPSETS:
            path = export(model, x, folder / f"{kind}-{opset}.onnx", opset)
            runs[kind, f"{ORT}, PyTorch's opset {opset} export"] = in_onnxruntime(path)

    original = folder / f"dense-{OPSETS[0]}.onnx"
    runs["dense", OURS] = compiled(original)
    save_file(routed.get_routers(), folder / "routers.safetensors")
    for select in ("topk", "threshold"):
        path = folder / f"{select}.onnx"
        convert = f"--mod-convert=preset=paper select={select}"
        run_tool("mod-opt", original, convert, f"--mod-load-weights=file={folder}/routers.safetensors", "-o", path)
        runs[select, f"{ORT}, mod-opt's export"] = in_onnxruntime(path)
        runs[select, OURS] = compiled(path)
    return dict(sorted(runs.items(), key=lambda item: (["dense", "topk", "threshold"].index(item[0][0]), item[0][1])))


def check_agreement(runs: dict[tuple[str, str], Run]) -> None:
    for (kind, name), run in runs.items():
        expected = runs["dense" if kind == "dense" else "topk", TORCH]()
        error = find_error(run(), expected)
        if not error < TOLERANCE:
            raise SystemExit(f"error: {name} on the {kind} model differs from PyTorch by {error:.2g}")


def print_tables(times: dict[tuple[str, str], float], flops: dict[str, float], peak: float) -> None:
    print("| Model | Runtime | ms | Share of the FMA peak |\n|---|---|--:|--:|")
    for (kind, name), milliseconds in times.items():
        floor = flops["dense_flops" if kind == "dense" else "routed_flops"] / peak / 1e6
        print(f"| {kind} | {name} | {milliseconds:.0f} | {floor / milliseconds:.0%} |")

    def fastest(kind: str) -> float:
        return min(ms for (k, name), ms in times.items() if k == kind and name.startswith(ORT))

    ratios = {
        "mod-mlir over ONNX Runtime, dense": fastest("dense") / times["dense", OURS],
        "mod-mlir over ONNX Runtime, topk": fastest("topk") / times["topk", OURS],
        "mod-mlir over PyTorch, dense": times["dense", TORCH] / times["dense", OURS],
        "mod-mlir over PyTorch, topk": times["topk", TORCH] / times["topk", OURS],
        "FLOPs, dense over routed": flops["flop_ratio"],
    }
    original = times["dense", f"{ORT}, PyTorch's opset {OPSETS[0]} export"]
    for select in ("topk", "threshold"):
        ratios[f"mod-mlir, {select} over dense"] = times["dense", OURS] / times[select, OURS]
        ratios[f"ONNX Runtime, mod-opt's {select} export over the original"] = (
            original / times[select, f"{ORT}, mod-opt's export"]
        )
    print("\n| Speed-up | |\n|---|--:|")
    for name, ratio in ratios.items():
        print(f"| {name} | {ratio:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        runs = prepare(folder, args.length, args.threads)
        check_agreement(runs)
        flops = json.loads(run_tool("mod-opt", folder / "topk.onnx", "--mod-report=format=json"))["total"]
        peak = measure_peak(args.threads)
        times = time_in_turns(runs, args.rounds)
    print(f"1 x {args.length} tokens, f32, {args.threads} threads; FMA peak {peak:.0f} GFLOP/s;", end=" ")
    print(f"ONNX Runtime {onnxruntime.__version__}, PyTorch {torch.__version__}\n")
    print_tables(times, flops, peak)


if __name__ == "__main__":
    main()

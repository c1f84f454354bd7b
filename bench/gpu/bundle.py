"""Packs everything that run.py needs on a machine that has a GPU, and neither MLIR nor a network."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import timing
import torch

from mod_mlir._tools import run_tool
from models.torch_blocks import build_gpt2

ROOT = Path(__file__).resolve().parents[2]
CALIBRATION = ROOT / "test/Emulator/calibration"
# run.py, and all that it imports from bench/gpu.
SCRIPTS = ["run.py", "timing.py", "device.py"]
LARGEST = 64 << 20
# The conformance corpus's, for f16.
TOLERANCE = 2e-2


def write_models(folder: Path) -> None:
    """Each matrix repeats a small block: that compresses, and takes as long to multiply as any other."""
    torch.set_grad_enabled(False)
    x = timing.draw(16)
    model, _ = build_gpt2(torch.from_numpy(x).float())
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.copy_(weight[:32, :32].repeat(weight.shape[0] // 32, weight.shape[1] // 32) / 8)
    expected = model.half().float()(torch.from_numpy(x).float()).half().numpy()

    dense, routed = (folder / form / "model.onnx" for form in timing.FORMS)
    dense.parent.mkdir(parents=True)
    routed.parent.mkdir()
    torch.onnx.export(
        model.half(),
        (torch.from_numpy(x),),
        dense,
        input_names=["x"],
        output_names=["y"],
        dynamic_shapes=({1: torch.export.Dim("sequence")},),
        opset_version=20,
        verbose=False,
    )
    run_tool("mod-opt", dense, "--mod-convert=preset=paper", "-o", routed)
    for path in (dense, routed):
        run_tool("mod-compile", path, "--target=sm_80", "-o", path.with_suffix(".so"))
    np.savez(dense.with_name("0.npz"), tolerance=TOLERANCE, where=True, **{"input:x": x, "output:y": expected})


def record_checks(folder: Path) -> None:
    """The numerical tests run on the emulator, and save their libraries, inputs and expected values."""
    folder.mkdir()
    tests = [ROOT / "test/Gpu" / name for name in ("test_gpu_kernels.py", "test_gpu_models.py")]
    command: list[str | Path] = [sys.executable, "-m", "pytest", "--quiet", "--numprocesses=auto", *tests]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"MOD_GPU_RECORD": str(folder)}, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the .tar.xz to write")
    parser.add_argument(
        "--calibration", type=Path, help="a folder of more calibration cases; those for sm_80 are taken"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "gpu-bundle")
        for package in (ROOT / "python/mod_mlir", ROOT / "bench/models"):
            shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
        for script in (*(ROOT / "bench/gpu" / each for each in SCRIPTS), CALIBRATION / "replay.py"):
            shutil.copy(script, folder)
        subprocess.run([sys.executable, CALIBRATION / "make_f16_cases.py", folder / "calibration"], check=True)
        for launch in args.calibration.glob("*/launch.json") if args.calibration else ():
            if json.loads(launch.read_text())["target"] == "sm_80":
                shutil.copytree(launch.parent, folder / "calibration" / launch.parent.name, dirs_exist_ok=True)
        write_models(folder / "models")
        record_checks(folder / "checks")
        with tarfile.open(args.output, "w:xz", preset=2) as archive:
            archive.add(folder, folder.name)
    size = args.output.stat().st_size
    print(f"{args.output}: {size / 2**20:.1f} MiB")
    if size >= LARGEST:
        raise SystemExit(f"error: expected a bundle under {LARGEST >> 20} MiB")


if __name__ == "__main__":
    main()

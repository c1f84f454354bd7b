"""Packs hardware/run.py and all that it needs, for a machine that has a GPU, and neither MLIR nor a network."""

import argparse
import hashlib
import json
import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import block_times
import numpy as np
import onnx
import onnx.parser
import sass
import step_times
import torch
from kernel_times import KERNELS, Kernel
from plan import TARGETS
from safetensors.torch import save_file

from mod_mlir import Error
from mod_mlir._tools import find_tool, run_tool
from models.shapes import Shape
from transformer import Config, Graph, Transformer, write

ROOT = Path(__file__).resolve().parents[2]
CALIBRATION = ROOT / "test/Emulator/calibration"
RECORDED = ("kernels", "gradients", "models", "paper", "decode")
LARGEST = 60 << 20
# Experiments on sm_90a's PTX: the kernels that each suits, and what it replaces.
EDITS = {"no-turns": ("attention", r"bar\.(sync|arrive)\s+%\w+, 256;", "")}


def write_assembler(path: Path) -> Path:
    """A ptxas that makes sm_90 cubins of sm_80's PTX. An H100 refuses sm_80's own, and would compile each library."""
    ptxas = shutil.which("ptxas") or sass.TOOLS / "ptxas"
    path.write_text(f'#!/usr/bin/env bash\nexec {shlex.quote(str(ptxas))} "${{@/%sm_80/sm_90}}"\n')
    path.chmod(0o755)
    return path


def compile_for_each_target(source: Path, folder: Path, precision: str, targets: tuple[str, ...] = TARGETS) -> None:
    def build(target: str) -> None:
        run_tool("mod-compile", source, f"--target={target}", f"--precision={precision}", "-o", folder / f"{target}.so")

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as threads:
        list(threads.map(build, targets))


def write_checks(folder: Path, selection: str) -> None:
    """The numerical tests save their libraries, inputs and expected values."""
    folder.mkdir()
    tests = [ROOT / f"test/Gpu/test_gpu_{name}.py" for name in RECORDED]
    command: list[str | Path] = [sys.executable, "-m", "pytest", "-q", "--numprocesses=auto", "-k", selection, *tests]
    subprocess.run(
        command, cwd=ROOT, env=os.environ | {"MOD_GPU_RECORD": str(folder), "MOD_EMULATOR_SM": "80"}, check=True
    )


def write_calibration(folder: Path, more: Path | None) -> None:
    subprocess.run([sys.executable, CALIBRATION / "make_cases.py", folder], check=True)
    if more:
        shutil.copytree(more, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)


def write_runtime(folder: Path, scratch: Path) -> None:
    dense, routed = write(Config(layers=1), scratch / "dense.onnx"), scratch / "routed.onnx"
    run_tool("mod-opt", dense, "--mod-convert=blocks=0 select=threshold", "-o", routed)
    compile_for_each_target(routed, folder, "bf16")


def write_kernel(kernel: Kernel, path: Path) -> Path:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]>\n{kernel.get_onnx_text()}')
    if not kernel.is_attention:
        bits = kernel.get_weights()
        weights = onnx.helper.make_tensor("w", onnx.TensorProto.BFLOAT16, bits.shape, bits.tobytes(), raw=True)
        model.graph.initializer.append(weights)
    onnx.save(model, path)
    return path


def write_kernels(folder: Path, scratch: Path, compilers: dict[str, str]) -> None:
    for name, kernel in KERNELS.items():
        source = write_kernel(kernel, scratch / "kernel.onnx")
        compile_for_each_target(source, folder / name, "bf16")
        flags: list[str | Path] = [source, "--target=sm_90a", "--precision=bf16", "-o"]
        for variant, compiler in compilers.items():
            subprocess.run([compiler, *flags, folder / name / f"{variant}.so"], check=True)
        run_tool("mod-compile", *flags, ptx := folder / name / "sm_90a.ptx", "--emit=ptx")
        for variant, (kinds, old, new) in EDITS.items():
            edited, count = re.subn(old, new, ptx.read_text())
            if count and re.match(kinds, name):
                ptx.with_stem(variant).write_text(edited)


def write_blocks(shape: Shape, folder: Path, scratch: Path) -> None:
    """Llama's are large, so they come only as libraries, and only for the first target."""
    dense, routed = (folder / form / "model.onnx" for form in ("dense", "routed"))
    dense.parent.mkdir(parents=True)
    routed.parent.mkdir()
    block_times.save_seeds(shape, folder / "seeds.npz")
    model = block_times.build(shape, folder / "seeds.npz")
    save_file(model.get_routers(), routers := scratch / "routers.safetensors")
    model.is_routed, model.form, model.tables = False, "standard", [each.half() for each in model.tables]
    torch.onnx.export(
        model.half(),
        (torch.from_numpy(block_times.draw(shape, 2, 16)),),
        dense,
        input_names=["x"],
        output_names=["y"],
        dynamic_shapes=({0: torch.export.Dim("batch"), 1: torch.export.Dim("sequence", max=8192)},),
        opset_version=20,
        verbose=False,
    )
    run_tool("mod-opt", dense, "--mod-convert=preset=paper", f"--mod-load-weights=file={routers}", "-o", routed)
    for path in (dense, routed):
        compile_for_each_target(path, path.parent, "f16", TARGETS[:1] if shape.is_llama else TARGETS)
    for path in folder.glob("*/model.onnx*") if shape.is_llama else []:
        path.unlink()


class SharingGraph(Graph):
    """Every block has the same matrices, which repeat a small one."""

    def __init__(self) -> None:
        super().__init__(seed=0)
        self.matrices: dict[tuple[int, ...], str] = {}
        self.uses = 0

    def linear(self, x: str, rows: int, columns: int) -> str:
        # A block has five, and two of those have one shape.
        key, side = (self.uses % 5, rows, columns), block_times.SIDE
        self.uses += 1
        if key not in self.matrices:
            small = self.random.standard_normal((side, side), "f4") * side**0.5 / rows / 2
            self.matrices[key] = self.constant(np.tile(small, (rows // side, columns // side)))
        return str(self.MatMul(x, self.matrices[key]))


class SharingTransformer(Transformer):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        own, self.g = self.g, SharingGraph()
        self.g.nodes, self.g.weights = own.nodes, own.weights


def write_step(folder: Path, scratch: Path) -> None:
    folder.mkdir()
    source = write(Config("llama", **step_times.SIZES), scratch / "step.onnx", SharingTransformer)
    run_tool("mod-compile", source, "--decode", "--target=sm_90a", "--precision=bf16", "-o", folder / "sm_90a.so")


def copy_scripts(folder: Path) -> None:
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "bench/gpu/hardware", folder, ignore=ignore)
    for package in (ROOT / "python/mod_mlir", ROOT / "bench/models"):
        shutil.copytree(package, folder / package.name, ignore=ignore)
    shutil.copy(CALIBRATION / "replay.py", folder)
    compiler = subprocess.check_output([find_tool("mod-compile"), "--version"], text=True)
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    (folder / "bundle.json").write_text(json.dumps({"compiler": compiler.strip(), "commit": commit.stdout.strip()}))


def pack(folder: Path, path: Path) -> None:
    """Equal files become hard links. Files of a kind lie together, where xz finds what they share."""
    files = sorted((each for each in folder.rglob("*") if each.is_file()), key=lambda each: (each.suffix, each))
    first: dict[bytes, str] = {}
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 32 << 20}]
    with lzma.open(path, "wb", filters=filters) as packed, tarfile.open(fileobj=packed, mode="w|") as archive:
        for file in (each for each in files if each.suffix != ".h"):
            entry = tarfile.TarInfo(str(file.relative_to(folder.parent)))
            with file.open("rb") as stream:
                original = first.setdefault(hashlib.file_digest(stream, "sha1").digest(), entry.name)
                if original == entry.name:
                    entry.size = stream.tell()
                else:
                    entry.type, entry.linkname = tarfile.LNKTYPE, original
                stream.seek(0)
                archive.addfile(entry, stream)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the .tar.xz to write")
    parser.add_argument("--calibration", type=Path, metavar="FOLDER", help="more calibration cases")
    parser.add_argument("--tests", default="", metavar="EXPRESSION", help="record only these, as for pytest -k")
    parser.add_argument(
        "--compiler",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "PATH"),
        help="also time the sm_90a kernels of another build of mod-compile, as the variant NAME",
    )
    args = parser.parse_args()
    if args.calibration and not any(args.calibration.glob("*/launch.json")):
        raise Error(f"--calibration: {args.calibration} holds no case")
    for name, path in args.compiler:
        if not re.fullmatch(r"[\w-]+", name) or name in (*TARGETS, *EDITS, "torch") or not shutil.which(path):
            raise Error(f"--compiler: expected a new name and a program, got '{name}' and '{path}'")
    if not args.output.parent.is_dir():
        raise Error(f"cannot write {args.output}: no such folder")
    return args


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as name:
        scratch, folder = Path(name), Path(name, "gpu-bundle")
        os.environ["MOD_PTXAS"] = str(write_assembler(scratch / "ptxas"))
        stages: dict[str, Callable[[], None]] = {
            "scripts": lambda: copy_scripts(folder),
            "calibration": lambda: write_calibration(folder / "calibration", args.calibration),
            "runtime": lambda: write_runtime(folder / "runtime", scratch),
            "kernels": lambda: write_kernels(folder / "kernels", scratch, dict(args.compiler)),
            **{
                model: partial(write_blocks, shape, folder / "blocks" / model, scratch)
                for model, shape in block_times.MODELS.items()
            },
            "step": lambda: write_step(folder / "step", scratch),
            "checks": lambda: write_checks(folder / "checks", args.tests),
            "packing": lambda: pack(folder, scratch / "packed"),
        }
        for stage, action in stages.items():
            start = time.monotonic()
            action()
            print(f"{stage}: {time.monotonic() - start:.0f} s", flush=True)
        shutil.move(scratch / "packed", args.output)
    size = args.output.stat().st_size
    print(f"{args.output}: {size / 2**20:.1f} MiB")
    if size >= LARGEST:
        raise Error(f"expected a bundle under {LARGEST >> 20} MiB")


if __name__ == "__main__":
    try:
        main()
    except (Error, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")

"""Each runtime's ways to run routed blocks. The peers get static shapes, which suit them best."""

import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import mod_mlir
from measure.timing import Run
from mod_mlir._tools import run_tool
from models.torch_blocks import Blocks
from runtimes.sessions import compile_in_torch, open_in_onnxruntime, open_in_openvino


@dataclass
class Case:
    """Files that are already in `folder` are used again."""

    model: Blocks
    inputs: dict[str, Tensor]
    folder: Path
    threads: int

    @property
    def feed(self) -> dict[str, Any]:
        return {name: each.numpy() for name, each in self.inputs.items()}

    @property
    def is_long(self) -> bool:
        """Attention in standard ops holds every score, which then takes too much memory."""
        return bool(self.inputs["x"].shape[1] > 2048)

    def export(self, form: str, is_routed: bool = True) -> Path:
        """The dense model keeps its batch and length symbolic."""
        path = self.folder / f"{form if is_routed else 'dense'}.onnx"
        if not path.exists():
            self.model.form, self.model.is_routed = form, is_routed
            axes = {} if is_routed else {name: {0: "batch", 1: "sequence"} for name in self.inputs}
            options = {"input_names": list(self.inputs), "output_names": ["y"], "dynamic_axes": axes}
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(self.model, (*self.inputs.values(),), path, opset_version=20, dynamo=False, **options)
            self.model.form, self.model.is_routed = "torch", True
        return path

    def convert(self) -> Path:
        if not (path := self.folder / "routed.onnx").exists():
            save_file(self.model.get_routers(), routers := self.folder / "routers.safetensors")
            passes = "--mod-convert=preset=paper", f"--mod-load-weights=file={routers}"
            run_tool("mod-opt", self.export("standard", is_routed=False), *passes, "-o", path)
        return path


def in_mod_mlir(case: Case, precision: str) -> list[Run]:
    library = case.folder / f"{precision}.so"
    run_tool("mod-compile", case.convert(), f"--precision={precision}", "-o", library)
    model, feed = mod_mlir.load(library, case.threads), case.feed
    return [lambda: model(**feed)["y"]]


def in_onnxruntime(case: Case, precision: str) -> list[Run]:
    """It has no bf16 products on x86."""

    def start(path: Path) -> Run:
        session, feed = open_in_onnxruntime(path, case.threads), case.feed
        return lambda: session.run(None, feed)[0]

    if precision != "f32":
        return []
    others = [] if case.is_long else [case.export("standard"), case.convert()]
    return [*map(start, (case.export("contrib"), *others))]


def in_openvino(case: Case, precision: str) -> list[Run]:
    """Straight from PyTorch attention stays one op, and from ONNX OpenVINO fuses it another way."""
    import openvino

    def start(model: Any) -> Run:
        request, feed = open_in_openvino(model, case.threads, precision), list(case.feed.values())
        return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]

    if not (direct := case.folder / "direct.xml").exists():
        case.model.form, example = "standard", tuple(case.inputs.values())
        model = openvino.convert_model(torch.export.export(case.model, example), input=[[*x.shape] for x in example])
        openvino.save_model(model, direct, compress_to_fp16=False)
        case.model.form = "torch"
    return [start(direct), start(case.export("standard"))]


def in_torch(case: Case, precision: str) -> list[Run]:
    compiled = compile_in_torch(case.model)

    def run() -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            return compiled(*case.inputs.values()).float().numpy()

    return [run]


def in_iree(case: Case, precision: str) -> list[Run]:
    from iree import runtime

    if case.is_long:
        return []
    tools, imported, module = Path(sys.executable).parent, case.folder / "iree.mlir", case.folder / f"{precision}.vmfb"
    if not module.exists():
        subprocess.run([tools / "iree-import-onnx", case.export("standard"), "-o", imported], check=True)
        flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
        flags += ["--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3", "--iree-opt-data-tiling"]
        flags += ["--iree-opt-experimental-early-data-tiling"]
        if precision == "bf16":
            flags += [f"--iree-global-opt-demote-contraction-inputs-{each}" for each in ("type=bf16", "operations=all")]
        done = subprocess.run([tools / "iree-compile", imported, *flags, "-o", module], check=False)
        imported.unlink()
        if done.returncode:  # If it was killed, as for memory, it has said nothing and may have left half a file.
            print(f"warning: iree-compile ended with status {done.returncode}, without {module}", file=sys.stderr)
            module.unlink(missing_ok=True)
            return []
    runtime.flags.parse_flags(f"--task_topology_group_count={case.threads}")
    function, feed = runtime.load_vm_flatbuffer_file(str(module), driver="local-task").main_graph, case.feed
    return [lambda: function(*feed.values()).to_host()]


RUNTIMES = {
    "mod-mlir": in_mod_mlir,
    "ONNX Runtime": in_onnxruntime,
    "OpenVINO": in_openvino,
    "torch.compile": in_torch,
    "IREE": in_iree,
}

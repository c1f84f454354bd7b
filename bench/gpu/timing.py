"""Times GPT-2 small's 12 blocks in f16 on one runtime, with tensors on the device. Each run is waited for."""

import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from device import DeviceRun
from numpy.typing import NDArray

import mod_mlir
from mod_mlir._cuda import primary_context

WIDTH, FORMS = 768, ("dense", "routed")
TILINGS = {"": "chosen", "0": "128", "1": "64", "2": "32"}
PROVIDERS = {"onnxruntime": "CUDAExecutionProvider", "tensorrt": "TensorrtExecutionProvider"}


class UnavailableError(Exception):
    """This machine lacks what a step needs."""


@dataclass(frozen=True)
class Plan:
    models: Path
    lengths: list[int]
    runs: int
    # The peers run on the CPU in a rehearsal, since the emulator cannot load their kernels.
    peer_device: str

    def time(self, name: str, form: str, length: int, run: Callable[[], object]) -> None:
        samples = []
        for _ in range(self.runs):
            start = time.perf_counter()
            run()
            samples.append(1e3 * (time.perf_counter() - start))
        # The first half warms up: it compiles, records graphs and raises the clocks.
        print(f"{name:32} {form:6} {length:6} tokens {statistics.median(samples[self.runs // 2 :]):10.3f} ms")


def draw(length: int) -> NDArray[Any]:
    return np.random.default_rng(0).standard_normal((1, length, WIDTH)).astype("f2")


def time_ours(plan: Plan, form: str, x: NDArray[Any]) -> None:
    kernels: dict[str, Counter[str]] = {}
    for tiling, label in TILINGS.items():
        os.environ["MOD_GPU_TILES"] = tiling
        with primary_context():
            model = mod_mlir.load(plan.models / form / "model.so")
            run = DeviceRun(model, {"x": x})
            plan.time(f"mod-mlir, tiles {label}", form, x.shape[1], lambda run=run: (run.queue(), run.synchronize()))  # type: ignore[misc]
            for launch in model.profile(x=x):
                kernels.setdefault(launch.kernel, Counter())[label] += round(1e6 * launch.seconds)
    print("  microseconds, by tiles", *(f"{label:>10}" for label in TILINGS.values()))
    for kernel, times in kernels.items():
        print(f"  {kernel:22}", *(f"{microseconds:10}" for microseconds in times.values()))


def time_torch(plan: Plan, form: str, x: NDArray[Any], compiles: bool) -> None:
    import torch

    from models.torch_blocks import build_gpt2

    if plan.peer_device == "cuda" and not torch.cuda.is_available():
        raise UnavailableError("PyTorch finds no GPU")
    torch.set_grad_enabled(False)
    dense, routed = build_gpt2(torch.from_numpy(draw(16)).float())
    model = (dense if form == "dense" else routed).to(plan.peer_device).half()
    model = torch.compile(model, mode="reduce-overhead", dynamic=False) if compiles else model
    tensor, wait = torch.from_numpy(x).to(plan.peer_device), getattr(torch, plan.peer_device).synchronize
    plan.time("torch.compile" if compiles else "PyTorch, eager", form, x.shape[1], lambda: (model(tensor), wait()))


def time_onnxruntime(plan: Plan, form: str, x: NDArray[Any], provider: str) -> None:
    import onnxruntime

    provider = provider if plan.peer_device == "cuda" else "CPUExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise UnavailableError(f"ONNX Runtime has no {provider}")
    providers = (
        [(provider, {"trt_fp16_enable": True}), PROVIDERS["onnxruntime"]] if "Tensorrt" in provider else [provider]
    )
    session = onnxruntime.InferenceSession(plan.models / form / "model.onnx", providers=providers)
    if session.get_providers()[0] != provider:
        raise UnavailableError(f"ONNX Runtime cannot load its {provider}")
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(x, plan.peer_device))
    binding.bind_output("y", plan.peer_device)
    plan.time(provider, form, x.shape[1], lambda: session.run_with_iobinding(binding))


def time_runtime(plan: Plan, runtime: str) -> None:
    for x in map(draw, plan.lengths):
        for form in FORMS:
            if runtime == "mod-mlir":
                time_ours(plan, form, x)
            elif runtime in PROVIDERS:
                time_onnxruntime(plan, form, x, PROVIDERS[runtime])
            else:
                time_torch(plan, form, x, compiles=runtime == "torch.compile")

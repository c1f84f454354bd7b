"""Times GPT-2 small's 12 blocks, and two of Llama-3-8B's, in f16, dense and with `preset=paper`, on the device.

We tune first. Each run is waited for, and the last one's output is checked against PyTorch's in f32.
"""

import copy
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytorch
import torch
from device import DeviceRun
from numpy.typing import NDArray
from plan import TARGETS, Plan
from workers import Result, UnavailableError

import mod_mlir
from models.shapes import CAPACITY_DIVISOR, SHAPES, Shape
from models.torch_blocks import Blocks

MODELS = {
    "gpt2": SHAPES["GPT-2"],
    "llama": Shape(2, heads=32, kv_heads=8, hidden=14336, is_causal=True, is_llama=True, head_size=128),
}
PROVIDERS = {"onnxruntime": "CUDAExecutionProvider", "tensorrt": "TensorrtExecutionProvider"}
# The conformance corpus's for f16, but of what the blocks add to their input.
TOLERANCE = 2e-2
# Each matrix repeats a block of this side: that compresses, and takes as long to multiply as any other.
SIDE = 32
# Router i reads only feature i, which is this far from zero. So no rounding changes which tokens it takes.
MARGIN = 16


def save_seeds(shape: Shape, path: Path) -> None:
    """All that `build` needs, as another version of PyTorch may draw other numbers."""
    state = Blocks(shape).blocks.state_dict()
    # What the blocks add must dwarf the rounding of an f16 output, and stay under the routers' margin.
    scale = (96 / shape.width) ** (1 / 3)
    np.savez(
        path,
        **{name: (t[:SIDE, :SIDE] * scale if t.ndim == 2 else t).half().numpy() for name, t in state.items()},
    )


@functools.cache
def build(shape: Shape, path: Path) -> Blocks:
    model, seeds = Blocks(shape, scores_by_matmul=True), np.load(path)
    model.eval().requires_grad_(False)
    for name, weight in model.blocks.state_dict().items():
        weight.copy_(torch.from_numpy(seeds[name]).repeat(*np.floor_divide(weight.shape, seeds[name].shape).tolist()))
    for number, router in model.routers.items():
        router.weight.zero_()[0, int(number)] = 0.5 / MARGIN
        router.bias.zero_()
    return model


def draw(shape: Shape, batch: int, length: int) -> NDArray[Any]:
    """A router takes the same positions in every sequence."""
    random = np.random.default_rng(0)
    x = random.standard_normal((batch, length, shape.width), "f4")
    for number in range(1, shape.layers, 2):
        x[:, :, number] = np.where(random.permutation(length) < length // CAPACITY_DIVISOR, MARGIN, -MARGIN)
    return x.astype("f2")


def time_runs(plan: Plan, run: Callable[[], object]) -> Result:
    samples = []
    for _ in range(plan.runs):
        start = time.perf_counter()
        run()
        samples.append(1e6 * (time.perf_counter() - start))
    # The first half warms up: it compiles, records graphs and raises the clocks.
    return {"microseconds": statistics.median(samples[plan.runs // 2 :])}


def time_ours(plan: Plan, library: Path, x: NDArray[Any]) -> tuple[Result, Any]:
    run = DeviceRun(mod_mlir.load(library), {"x": x})
    if not plan.is_rehearsal:
        run.model.tune(x=x)

    def finish() -> None:
        run.queue()
        run.synchronize()

    result, y = time_runs(plan, finish), run.read()["y"]
    # These are outside a graph, so a short kernel shows the host's rate of launching.
    profile: dict[str, float] = {}
    for launch in run.model.profile(x=x):
        profile[launch.kernel] = profile.get(launch.kernel, 0) + 1e6 * launch.seconds
    return result | {"profiled_microseconds": profile}, y


def time_torch(plan: Plan, model: Blocks, x: Any, compiles: bool) -> tuple[Result, Any]:
    model, outputs = copy.deepcopy(model).half(), {}
    torch.compiler.reset()
    function = torch.compile(model, mode="reduce-overhead", dynamic=False) if compiles else model

    def finish() -> None:
        outputs["y"] = function(x)
        getattr(torch, plan.torch_device).synchronize()

    return time_runs(plan, finish), outputs["y"]


def time_onnxruntime(plan: Plan, path: Path, x: NDArray[Any], provider: str) -> tuple[Result, Any]:
    import onnxruntime

    provider = "CPUExecutionProvider" if plan.is_rehearsal else provider
    if provider not in onnxruntime.get_available_providers():
        raise UnavailableError(f"ONNX Runtime has no {provider}")
    providers = (
        [(provider, {"trt_fp16_enable": True}), PROVIDERS["onnxruntime"]] if "Tensorrt" in provider else [provider]
    )
    session = onnxruntime.InferenceSession(path, providers=providers)
    if session.get_providers()[0] != provider:
        raise UnavailableError(f"ONNX Runtime cannot load its {provider}")
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(x, plan.torch_device))
    binding.bind_output("y", plan.torch_device)
    return time_runs(plan, lambda: session.run_with_iobinding(binding)), binding.copy_outputs_to_cpu()[0]


def time_blocks(plan: Plan, name: str, form: str, batch: int, length: int, runtime: str) -> Result:
    torch.set_grad_enabled(False)
    folder, device, x = plan.bundle / "blocks" / name, pytorch.get_device(plan), draw(MODELS[name], batch, length)
    model, tensor = build(MODELS[name], folder / "seeds.npz").to(device), torch.from_numpy(x).to(device)
    model.is_routed = form == "routed"
    model.tables = [each.to(device) for each in model.tables]
    if runtime in TARGETS:
        result, y = time_ours(plan, folder / form / f"{runtime}.so", x)
    elif runtime in PROVIDERS:
        result, y = time_onnxruntime(plan, folder / form / "model.onnx", x, PROVIDERS[runtime])
    else:
        result, y = time_torch(plan, model, tensor, compiles=runtime == "torch.compile")
    expected = model(tensor.float())
    error = pytorch.find_error(y, expected, expected - tensor)
    # A peer's accuracy is its own affair.
    return result | ({"error": error, "tolerance": TOLERANCE} if runtime in TARGETS else {"peer_error": f"{error:.2g}"})

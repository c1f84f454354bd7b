"""Running a model in ONNX Runtime and as a compiled library."""

import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import mod_mlir
from mod_mlir._tools import find_tool, run_tool

ROOT = Path(__file__).resolve().parents[2]
EMULATOR = ROOT / "build/emulator/libcuda.so.1"
TOLERANCE = 2e-5
# With this processor's extensions, and without.
CPUS = ["native", "avx2"]
FEATURES = set(Path("/proc/cpuinfo").read_text().split())
# Each has an instruction of its own for bytes, or does without.
BYTE_CPUS = [
    "avx2",
    *(
        cpu
        for cpu, needed in (("alderlake", "avx_vnni"), ("avx512", "avx512vl"), ("icelake-server", "avx512_vnni"))
        if needed in FEATURES
    ),
]


def draw(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype("f4")


def run_onnxruntime(path, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def rewrite(path, name, *passes):
    """Runs mod-opt, and returns the file `name` that it wrote beside `path`."""
    run_tool("mod-opt", path, *passes, "-o", path.with_name(name))
    return path.with_name(name)


def build(path, *flags, threads=2):
    """For this processor alone, which is quicker, unless a flag names another."""
    usual = [] if any(flag.startswith("--cpu") for flag in flags) else ["--cpu=native"]
    run_tool("mod-compile", path, *usual, *flags, "-o", path.with_suffix(".so"))
    return mod_mlir.load(path.with_suffix(".so"), threads)


def run_in_steps(model, feed, step, output="output"):
    """Decodes `step` tokens at a time from the start, and joins the outputs."""
    model.reset()
    starts = range(0, feed["input_ids"].shape[1], step)
    parts = ({name: each[:, i : i + step] for name, each in feed.items()} for i in starts)
    return np.concatenate([model.append(**part)[output] for part in parts], 1)


def count_work(launches, kind):
    return sum(launch.work for launch in launches if launch.kernel.startswith(kind))


def save_inputs(folder, feed):
    """For mod-run."""
    for name, array in feed.items():
        np.save(Path(folder, f"{name}.npy"), array)


def read_weights(path):
    return {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}


def write_text_model(path, text, opset=20, weights=None):
    """Saves a graph in ONNX's text form, with `weights` as more initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in (weights or {}).items())
    onnx.save(model, path)
    return path


def assert_close(got, expected, where=..., tolerance=TOLERANCE):
    """Floats agree to `tolerance` of the largest expected value, and other types exactly."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    got, expected = got[where], expected[where]
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
    else:
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * float(largest))


def assert_refused(command, *texts, **options):
    """The command exits with 1, and prints an error with all of `texts`."""
    tool, *arguments = shlex.split(command)
    done = subprocess.run([find_tool(tool), *arguments], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 1, done.stderr
    for text in ("error:", *texts):
        assert text in done.stderr

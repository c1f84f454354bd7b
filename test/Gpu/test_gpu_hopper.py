"""sm_90a. Its kernels differ from sm_80's only in products of halves, so those tests run again."""

import re
import subprocess

import pytest
import test_gpu_decode as decoding
import test_gpu_gradients as gradients
import test_gpu_kernels as kernels
import test_gpu_models as models
from emulated import PTXAS, Library, count, round_to

import mod_mlir
from harness import draw, rewrite, write_text_model
from mod_mlir._tools import run_tool
from transformer import Config, write

CASES = [
    (kernels.test_matmul_of_weights, "bf16", 3, 2),
    (kernels.test_matmul_of_weights, "f16", 200, 132),
    (kernels.test_matmul_of_weights, "bf16", 331, 141),
    (kernels.test_matmul_of_weights, "f32", 200, 132),
    (kernels.test_matmul_of_activations, "bf16", (72, 136)),
    *((kernels.test_attention, "bf16", *sizes) for sizes in [(1, 1), (20, 33), (80, 96), (256, 256)]),
    (gradients.test_gradients_of_a_matmul, "bf16", 131, 141),
    (gradients.test_gradients_of_a_matmul, "f16", 200, 136),
    (gradients.test_matmul_of_a_transposed_input, "f16", "K"),
    (gradients.test_attention_and_its_gradients, "bf16", 20, 33, 1, True, 2),
    (gradients.test_attention_and_its_gradients, "f16", 192, 128, 2, False, 0),
    (models.test_lower_precisions_match_the_cpu, "llama", "bf16"),
    (models.test_lower_precisions_match_the_cpu, "bert", "f16"),
    (decoding.test_steps_match_a_whole_run, "bf16"),
]


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setenv("MOD_EMULATOR_SM", "90")


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([case[0].__name__, *map(str, case[1:])]))
def test_as_on_sm_80(case, tmp_path):
    test, *arguments = case
    test(*arguments, tmp_path)


def compile_product(tmp_path, w):
    text = f"main (float[M, {len(w)}] x) => (y) {{ y = MatMul(x, w) }}"
    return Library(write_text_model(tmp_path / "m.onnx", text, weights={"w": w}), "bf16")


def test_two_blocks_on_each_multiprocessor_share_out_the_tiles(tmp_path):
    x, w, tiling = draw(64 * 100 + 5, 330), draw(330, 130), 1
    library, expected = compile_product(tmp_path, w), round_to(x, "bf16") @ round_to(w, "bf16")
    library.check({"x": x}, {"y": expected.astype("f4")}, tilings=[tiling])
    found = count(library.load(tiling), {"x": x}, "matmul")
    assert found["blocks"] == 2 * 132
    assert found["mma_multiply_adds"] == 101 * 3 * 64 * 64 * 384


def test_another_gpu_is_refused(tmp_path, monkeypatch):
    library = compile_product(tmp_path, draw(8, 8))
    monkeypatch.setenv("MOD_EMULATOR_SM", "80")
    with pytest.raises(RuntimeError, match="needs sm_90a, but the GPU is sm_80"):
        mod_mlir.load(library.path)


@pytest.mark.parametrize("flag", ["--train=*", "--decode"])
def test_the_assembler_neither_spills_nor_serialises(flag, tmp_path):
    dense, ptx = write(Config("gpt2", layers=1, heads=2, head_size=64, hidden=256), tmp_path / "d.onnx"), tmp_path / "p"
    path = rewrite(dense, "routed.onnx", "--mod-convert=preset=paper blocks=0 select=threshold")
    run_tool("mod-compile", path, flag, "--target=sm_90a", "--precision=bf16", "--emit=ptx", "-o", ptx)
    assert "wgmma.mma_async" in ptx.read_text()
    assert ("cp.async.bulk" in ptx.read_text()) == (flag == "--decode")  # Trained weights are not packed.
    if not PTXAS:
        pytest.skip("ptxas is not installed")
    log = subprocess.run([PTXAS, "-v", "-arch=sm_90a", ptx, "-o", tmp_path / "c"], capture_output=True, check=True)
    assert set(re.findall(rb"(\d+) bytes spill", log.stderr)) == {b"0"}
    assert not re.search(rb"C75\d\d", log.stdout + log.stderr)

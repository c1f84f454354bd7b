"""sm_90a. Its kernels differ from sm_80's only in products of halves, so those tests run again."""

import re
import subprocess

import numpy as np
import pytest
import test_gpu_decode as decoding
import test_gpu_gradients as gradients
import test_gpu_kernels as kernels
import test_gpu_models as models
from device import DeviceRun
from emulated import PTXAS, ROUNDING, TILINGS, Library, count, round_to

import mod_mlir
from harness import TOLERANCE, build, draw, rewrite, write_text_model
from mod_mlir._cuda import primary_context
from mod_mlir._tools import run_tool
from transformer import Config, make_inputs, write

CASES = [
    (kernels.test_matmul_of_weights, "bf16", 3, 2),
    (kernels.test_matmul_of_weights, "f16", 200, 132),
    (kernels.test_matmul_of_weights, "bf16", 331, 141),
    (kernels.test_matmul_of_weights, "f32", 200, 132),
    (kernels.test_matmul_of_activations, "bf16", (72, 136)),
    *((kernels.test_attention, "bf16", *sizes) for sizes in [(1, 1), (20, 33), (64, 64), (80, 96), (256, 256)]),
    (gradients.test_gradients_of_a_matmul, "bf16", 131, 141),
    (gradients.test_gradients_of_a_matmul, "f16", 200, 136),
    (gradients.test_matmul_of_a_transposed_input, "f16", "K"),
    (gradients.test_matmul_of_a_transposed_input, "bf16", 200),
    (gradients.test_attention_and_its_gradients, "bf16", 64, 64, 2, False, 0),
    (gradients.test_attention_and_its_gradients, "bf16", 20, 33, 1, True, 2),
    (gradients.test_attention_and_its_gradients, "f16", 192, 128, 2, False, 0),
    (models.test_lower_precisions_match_the_cpu, "llama", "bf16"),
    (models.test_lower_precisions_match_the_cpu, "bert", "f16"),
    (models.test_a_sequence_has_the_same_bits_alone_and_padded, "gpt2", "bf16"),
    (decoding.test_steps_match_a_whole_run, "bf16"),
]


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setenv("MOD_EMULATOR_SM", "90")
    monkeypatch.setenv("MOD_EMULATOR_MULTIPROCESSORS", "3")  # So that rings run on from tile to tile.


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([case[0].__name__, *map(str, case[1:])]))
def test_as_on_sm_80(case, tmp_path):
    test, *arguments = case
    test(*arguments, tmp_path)


def compile_product(tmp_path, w):
    text = f"main (float[M, {len(w)}] x) => (y) {{ y = MatMul(x, w) }}"
    return Library(write_text_model(tmp_path / "m.onnx", text, weights={"w": w}), "bf16")


def test_sizes_that_a_launch_cannot_hold_are_refused(tmp_path):
    text = "main (float16[M, 8] x) => (y) { y = MatMul(x, w) }"
    library = Library(write_text_model(tmp_path / "m.onnx", text, weights={"w": np.eye(8, dtype="f2")}), "f16")
    with primary_context():
        run = DeviceRun(library.load(), {"x": np.ones((1, 8), "f2")})
        for rows, excess in [(2**31, f"has an axis of {2**31}"), (2**40, f"would take {2**34} blocks")]:
            run.inputs[0].shape[0] = run.outputs[0].shape[0] = rows
            with pytest.raises(mod_mlir.Error, match=f"the inputs are too large: node '.*' {excess}"):
                run.queue()


def test_a_block_on_each_multiprocessor_takes_its_share_of_the_tiles(tmp_path):
    x, w = draw(300, 200), draw(200, 288)
    text = "main (float16[M, 200] x) => (y) { y = MatMul(x, w) }"
    library = Library(write_text_model(tmp_path / "m.onnx", text, weights={"w": w.astype("f2")}), "f16")
    feed, expected = {"x": x.astype("f2")}, round_to(x, "f16") @ round_to(w, "f16")
    library.check(feed, {"y": expected.astype("f2")}, 2 * ROUNDING["f16"], tilings=TILINGS)
    for tiling, area in zip(TILINGS, [384 * 512, 384 * 384, 320 * 320], strict=True):
        found = count(library.load(tiling), feed, "matmul")
        assert (found["blocks"], found["mma_multiply_adds"], found["bank_conflicts"]) == (3, area * 256, 0)
        assert found["global_store_bytes_used"] == 32 * found["global_store_sectors"]


def test_a_gated_pair_of_products_stores_whole_sectors(tmp_path):
    path = write(Config("llama", layers=1, heads=2, head_size=48, hidden=160), tmp_path / "dense.onnx")
    library, feed = Library(path, "bf16"), make_inputs([70, 70])
    library.check(feed, build(path)(**feed), TOLERANCE + 8 * ROUNDING["bf16"], tilings=TILINGS)
    found = count(library.load(0), feed, "matmul")
    assert found["global_store_bytes_used"] == 32 * found["global_store_sectors"] and not found["bank_conflicts"]


ROUTED_PRODUCT = """
!x = tensor<?x?x1600xf32, #nn.dims<B, S, 1600>>
!y = tensor<?x?x104xf32, #nn.dims<B, S, 104>>
!scores = tensor<?x?xf32, #nn.dims<B, S>>
!rows = tensor<?x?xi64, #nn.dims<B, K>>
!counts = tensor<?xi64, #nn.dims<B>>
!tokens = tensor<?x?x1600xf32, #nn.dims<B, K, 1600>>
!updates = tensor<?x?x104xf32, #nn.dims<B, K, 104>>
func.func @main(%x: !x, %minus_w: tensor<1600x104xf32>, %scores: !scores, %base: !y) -> !y {
  %rows, %counts = mod.route threshold %scores {capacity = "0.25"} : (!scores) -> (!rows, !counts)
  %tokens = mod.gather %x[%rows] : (!x, !rows) -> !tokens
  %negated = nn.map neg %tokens : (!tokens) -> !tokens
  %w = nn.map neg %minus_w : (tensor<1600x104xf32>) -> tensor<1600x104xf32>
  %updates = nn.matmul %negated, %w : (!tokens, tensor<1600x104xf32>) -> !updates
  %y = mod.scatter_add %updates into %base[%rows] : (!updates, !y, !rows) -> !y
  return %y : !y
}
"""


def test_few_rows_split_the_depth_and_keep_their_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("MOD_EMULATOR_MULTIPROCESSORS", "5")
    (tmp_path / "m.mlir").write_text(ROUTED_PRODUCT)
    library, w = Library(tmp_path / "m.mlir", "bf16"), draw(1600, 104)
    x, base, scores = draw(35, 24, 1600), draw(35, 24, 104), draw(35, 24)
    scores[1], scores[2], scores[5:33] = -1, 1, -1

    def feed(batch):
        return {"input_0": x[:batch], "input_1": w, "input_2": scores[:batch], "input_3": base[:batch]}

    expected = base + (scores > 0)[..., None] * (round_to(x, "bf16") @ round_to(w, "bf16"))
    for batch in (1, 35):
        library.check(feed(batch), {"output_0": expected[:batch].astype("f4")}, tilings=TILINGS)
    model = library.load(TILINGS[-1])
    np.testing.assert_array_equal(model(**feed(1))["output_0"][0], model(**feed(35))["output_0"][0])
    # Two tiles are eight parts, each of which stores its sums. With more tiles, only the results are stored.
    stored = {batch: count(model, feed(batch), "matmul")["global_store_bytes_used"] for batch in (1, 35)}
    assert stored[1] > 8 * 64 * 64 * 4 and stored[35] == (scores > 0).sum() * 104 * 4


def test_rows_past_a_count_reach_no_result(tmp_path):
    """The TMA loads them, and an earlier run has left NaN there."""
    config = Config("gpt2", layers=1, heads=1, head_size=64, hidden=136, positions=200)
    routed = "--mod-convert=preset=paper blocks=0 capacity=0.9"
    path = gradients.differentiate(write(config, tmp_path / "dense.onnx"), routed)
    library, feed = Library(path, "bf16"), gradients.make_feed(config, [200, 3, 150])
    expected = gradients.get_gradients(build(path)(**feed))
    spoiled = feed | make_inputs([200] * 3) | {"output.grad": feed["output.grad"] * np.nan}
    for tiling in TILINGS:
        assert np.isnan(library.load(tiling)(**spoiled)[next(iter(expected))]).any()
    library.check(feed, expected, TOLERANCE + 16 * ROUNDING["bf16"], tilings=TILINGS)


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
    assert "cp.async.bulk.tensor" in ptx.read_text()
    if not PTXAS:
        pytest.skip("ptxas is not installed")
    log = subprocess.run([PTXAS, "-v", "-arch=sm_90a", ptx, "-o", tmp_path / "c"], capture_output=True, check=True)
    assert set(re.findall(rb"(\d+) bytes spill", log.stderr)) == {b"0"}
    assert not re.search(rb"C75\d\d", log.stdout + log.stderr)
    # setmaxnreg would wait for ever if a block began with fewer registers than its warpgroups share out.
    used = dict(re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", log.stderr.decode(), re.DOTALL))
    specialised = [entry for entry in ptx.read_text().split(".entry ") if "setmaxnreg" in entry]
    assert specialised
    for entry in specialised:
        threads = int(re.search(r"\.reqntid (\d+)", entry)[1])
        assert int(used[entry.partition("(")[0]]) == 65536 // threads // 8 * 8

"""Masks of every strength and narrow types, compiled and written again."""

import math

import numpy as np
import pytest
import torch

from exact_cases import CASES, DOUBLES, MASKS, write, write_transformer
from harness import assert_close, assert_refused, build, draw, rewrite, run_onnxruntime, write_text_model


@pytest.mark.parametrize("name", CASES)
def test_as_onnxruntime(name, tmp_path):
    path, feed, expected, tolerance = write(name, tmp_path)
    written = rewrite(path, "written.onnx")
    for got in (build(path)(**feed), run_onnxruntime(written, feed)):
        assert_close(got["y"], expected, tolerance=tolerance)
    if name in MASKS:
        assert rewrite(written, "again.mlir").read_text().count("nn.attention ") == 1
        assert_close(build(written)(**feed)["y"], expected, tolerance=tolerance)


def test_erf_of_doubles(tmp_path):
    path = write_text_model(tmp_path / "model.onnx", "main (double[B, N] x) => (y) { y = Erf(x) }")
    assert_close(build(path)(x=3 * DOUBLES)["y"], np.vectorize(math.erf)(3 * DOUBLES), tolerance=1e-13)


def get_gradients(name, folder):
    """A file of gradients, its inputs, and PyTorch's results."""
    path, feed, expected, _ = write(name, folder)
    feed = feed | {"y.grad": draw(*expected.shape)}
    given = {key: torch.tensor(array, requires_grad=array.dtype == "f4") for key, array in feed.items()}
    scores, lowest = given["q"] @ given["k"], torch.finfo().min
    scores = 3 * scores.clamp(0, 1) if name.startswith("clamp") else scores
    scores = scores + given["m"] if "add" in name else scores.masked_fill(~given["m"], lowest)
    scores = scores.masked_fill(~given["c"], lowest) if "c" in given else scores
    (scores.softmax(-1) @ given["v"]).backward(given["y.grad"])
    names = [key for key in "qkvm" if given[key].requires_grad]
    gradients = rewrite(path, "gradients.mlir", f"--mod-grad=wrt={','.join(names)}")
    return gradients, feed, {f"{key}.grad": given[key].grad.numpy() for key in names}


GRADIENTS = ["add the lowest", "fill with the lowest", "add, then fill", "clamp, then add"]


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_of_queries_that_see_nothing(name, tmp_path):
    path, feed, expected = get_gradients(name, tmp_path)
    got = build(path)(**feed)
    for key in expected:
        assert_close(got[key], expected[key])


CAUSAL = "shown = LessOrEqual(at, queries)"


def test_a_model_that_reads_its_length_decodes_with_each_sequences_own(tmp_path):
    embed = "e = Gather(table, ids); n = Cast<to = 1>(length); f = Cast<to = 1>(queries); d = Div(f, n); x0 = Add(e, d)"
    path = write_transformer(tmp_path, CAUSAL, embed=embed)
    ids = np.arange(140).reshape(2, 70) % 13
    feed = {"ids": ids, "mask": np.ones_like(ids)}
    model = build(path, "--decode")
    assert_close(model.append(**feed)["y"], run_onnxruntime(path, feed)["y"])

    step = {name: each[:, :3] for name, each in feed.items()}
    model.rewind(5, sequence=1)
    alone = [model.append(**{name: each[i : i + 1] for name, each in step.items()}, sequences=[i])["y"] for i in (0, 1)]
    model.rewind(70, sequence=0)
    model.rewind(5, sequence=1)
    assert_close(model.append(**step)["y"], np.concatenate(alone))


def test_a_mask_that_an_input_opens_does_not_decode(tmp_path):
    masks = "c = LessOrEqual(at, queries); e = Equal(mask, start); u = Unsqueeze(e, middle); shown = Or(c, u)"
    path = write_transformer(tmp_path, masks)
    assert_refused(f"mod-compile {path} --decode -o {tmp_path}/model.so", "input 'mask' can let a token see later ones")


def test_padding_that_is_added_to_a_causal_mask_decodes(tmp_path):
    """As in GPT-2's eager attention, where a mask of 2 would cancel the causal one."""
    bias = (
        "c = Where(shown, zero, lowest); d = Sub(step, mask); f = Cast<to = 1>(d); u = Unsqueeze(f, middle);"
        "padding = Mul(u, lowest); bias = Add(c, padding)"
    )
    path, ids = write_transformer(tmp_path, CAUSAL, bias=bias), np.arange(10).reshape(2, 5)
    feed = {"ids": ids, "mask": np.ones_like(ids)}
    assert_close(build(path, "--decode").append(**feed)["y"], run_onnxruntime(path, feed)["y"])


def test_a_length_that_is_only_a_stride_keeps_sequences_in_one_batch(tmp_path):
    masks = (
        "n = Gather(shape, start); r = Range(start, n, step); u = Unsqueeze(r, last); o = Mul(u, length);"
        "i = Add(o, at); f = Reshape(mask, last); g = Gather(f, i); m = Unsqueeze(g, middle); b = Cast<to = 9>(m);"
        "c = LessOrEqual(at, queries); shown = And(c, b)"
    )
    decoder = rewrite(write_transformer(tmp_path, masks), "decoder.mlir", "--mod-decode").read_text()
    assert "#nn.decoding" in decoder
    assert "reads_length" not in decoder


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_the_extremes_of_nothing_are_the_limits_of_the_type(dtype, tmp_path):
    text = f"main ({dtype}[B, N] x) => (y, z) {{ y = ReduceMax(x, last)\n z = ReduceMin(x, last) }}"
    path = write_text_model(tmp_path / "model.onnx", text, weights={"last": np.array([-1])})
    got = build(path)(x=np.zeros((2, 0), dtype))
    assert (got["y"].tolist(), got["z"].tolist()) == ([[np.iinfo(dtype).min]] * 2, [[np.iinfo(dtype).max]] * 2)

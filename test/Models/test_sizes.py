"""Arithmetic on sizes, at the sizes where it has corners. One library must serve them all, unless a test says so."""

import subprocess

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import mod_mlir
from harness import assert_close, assert_refused, build, draw, rewrite, run_onnxruntime, save_inputs
from mod_mlir._tools import find_tool, run_tool
from op_cases import Case

END = 2**63 - 1
EXACT = {
    "truncation": "a = Sub(s, {3}); d = Div(a, {2}); c = Add(d, {1}); y = ConstantOfShape(c); z = Mod<fmod=1>(a, {2})",
    "negative-divisor": "a = Sub(s, {3}); d = Div(a, {-2}); m = Mod(a, {-4}); y = Slice(x, d, m); z = Identity(m)",
    "pad-to-a-multiple": "n = Neg(s); m = Mod(n, {4}); a = Concat<axis=0>({0}, m); y = Pad(x, a); z = Div(n, {4})",
    "floats": "f = Cast<to=1>(s); a = Mul(f, #0.5); e = Cast<to=7>(a); y = Slice(x, {0}, e);"
    "b = Div(f, #3.0); c = Ceil(b); n = Cast<to=7>(c); z = ConstantOfShape(n)",
    "rounded-floats": "f = Cast<to=1>(s); a = Mul(f, #0.7); e = Cast<to=7>(a); y = ConstantOfShape(e);"
    "b = Mul(f, #0.1); c = Ceil(b); n = Cast<to=7>(c); z = ConstantOfShape(n)",
    "clamps": f"a = Sub(s, {{4}}); y = Slice(x, a, {{{END}}}); z = Slice(x, {{2}}, p)",
    "minus-zero": f"a = Neg(p); y = Slice(x, a, {{{END}}}); z = Slice(x, {{0}}, a)",
    "steps": "y = Slice(x, {0}, p, {0}, {2}); z = Slice(x, p, {2}, {0}, {-3})",
    "empty-range": "a = Squeeze(s); b = Squeeze(p); y = Range(b, a, #2); z = Range(b, a, #-1)",
    "comparison": "c = Less(s, p); n = Where(c, s, {3}); y = ConstantOfShape(n)",
    "if": "c = Greater(s, {4}); y, z = If(c) <then_branch = a () => (t, u) { t = Neg(x); u = Identity(w1) },"
    "else_branch = b () => (e, f) { e = Concat<axis=0>(x, past); f = Identity(w2) }>",
}


def write(folder, body, inputs="float[S] x, float[H] past, float[9,2] w1, float[4,3] w2"):
    Case(inputs, body).write(folder / "m.onnx")
    return folder / "m.onnx"


def assert_agree(got, expected):
    for name in expected:
        assert_close(got[name], expected[name])


@pytest.mark.parametrize("name", EXACT)
def test_exact(name, tmp_path):
    path = write(tmp_path, f"s = Shape(x); p = Shape(past); {EXACT[name]}")
    written = rewrite(path, "written.onnx")
    libraries = build(path), build(written)
    for length, past in [(1, 0), (2, 5), (3, 3), (4, 0), (5, 1), (10, 4), (30, 7), (90, 91)]:
        feed = {"x": draw(length), "past": draw(past)}
        for got in (*(library(**feed) for library in libraries), run_onnxruntime(written, feed)):
            assert_agree(got, run_onnxruntime(path, feed))


def test_resize_rounds_its_size_as_f32(tmp_path):
    path = write(tmp_path, "y = Resize(x, , {1.0714285})", "float[S] x")
    library = build(path)
    for length in range(14, 14 * 40, 14):
        assert len(library(x=draw(length))["y"]) == int(np.float32(length) * np.float32(1.0714285))


def test_a_reflection_wider_than_its_axis(tmp_path):
    library = build(write(tmp_path, 'y = Pad<mode="reflect">(x, {5, 7})', "float[S] x"))
    for x in map(draw, (1, 2, 3, 9)):
        assert_close(library(x=x)["y"], np.pad(x, (5, 7), "reflect"))


@pytest.mark.parametrize(
    ("inputs", "body", "shapes", "refusal"),
    [
        ("float[B,S] x, float[H,S] b", "y = Add(x, b)", [(2, 3), (1, 3)], "expected shape"),
        ("float[S] x, float[S] b", "s = Shape(b); y = Tile(x, s)", [(3,), (5,)], "expected shape"),
        ("float[B,3] x, float[3] b", "a = Add(x, b); y = Squeeze(a)", [(1, 3), (3,)], "the model needs B != 1"),
        ("float[S] x, float[H] b", "s = Shape(x); c = Slice(b, {0}, s); y = Add(x, c)", [(4,), (1,)], "needs S <= H"),
        (
            "float[S] x, float[3] b",
            "s = Shape(x); m = Mul(s, {1000000007}); i = Cast<to=6>(m); y = Cast<to=7>(i)",
            [(5,), (3,)],
            "S <= 2147483647",
        ),
        (
            "float[B,S] x, float[1] b",
            "s = Shape<start=1>(x); t = Concat<axis=0>(s, {-1}); y = Reshape(x, t)",
            [(3, 0), (1,)],
            "needs 1 <= S",
        ),
        (
            "float[S,3] x, float[3] b",
            "s = Shape<end=1>(x); c = Equal(s, {1});"
            "y = If(c) <then_branch = t () => (u) { u = Squeeze(x, {0}) }, else_branch = e () => (v) { v = Neg(x) }>",
            [(1, 3), (3,)],
            "the model needs S != 1",
        ),
    ],
)
def test_sizes_that_break_an_assumption_are_compiled_for(tmp_path, monkeypatch, inputs, body, shapes, refusal):
    monkeypatch.setenv("MOD_CACHE_DIR", str(tmp_path))
    path, feed = write(tmp_path, body, inputs), {"x": draw(*shapes[0]), "b": draw(*shapes[1])}
    expected = run_onnxruntime(path, feed)
    assert_agree(mod_mlir.compile(path)(**feed), expected)
    save_inputs(tmp_path, feed)
    run_tool("mod-run", path, f"--inputs={tmp_path}", f"--outputs={tmp_path}")
    assert_close(np.load(tmp_path / "y.npy"), expected["y"])
    written = rewrite(path, "written.onnx")
    with pytest.raises(mod_mlir.Error, match=refusal):
        build(written)(**feed)
    if body != "y = Add(x, b)":
        with pytest.raises(InvalidArgument, match="the model needs"):
            run_onnxruntime(written, feed)


def test_shapes_can_be_renamed(tmp_path):
    path = write(tmp_path, "y = Concat<axis=1>(x, b)", "float[B,S,2] x, float[B,S,2] b")
    feed = {"x": draw(2, 3, 2), "b": draw(2, 5, 2)}
    assert_agree(build(path, "--shape=b=B,frames,2")(**feed), run_onnxruntime(path, feed))
    for flag, text in [
        ("b=B,S,3", "input 'b': expected shape [B, S, 2], got [B, S, 3]"),
        ("c=1", "the model has no input 'c'"),
        ("b", "expected NAME=DIM"),
        ("b=-1", "expected a size or a name, got '-1'"),
    ]:
        assert_refused(f"mod-compile {path} --emit=nn --shape={flag}", text)
    assert_refused(f"mod-compile {rewrite(path, 'm.mlir')} --emit=nn --shape=b=1", "expected an ONNX file")


def test_a_traced_length_is_warned_of_and_runs(tmp_path):
    path = write(tmp_path, "s = Shape<end=1>(x); t = Concat<axis=0>({7}, s); y = Reshape(x, t)", "float[B,S] x")
    done = subprocess.run([find_tool("mod-opt"), path], capture_output=True, text=True, check=True)
    assert "the export seems to have fixed a size" in done.stderr
    with pytest.warns(mod_mlir.CompilerWarning):
        assert_close(build(path)(x=draw(2, 7))["y"], draw(2, 7).reshape(7, 2))

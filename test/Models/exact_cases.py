"""Graphs and inputs on which a shortcut would give another result than ONNX Runtime."""

import numpy as np

from harness import draw, run_onnxruntime, write_text_model

LOWEST = np.finfo("f4").min
S, T = 70, 131
HEADS = "float[B, 2, S, 8] q, float[B, 2, 8, T] k, float[B, 2, T, 8] v"
# The second sequence has no real key, and the third none that its first queries may see.
REAL = (np.arange(T) < [[100], [0], [T]]) & (np.arange(T) >= [[0], [0], [66]])
SHOWN = REAL[:, None, None] & np.tri(S, T, dtype=bool)
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "three": 3,
    "lowest": LOWEST,
    "billion": -1e9,
    "large": -1e4,
    "tiny": 2**-13,
    "infinity": -np.inf,
}


def attend(steps, tolerance=2e-5, **inputs):
    """Attention whose scores go from `s` to `t` by `steps`."""
    types = {"b": "bool", "f": "float"}
    more = ""
    for name, array in inputs.items():
        sizes = ("1" if size == 1 else "B2ST"[axis] for axis, size in enumerate(array.shape))
        more += f", {types[array.dtype.kind]}[{', '.join(sizes)}] {name}"
    body = f"s = MatMul(q, k); {steps}; p = Softmax(t); n = IsNaN(p); w = Where(n, zero, p); y = MatMul(w, v)"
    feed = {"q": draw(3, 2, S, 8), "k": draw(3, 2, 8, T), "v": draw(3, 2, T, 8)} | inputs
    return f"main ({HEADS}{more}) => (y) {{ {body} }}", feed, tolerance


def compute(inputs, body, tolerance=2e-5, **feed):
    return f"main ({inputs}) => (y) {{ {body} }}", feed, tolerance


def get_addend(value):
    return np.where(SHOWN, 0, value).astype("f4")


# An f32 holds scores that are 10,000 lower to 1e-3.
MASKS = {
    "booleans": attend("t = Where(m, s, infinity)", m=SHOWN),
    "add -inf": attend("t = Add(s, m)", m=get_addend(-np.inf)),
    "add the lowest": attend("t = Add(s, m)", m=get_addend(LOWEST)),
    "add -1e9": attend("t = Add(s, m)", m=get_addend(-1e9)),
    "add -1e4": attend("t = Add(s, m)", 2e-3, m=get_addend(-1e4)),
    "fill with the lowest": attend("t = Where(m, s, lowest)", m=SHOWN),
    "fill with 0": attend("t = Where(m, zero, s)", m=SHOWN),
    "fill, then scale": attend("f = Where(m, s, large); t = Mul(f, tiny)", m=SHOWN),
    "fill, then add": attend(
        "f = Where(c, s, large); t = Add(f, m)",
        2e-3,
        c=np.tri(S, T, dtype=bool)[None, None],
        m=np.where(REAL, 0, -1e4).astype("f4")[:, None, None],
    ),
    "add, then fill": attend("f = Add(s, m); t = Where(c, f, lowest)", m=get_addend(LOWEST), c=draw(1, 2, S, T) > 0),
    "hide, then fill": attend("f = Where(m, s, infinity); t = Where(c, f, billion)", m=SHOWN, c=draw(1, 1, S, T) > -1),
    "clamp, then add": attend(
        "l = Relu(s); h = Min(l, one); d = Mul(h, three); t = Add(d, m)",
        m=get_addend(LOWEST),
    ),
    "a floor": attend("f = Add(s, m); g = Add(f, m); t = Max(g, lowest)", m=get_addend(LOWEST)),
    "a bias far below 0": attend("t = Add(s, m)", 2e-3, m=draw(1, 2, 1, T) - 12000),
    "a head that prefers hidden keys": attend(
        "f = Add(s, m); t = Add(f, b)", 2e-3, m=get_addend(-1e4), b=np.float32([[[0], [1e4]]])[..., None] * ~SHOWN
    ),
    "rows that are shown again": attend(
        "e = Equal(m, lowest); o = Not(e); c = Cast<to = 1>(o); r = ReduceMax(c, last); g = Greater(r, zero);"
        "h = Cast<to = 1>(g); u = Mul(m, h); t = Add(s, u)",
        m=get_addend(LOWEST),
    ),
}

DOUBLES = np.random.default_rng(0).standard_normal((3, 37))
TYPES = {
    "f16 rounds and overflows": compute(
        "float[N] x", "h = Cast<to = 10>(x); y = Cast<to = 1>(h)", 0, x=np.float32([1.0001, -1e30, 65519, 1e-7, np.nan])
    ),
    "bf16 rounds": compute("float[N] x", "h = Cast<to = 16>(x); y = Cast<to = 1>(h)", 0, x=draw(37)),
    "i32 wraps": compute(
        "int32[N] x", "m = Mul(x, x); s = Add(m, x); y = Div(s, x)", x=np.int32([7, 50000, 2**31 - 1, -70000])
    ),
    "a sum of i32 wraps": compute("int32[N] x", "s = CumSum(x, axis); y = Less(s, x)", x=np.int32([2**31 - 1, 5, -9])),
    "u8 wraps": compute("uint8[N] x", "s = Add(x, x); y = Less(s, x)", x=np.uint8([3, 127, 128, 255])),
    "f64 differences": compute(
        "double[B, N] x", "m = ReduceMean(x, last); d = Sub(x, m); y = Cast<to = 1>(d)", x=DOUBLES + 1.7e9
    ),
    "f64 products": compute(
        "double[B, N] x", "t = Transpose(x); p = MatMul(x, t); s = Softmax(p); y = MatMul(s, x)", 1e-13, x=DOUBLES / 4
    ),
    **{
        f"f64 {op}": compute("double[B, N] x", f"a = Abs(x); y = {op}", 1e-13, x=DOUBLES * scale)
        for op, scale in {"Exp(x)": 9, "Log(a)": 1e9, "Sin(x)": 1e4, "Tanh(x)": 1, "Pow(a, x)": 3, "Sqrt(a)": 1}.items()
    },
}
CASES = MASKS | TYPES


def write(name, folder):
    """Returns the file, its inputs, ONNX Runtime's result and a tolerance."""
    text, feed, tolerance = CASES[name]
    weights = {key: np.array(value, "f4") for key, value in CONSTANTS.items()}
    weights |= {"last": np.array([-1]), "axis": np.array(0)}
    path = write_text_model(folder / "model.onnx", text.replace(";", "\n"), weights=weights)
    return path, feed, run_onnxruntime(path, feed)["y"], tolerance


def write_transformer(
    folder, masks, head="y = Identity(h)", embed="x0 = Gather(table, ids)", bias="bias = Where(shown, zero, lowest)"
):
    """Two blocks from `ids` and `mask` to `h`. `masks` makes `shown` of them, of `length`, `at` and `queries`."""
    blocks = "".join(
        f"n{i} = LayerNormalization(x{i}, scale); q{i} = MatMul(n{i}, wq{i}); k{i} = MatMul(n{i}, wk{i});"
        f"v{i} = MatMul(n{i}, wv{i}); qs{i} = Unsqueeze(q{i}, first); ks{i} = Unsqueeze(k{i}, first);"
        f"vs{i} = Unsqueeze(v{i}, first); kt{i} = Transpose<perm = [0, 1, 3, 2]>(ks{i}); s{i} = MatMul(qs{i}, kt{i});"
        f"t{i} = Add(s{i}, bias); p{i} = Softmax(t{i}); a{i} = MatMul(p{i}, vs{i}); r{i} = Squeeze(a{i}, first);"
        f"o{i} = MatMul(r{i}, wo{i}); x{i + 1} = Add(x{i}, o{i});"
        for i in range(2)
    )
    text = f"""main (int64[B, S] ids, int64[B, S] mask) => (y) {{
        shape = Shape(ids); length = Gather(shape, step); at = Range(start, length, step);
        queries = Unsqueeze(at, last); {embed}; {masks}; {bias};
        {blocks} h = Identity(x2); {head} }}"""
    matrices = draw(8, 8, 8) / 3
    weights = {f"w{name}{i}": matrices[4 * i + j] for i in range(2) for j, name in enumerate("qkvo")}
    weights |= {"table": draw(16, 8), "scale": draw(8), "filter": draw(4, 8, 3)}
    weights |= {key: np.array(value, "f4") for key, value in CONSTANTS.items()}
    integers = {"start": 0, "step": 1, "minus": -1, "seven": 7, "first": [1], "two": [2], "four": [4], "last": [-1]}
    weights |= {key: np.array(value) for key, value in (integers | {"middle": [1, 2], "width": [1, 1, 8]}).items()}
    return write_text_model(folder / "model.onnx", text.replace(";", "\n"), weights=weights)

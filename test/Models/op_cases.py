"""One small graph per ONNX op or form, as `expression` over named inputs of ragged sizes."""

import re
from dataclasses import dataclass

import numpy as np

from harness import write_text_model

SIZES = {"B": 3, "S": 19, "T": 70, "H": 11, "W": 14}
TYPES = {"float": "f4", "float16": "f2", "double": "f8", "int64": "i8", "int32": "i4", "uint8": "u1", "bool": "?"}


@dataclass(frozen=True)
class Case:
    """`body` is ONNX text that defines y, or y and z. `{1, 2}` is an int64 vector; `#2` and `#0.5` are scalars."""

    inputs: str
    body: str
    opset: int = 20
    tolerance: float = 2e-5

    def write(self, path):
        weights = {}

        def hoist(match):
            values = [float(v) if "." in v else int(v) for v in (match[1] or match[2]).split(",")]
            array = np.array(values if match[1] else values[0])
            weights[f"c{len(weights)}"] = array.astype("f4") if array.dtype == "f8" else array
            return f"c{len(weights) - 1}"

        body = re.sub(r"\{([-\d., ]+)\}|#([-\d.]+)", hoist, self.body).replace(";", "\n")
        feed = self.make_feed()
        weights |= {name: value for name, value in feed.items() if name.startswith("w")}
        inputs = ", ".join(f"{t}[{dims}] {name}" for t, dims, name in self.parse_inputs() if name not in weights)
        outputs = ", ".join(name for name in "yz" if re.search(rf"\b{name}\b", body))
        write_text_model(path, f"main ({inputs}) => ({outputs}) {{ {body} }}", self.opset, weights)
        return {name: value for name, value in feed.items() if name not in weights}

    def parse_inputs(self):
        return re.findall(r"(\w+)\[([\w, ]*)\] (\w+)", self.inputs)

    def make_feed(self):
        """Inputs named w... are weights. Integers lie in [-3, 3), or in [1, 3) if named n...."""
        random, feed = np.random.default_rng(0), {}
        for kind, dims, name in self.parse_inputs():
            shape = [SIZES.get(dim.strip()) or int(dim) for dim in dims.split(",") if dim]
            values = random.standard_normal(shape)
            if "int" in kind:
                values = random.integers(1 if name.startswith("n") else -3, 3, shape)
            feed[name] = np.asarray(values > -0.5 if kind == "bool" else values).astype(TYPES[kind])
        return feed


X = "float[B,S,37] x"
XY = f"{X}, float[S,1] b"
IMAGE = "float[B,4,H,W] x"
QKV = "float[B,4,S,8] q, float[B,2,T,8] k, float[B,2,T,5] v"
UNARY = """Neg Abs Floor Ceil Round Exp Sin Cos Tanh Erf Sigmoid Relu Gelu LeakyRelu Elu Softplus Mish HardSigmoid
    HardSwish Sign Reciprocal Identity Dropout Softmax LogSoftmax LpNormalization Flatten Transpose Shape Size Trilu
    ArgMax ArgMin GlobalAveragePool GlobalMaxPool"""
BINARY = "Add Sub Mul Div Min Max Sum Mean Less LessOrEqual Greater GreaterOrEqual PRelu"

CASES = {
    **{op: Case(X, f"y = {op}(x)") for op in UNARY.split()},
    **{op: Case(XY, f"y = {op}(x, b)") for op in BINARY.split()},
    **{
        f"Reduce{kind}": Case(X, f"y = Reduce{kind}(x, {{-1}}); z = Reduce{kind}<keepdims=0>(x, {{0, 2}})")
        for kind in ("Sum", "Mean", "Min", "Max", "L1", "L2", "SumSquare", "LogSumExp")
    },
    "ReduceProd": Case(X, "y = ReduceProd(x, {0})"),
    "Reduce-opset11": Case(X, "y = ReduceSum<axes=[1]>(x); z = ReduceMax(x)", 11),
    "Softmax-opset11": Case(X, "y = Softmax(x)", 11),
    "Softmax-axis": Case(X, "y = Softmax<axis=1>(x)"),
    "Pow": Case(XY, "a = Abs(x); y = Pow(a, b); z = Pow(a, #-0.5)"),
    "Pow-integers": Case(
        "int64[B,S] a, int64[S] n, int32[S] i",
        "b = Mul(a, #4099); y = Pow(b, #3); e = Mul(n, #7); z = Pow(i, e)",
    ),
    "Pow-integers-fraction": Case("int64[B,S] n", "b = Mul(n, #4); y = Pow(b, #0.5); z = Pow(n, #-1)"),
    "Softplus-tail": Case(X, "m = Mul(x, #12.0); s = Softplus(m); y = Log(s)", tolerance=1e-6),
    "Swish": Case(X, "y = Swish<alpha=0.7>(x)", 24),
    "Bitwise": Case(
        "int64[B,S] a, int64[S] b, uint8[S] u, uint8[S] n",
        "c = BitwiseAnd(a, b); d = BitwiseXor(#6, #3); y = BitwiseOr(c, d); v = BitwiseNot(u); z = BitwiseXor(v, n)",
    ),
    "unsorted": Case(X, "y = Add(a, b); b = Neg(a); z = Abs(y); a = Exp(x)"),
    "unused-output": Case(IMAGE, "y, i = MaxPool<kernel_shape=[2,2]>(x)"),
    "opset9": Case(
        X,
        "c = Clip<min=-0.5>(x); p = Pad<pads=[0,1,2,0,0,1], value=0.5>(c);"
        "y = Slice<starts=[1,2], ends=[9,-1], axes=[1,2]>(p); z, i = TopK<k=3>(x)",
        9,
    ),
    "opset9-Scatter": Case(f"{X}, int64[B,S,1] n, float[B,S,1] u", "y = Scatter<axis=2>(x, n, u)", 9),
    "opset9-Upsample": Case(IMAGE, "y = Upsample(x, {1.0, 1.0, 2.0, 1.5})", 9),
    "opset10-Resize": Case(
        IMAGE, 'y = Resize(x, {1.0, 1.0, 1.5, 0.75}); z = Resize<mode="linear">(x, {1.0, 1.0, 2.0, 0.5})', 10
    ),
    "Log-NaN": Case(X, "y = Log(x); s = Sqrt(x); z = IsNaN(s)"),
    "IsInf": Case(X, "r = Round(x); d = Div(x, r); y = IsInf(d); z = IsInf<detect_negative=0>(d)"),
    "Clip": Case(X, "y = Clip(x, #-0.5, #0.25)"),
    "Gelu-tanh": Case(X, 'y = Gelu<approximate="tanh">(x)'),
    "integers": Case("int64[B,S] a, int64[S] n", "m = Neg(n); y = Mod(a, m); z = Div(a, n)"),
    "logic": Case("bool[B,S] a, bool[S] b", "c = Xor(a, b); d = Not(a); y = Or(c, d); z = And(a, b)"),
    "Cast": Case(X, "m = Mul(x, #3.0); y = Cast<to=6>(m); z = Cast<to=10>(x)"),
    "Cast-narrow": Case("uint8[B,S] n, double[B,S] d", "y = CastLike(n, d); z = Cast<to=9>(d)"),
    "float16": Case("float16[B,S,37] x, float16[37,21] w", "y = MatMul(x, w)", tolerance=1e-3),
    "Reshape": Case(X, "y = Reshape(x, {0, -1}); t = Transpose<perm=[1,0,2]>(x); z = Reshape(t, {-1, 37})"),
    "Squeeze": Case(X, "u = Unsqueeze(x, {-1, 1}); y = Squeeze(u, {1})"),
    "Slice": Case(X, "y = Slice(x, {1, -30}, {9999999999, -2}, {1, 2}, {2, 3}); z = Slice(x, {-4}, {50}, {1})"),
    "Slice-back": Case(X, "y = Slice(x, {-1}, {-9999999999}, {1}, {-1}); z = Slice(x, {30}, {3}, {2}, {-4})"),
    "Split": Case(X, "y, z = Split<axis=2, num_outputs=2>(x)"),
    "SplitToSequence": Case(X, "s = SplitToSequence<axis=2>(x, #16); y = SequenceAt(s, #1); z = SequenceAt(s, #-1)"),
    "SplitToSequence-forms": Case(
        X,
        "s = SplitToSequence<axis=-1>(x, {30, 7}); y = SequenceAt(s, #1);"
        "t = SplitToSequence<axis=2, keepdims=0>(x); z = SequenceAt(t, #5)",
    ),
    "Concat": Case(f"{X}, float[B,T,37] b", "y = Concat<axis=1>(x, b, x); z = Concat<axis=2>(x, x)"),
    "Tile": Case(X, "y = Tile(x, {2, 1, 3})"),
    "Expand": Case(XY, "s = Shape(x); y = Expand(b, s); z = ConstantOfShape(s)"),
    "Range": Case(X, "n = Size(x); y = Range(#3, n, #4); f = Cast<to=1>(n); z = Range(#0.0, f, #1.0)"),
    **{
        f"Pad-{mode}": Case(X, f'y = Pad<mode="{mode}">(x, {{0, 2, 3, 0, 1, 0}})')
        for mode in ("constant", "reflect", "edge", "wrap")
    },
    "Gather": Case(f"{X}, int32[T,2] i", "y = Gather<axis=1>(x, i); z = Gather<axis=1>(x, #-1)"),
    "GatherElements": Case(f"{X}, int64[B,5,30] i", "y = GatherElements<axis=1>(x, i)"),
    "GatherND": Case(f"{X}, int64[B,5,2] i", "y = GatherND(x, i); z = GatherND<batch_dims=1>(x, i)"),
    "ScatterND": Case(f"{X}, float[2,37] u", "i = Reshape({0, 1, 2, -1}, {2, 2}); y = ScatterND(x, i, u)"),
    "ScatterElements": Case(f"{X}, int64[B,S,1] i, float[B,S,1] u", "y = ScatterElements<axis=2>(x, i, u)"),
    **{
        f"Scatter-{kind}": Case(
            f"{X}, int64[B,S,5] i, float[B,S,5] u, int64[T,1] j, float[T,S,37] v",
            f'y = ScatterElements<axis=2, reduction="{kind}">(x, i, u); z = ScatterND<reduction="{kind}">(x, j, v)',
        )
        for kind in ("add", "mul", "min", "max")
    },
    "Scatter-counts": Case("int64[B,S] a, int64[B,T] n", 'y = ScatterElements<axis=1, reduction="add">(a, n, n)'),
    # x[:, :, 2:36] = u, as TorchScript writes it.
    "ScatterND-slice": Case(
        f"{X}, float[B,S,34] u",
        "s = Shape(u); n = Gather(s, #0); t = Gather(s, #1); b = Range(#0, n, #1); p = Range(#0, t, #1);"
        "b3 = Unsqueeze(b, {1, 2}); p2 = Unsqueeze(p, {1}); bs = Expand(b3, s); ps = Expand(p2, s);"
        f"cs = Expand({{{', '.join(map(str, range(2, 36)))}}}, s);"
        "i0 = Unsqueeze(bs, {3}); i1 = Unsqueeze(ps, {3}); i2 = Unsqueeze(cs, {3});"
        "i = Concat<axis=3>(i0, i1, i2); y = ScatterND(x, i, u)",
    ),
    # The second's columns only begin like a range.
    "ScatterElements-box": Case(
        "float[4,5] x, float[1,3] u",
        "i = Reshape({1, 2, 3}, {1, 3}); y = ScatterElements<axis=1>(x, i, u);"
        "j = Reshape({1, 2, 4}, {1, 3}); z = ScatterElements<axis=1>(x, j, u)",
    ),
    "OneHot": Case("int64[B,S] i", "y = OneHot<axis=1>(i, #4, {0.5, 2.0})"),
    "EyeLike": Case("float[S,T] x", "y = EyeLike<k=2>(x)"),
    "CumSum": Case(X, "y = CumSum(x, #1); z = CumSum<exclusive=1, reverse=1>(x, #2)"),
    "TopK": Case(X, "r = Round(x); y, z = TopK(r, {5})"),
    "TopK-smallest": Case(X, "y, z = TopK<axis=1, largest=0>(x, {3})"),
    "Gemm": Case("float[37,S] a, float[50,37] w, float[50] wc", "y = Gemm<transA=1, transB=1, alpha=2.0>(a, w, wc)"),
    "MatMul-batched": Case("float[B,1,S,T] a, float[4,T,53] b", "y = MatMul(a, b)"),
    "MatMul-vectors": Case(f"{X}, float[37] v, float[S] u", "y = MatMul(x, v); z = MatMul(u, x)"),
    "MatMul-integers": Case("int64[S,7] a, int64[7,T] b", "y = MatMul(a, b)"),
    "Einsum": Case(f"{X}, float[T,37] b", 'y = Einsum<equation="bsd,td->tbs">(x, b); z = Einsum<equation="...d">(x)'),
    "Conv": Case(f"{IMAGE}, float[6,4,3,2] w, float[6] wb", "y = Conv<pads=[1,0,2,1], strides=[2,1]>(x, w, wb)"),
    "Conv-groups": Case(f"{IMAGE}, float[6,2,3,3] w", "y = Conv<group=2, dilations=[2,1]>(x, w)"),
    "Conv-same": Case("float[B,4,T] x, float[4,1,4] w", 'y = Conv<group=4, strides=[3], auto_pad="SAME_LOWER">(x, w)'),
    "Conv-pointwise": Case(
        "float[B,4,T] x, float[4,2,1] w, float[4] wb", "c = Conv<group=2>(x, w, wb); r = Relu(c); y = Add(r, x)"
    ),
    "ConvTranspose": Case(
        f"{IMAGE}, float[4,3,2,2] w, float[4,3,3,4] wg, float[6] wb",
        "y = ConvTranspose<strides=[2,2]>(x, w);"
        "z = ConvTranspose<group=2, strides=[3,2], dilations=[2,1], pads=[1,0,2,1], output_padding=[2,1]>(x, wg, wb)",
    ),
    "ConvTranspose-same": Case(
        "float[B,4,T] x, float[4,3,5] w",
        'y = ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(x, w); z = ConvTranspose<output_shape=[71]>(x, w)',
    ),
    "Pool-ceil": Case(
        IMAGE,
        "y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,0,1,1], ceil_mode=1>(x);"
        "z = AveragePool<kernel_shape=[2,3], strides=[2,3], ceil_mode=1>(x)",
    ),
    "Pool-ceil-padding": Case(
        IMAGE, "y = AveragePool<kernel_shape=[3,3], strides=[3,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)"
    ),
    "Resize-integers": Case("uint8[B,4,H,W] u", 'y = Resize<mode="linear">(u, , {1.0, 1.0, 2.0, 4.0})'),
    "MaxPool": Case(IMAGE, "y = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0]>(x)"),
    "AveragePool": Case(IMAGE, "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)"),
    **{
        f"Resize-{mode}-{coordinates}": Case(
            IMAGE,
            f'y = Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}">(x, , {{1.0, 1.0, 2.0, 0.5}})',
        )
        for mode, coordinates in [("nearest", "asymmetric"), ("linear", "align_corners"), ("cubic", "half_pixel")]
    },
    "LayerNormalization": Case("float[B,5,37] x, float[5,37] w", "y = LayerNormalization<axis=1>(x, w, w)"),
    "LayerNormalization-statistics": Case(
        "float[B,5,37] x, float[5,37] w", "n, y, z = LayerNormalization<axis=1>(x, w, w)"
    ),
    "RMSNormalization": Case(f"{X}, float[37] w", "y = RMSNormalization(x, w)", 23),
    "InstanceNormalization": Case(f"{IMAGE}, float[4] w", "y = InstanceNormalization(x, w, w)"),
    "GroupNormalization": Case(f"{IMAGE}, float[4] w", "y = GroupNormalization<num_groups=2>(x, w, w)", 21),
    "BatchNormalization": Case(f"{IMAGE}, float[4] w", "v = Abs(w); y = BatchNormalization(x, w, w, w, v)"),
    "Attention": Case(f"{QKV}, bool[S,T] m", "y = Attention<scale=0.7>(q, k, v, m)", 23),
    "Attention-bias": Case(f"{QKV}, float[B,4,S,T] m", "y = Attention(q, k, v, m)", 23),
    "Attention-softcap": Case(QKV, "y = Attention<softcap=1.5>(q, k, v)", 23),
    "Attention-cache": Case(
        "float[B,S,32] q, float[B,S,16] k, float[B,2,T,8] p",
        "y, z, c = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, k, , p, p)",
        23,
    ),
    "RotaryEmbedding": Case(
        "float[B,4,S,8] x, float[30,2] w, float[30,2] ws, int64[B,S] n",
        "y = RotaryEmbedding<rotary_embedding_dim=4>(x, w, ws, n);"
        "z = RotaryEmbedding<rotary_embedding_dim=4, interleaved=1>(x, w, ws, n)",
        23,
    ),
    "contrib-Attention": Case(
        "float[B,S,8] x, float[8,24] w, float[24] wb, int32[B] n",
        "y = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, wb, n)",
    ),
    "contrib-MultiHeadAttention": Case(
        "float[B,S,8] q, float[B,T,8] k, float[24] w, bool[B,T] m",
        "i = Cast<to=6>(m); y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, k, w, i)",
    ),
    "contrib-RotaryEmbedding": Case(
        "float[B,S,16] x, float[30,4] w, float[30,4] ws, int64[B,S] n", "y = com.microsoft.RotaryEmbedding(x, n, w, ws)"
    ),
    "contrib-RotaryEmbedding-offset": Case(
        "float[B,S,16] x, float[30,4] w, float[30,4] ws",
        "y = com.microsoft.RotaryEmbedding(x, #3, w, ws)",
    ),
    "contrib-SkipLayerNormalization": Case(
        f"{X}, float[B,S,37] s, float[37] w",
        "y, , , z = com.microsoft.SkipLayerNormalization<epsilon=0.01>(x, s, w, w, w)",
    ),
    "contrib-EmbedLayerNormalization": Case(
        "int32[B,S] n, float[30,8] w, float[8] wb",
        "y, z = com.microsoft.EmbedLayerNormalization(n, n, w, w, w, wb, wb)",
    ),
    "contrib-Gelu": Case(f"{X}, float[37] w", "y = com.microsoft.BiasGelu(x, w); z = com.microsoft.FastGelu(x, w)"),
    "contrib-FusedMatMul": Case(
        X, "y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, x); z = com.microsoft.QuickGelu(x)"
    ),
}

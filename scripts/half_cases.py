"""A graph of one node for each op that a backend may have in half, with eager's form of it."""

import dataclasses
from collections.abc import Callable

import numpy as np
import onnx
import torch
import torch.nn.functional as F

# Odd lengths take the shaders that read one number at a time, and multiples of 4 the others.
LENGTHS = (7, 64, 4100)
WITH_A_VOCABULARY = (*LENGTHS, 70_000)
VALUES = {
    "small": lambda noise: noise * 1e-3,
    "ordinary": lambda noise: noise,
    "large": lambda noise: noise * 300,
    "huge": lambda noise: noise * 1000 + 20_000,
    "positive": lambda noise: noise + 20,
    "negative": lambda noise: -4 - 2 * noise.abs(),
}
CONSTANTS = {
    "last": np.int64([-1]),
    "first": np.int64([0]),
    "one": np.int64([1]),
    "three": np.int64([3]),
    "axis": np.int64(-1),
    "pads": np.int64([0, 2, 0, 3]),
    "twice": np.int64([2, 1]),
    "rows": np.int64([[2], [0]]),
    "doubled": np.float32([1, 1, 1, 2]),
    "low": np.float16(-0.5),
    "high": np.float16(2),
    "codes": np.int8([-128, -3, 0, 5, 127]),
    "yes": np.bool_(True),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """``y = call``, of inputs named from ``a`` on. In ``shapes``, ``n`` is the length.

    Only the first input takes each kind of values, after ``domain``. ``others`` shapes the rest.
    """

    call: str
    eager: Callable
    shapes: str = "16,n"
    domain: Callable = lambda x: x
    others: Callable = lambda noise, n: noise
    opset: int = 19
    before: str = ""
    lengths: tuple = LENGTHS
    weights: Callable = lambda n: {}

    @property
    def op(self):
        return self.call.replace("<", "(").partition("(")[0].removeprefix("com.microsoft.")

    def inputs(self, values, n):
        generator = torch.Generator().manual_seed(n)
        shapes = [
            [n if size == "n" else int(size) for size in shape.split(",")]
            for shape in self.shapes.split()
        ]
        first, *rest = (torch.randn(shape, generator=generator) for shape in shapes)
        given = self.domain(VALUES[values](first)), *(self.others(noise, n) for noise in rest)
        return [x.double() for x in given]

    def model(self, n):
        names = zip("abcde", self.shapes.replace("n", str(n)).split(), strict=False)
        inputs = ", ".join(f"float16[{shape}] {name}" for name, shape in names)
        is_contrib, call = self.call.startswith("com."), self.call.replace("=n,", f"={n},")
        results = "y, z" if self.op in ("Split", "TopK") else "y"
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": {self.opset}, "com.microsoft": 1]> '
            f"g ({inputs}) => ({'float16[?,?,?] y' if is_contrib else results}) "
            f"{{ {self.before} {results} = {call} }}"
        )
        read = {name for node in model.graph.node for name in node.input}
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(array), name)
            for name, array in (CONSTANTS | self.weights(n)).items()
            if name in read
        )
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def _weight(noise, n):
    return noise / n**0.5


def _gain(noise, n):
    return noise.abs() + 0.5


def _within_one(x):
    return x.tanh() * 0.999


def _near_one(x):
    return 1 + (x - x.mean()).tanh() / 50


def _rotated(x, cos, sin):
    real, imaginary = x.chunk(2, -1)
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)


def _codes(n):
    """Four-bit weights for 32 outputs, in blocks of 32."""
    return np.random.default_rng(n).integers(0, 256, (32, -(-n // 32), 16), np.uint8)


def _four_bit_product(x):
    packed = torch.from_numpy(_codes(n := x.shape[-1]))
    weight = torch.stack([packed & 15, packed >> 4], -1).flatten(1)[:, :n].to(x.dtype)
    return x @ ((weight - 8) / 256).T


def _attention(v, q, k):
    heads = (x.unflatten(-1, (2, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def _in_float32(function):
    """For what eager has no half kernel for on a CPU."""
    return lambda x: function(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


_SAME_NAME = """Abs Asinh Atan Ceil Cos Cosh Erf Exp Floor Neg Reciprocal Relu Sigmoid Sin Sinh Tan
Tanh""".split()
_PAIRS = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Div": torch.div}
_PAIRS |= {"Max": torch.maximum, "Min": torch.minimum, "Equal": torch.eq, "Less": torch.lt}
_PAIRS |= {"Greater": torch.gt, "LessOrEqual": torch.le, "GreaterOrEqual": torch.ge}
_JOINS = {"add": torch.add, "mul": torch.mul, "max": torch.maximum, "min": torch.minimum}
_REDUCTIONS = {
    "ReduceSum": torch.sum,
    "ReduceMean": torch.mean,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceL1": lambda x, dim: x.norm(1, dim),
    "ReduceL2": lambda x, dim: x.norm(2, dim),
    "ReduceSumSquare": lambda x, dim: _in_float32(lambda wide: wide.square().sum(dim))(x),
    "ReduceLogSumExp": torch.logsumexp,
}
_SEVEN = "<kernel_shape=[7,7], strides=[1,2]>(a)"
_BRANCH = "{0}_branch = {0} () => (float16[16,N] {0}_y) {{ {0}_y = Identity(a) }}"

CASES = [
    *(Case(f"{op}(a)", getattr(torch, op.lower())) for op in _SAME_NAME),
    *(
        Case(f"{op}(a)", getattr(torch, op.lower()), domain=_within_one)
        for op in ("Acos", "Asin", "Atanh")
    ),
    Case("Acosh(a)", torch.acosh, domain=lambda x: 1 + x.abs()),
    Case("Log(a)", torch.log, domain=lambda x: x.abs() + 1e-4),
    Case("Sqrt(a)", torch.sqrt, domain=torch.abs),
    Case("Elu(a)", F.elu),
    Case("Gelu(a)", F.gelu, opset=20),
    Case('Gelu<approximate="tanh">(a)', lambda x: F.gelu(x, approximate="tanh"), opset=20),
    Case("Mish(a)", F.mish),
    Case("Round(a)", torch.round),
    Case("Selu(a)", F.selu),
    Case("Softsign(a)", F.softsign),
    Case("HardSigmoid<alpha=0.16666667>(a)", F.hardsigmoid),
    Case("HardSwish(a)", F.hardswish),
    Case("LeakyRelu(a)", F.leaky_relu),
    Case("Softplus(a)", F.softplus),
    Case("ThresholdedRelu(a)", lambda x: F.threshold(x, 1, 0)),
    Case("PRelu(a, b)", F.prelu, "16,n n"),
    Case("Clip(a, low, high)", lambda x: x.clamp(-0.5, 2)),
    Case("Cast<to=1>(a)", lambda x: x),
    *(Case(f"{op}(a, b)", eager, "16,n n") for op, eager in _PAIRS.items()),
    Case("Pow(a, b)", torch.pow, "16,n n", torch.abs, lambda noise, n: noise.tanh()),
    *(
        Case(
            f"{op}<keepdims=0>(a, {axes})",
            lambda x, f=eager, dim=dim: f(x, dim),
            shape,
            lengths=lengths,
        )
        for op, eager in _REDUCTIONS.items()
        for axes, dim, shape, lengths in (
            ("last", -1, "32,n", WITH_A_VOCABULARY),
            ("first", 0, "n,64", LENGTHS),
        )
    ),
    Case("ReduceLogSum<keepdims=0>(a, last)", _in_float32(lambda x: x.sum(-1).log()), "64,n", abs),
    Case("ReduceProd<keepdims=0>(a, last)", _in_float32(lambda x: x.prod(-1)), "64,n", _near_one),
    Case("CumSum(a, axis)", lambda x: x.cumsum(-1), "4,n"),
    Case("Softmax(a)", lambda x: x.softmax(-1), lengths=WITH_A_VOCABULARY),
    Case("Softmax<axis=0>(a)", lambda x: x.softmax(0), "n,16"),
    Case("LogSoftmax(a)", lambda x: x.log_softmax(-1), lengths=WITH_A_VOCABULARY),
    Case(
        "Attention(b, c, a)",
        lambda v, q, k: F.scaled_dot_product_attention(q, k, v),
        "1,2,n,32 1,2,8,32 1,2,n,32",
        opset=23,
    ),
    Case(
        "com.microsoft.MultiHeadAttention<num_heads=2>(b, c, a)",
        _attention,
        "1,n,64 1,16,64 1,n,64",
    ),
    Case(
        "com.microsoft.MultiHeadAttention<num_heads=2>(b, c, a)", _attention, "1,n,64 1,1,64 1,n,64"
    ),
    *(
        Case(
            "com.microsoft.MatMulNBits<K=n, N=32, bits=4, block_size=32>(a, packed, scales)",
            _four_bit_product,
            f"1,{rows},n",
            lengths=(64, 4096),
            weights=lambda n: {
                "packed": _codes(n),
                "scales": np.full((32, n // 32), 1 / 256, "f2"),
            },
        )
        for rows in (1, 64)
    ),
    Case("com.microsoft.FastGelu(a)", lambda x: F.gelu(x, approximate="tanh"), "1,16,n"),
    Case("com.microsoft.Gelu(a)", F.gelu, "1,16,n"),
    Case("com.microsoft.BiasGelu(a, b)", lambda x, bias: F.gelu(x + bias), "1,16,n n"),
    Case(
        "com.microsoft.SkipLayerNormalization<epsilon=1e-5>(a, b, c)",
        lambda x, skip, gain: F.layer_norm(x + skip, gain.shape, gain),
        "1,16,n 1,16,n n",
    ),
    Case(
        "com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(a, b, c)",
        lambda x, skip, gain: F.rms_norm(x + skip, gain.shape, gain, 1e-5),
        "1,16,n 1,16,n n",
    ),
    Case("ArgMax<axis=-1, keepdims=0>(a)", lambda x: x.argmax(-1)),
    Case("ArgMin<axis=-1, keepdims=0>(a)", lambda x: x.argmin(-1)),
    Case("TopK(a, three)", lambda x: x.topk(3).values),
    Case(f"AveragePool{_SEVEN}", lambda x: F.avg_pool2d(x, 7, (1, 2)), "2,8,9,n"),
    Case(f"MaxPool{_SEVEN}", lambda x: F.max_pool2d(x, 7, (1, 2)), "2,8,9,n"),
    Case("GlobalAveragePool(a)", lambda x: F.adaptive_avg_pool2d(x, 1), "2,32,3,n"),
    Case(
        "GlobalAveragePool(a)",
        lambda x: F.adaptive_avg_pool2d(x, 1),
        "1,4096,1,n",
        lengths=(7, 64, 516),
    ),
    Case("GlobalMaxPool(a)", lambda x: F.adaptive_max_pool2d(x, 1), "2,32,3,n"),
    Case(
        "LayerNormalization(a, b, c)", lambda x, *p: F.layer_norm(x, x.shape[-1:], *p), "16,n n n"
    ),
    Case(
        "RMSNormalization(a, b)", lambda x, g: F.rms_norm(x, g.shape, g, 1e-5), "16,n n", opset=23
    ),
    Case("LpNormalization(a)", _in_float32(lambda x: F.normalize(x, dim=-1))),
    Case(
        "InstanceNormalization(a, b, c)",
        lambda x, gain, bias: F.group_norm(x, 8, gain, bias),
        "2,8,3,n 8 8",
    ),
    Case(
        "BatchNormalization(a, b, c, d, e)",
        lambda x, gain, bias, mean, variance: F.batch_norm(x, mean, variance, gain, bias),
        "2,8,3,n 8 8 8 8",
        others=_gain,
    ),
    Case("MatMul(a, b)", torch.matmul, "16,n n,32", others=_weight),
    Case("MatMul(a, b)", torch.matmul, "2,9,n n,17", others=lambda noise, n: noise.abs() / n),
    Case("Gemm(a, b, c)", lambda a, b, c: c.addmm(a, b), "16,n n,32 32", others=_weight),
    Case("Gemm<transB=1>(a, b, c)", F.linear, "16,n 32,n 32", others=_weight),
    Case("Gemm<transB=1>(a, b, c)", F.linear, "16,n 31,n 31", others=_weight),
    Case('Einsum<equation="ik,jk->ij">(a, b)', F.linear, "16,n 32,n", others=_weight),
    Case('Einsum<equation="ik->i">(a)', lambda x: x.sum(-1), "64,n"),
    Case("Conv<kernel_shape=[3,3]>(a, b, c)", F.conv2d, "1,n,5,5 16,n,3,3 16", others=_weight),
    Case("Conv<kernel_shape=[3]>(a, b, c)", F.conv1d, "1,8,n 16,8,3 16"),
    Case(
        "Conv<group=8, kernel_shape=[7,7]>(a, b)",
        lambda x, w: F.conv2d(x, w, groups=8),
        "1,8,9,n 8,1,7,7",
    ),
    Case("ConvTranspose(a, b, c)", F.conv_transpose2d, "1,n,4,4 n,8,3,3 8", others=_weight),
    Case(
        "ConvTranspose<strides=[2]>(a, b)",
        lambda x, w: F.conv_transpose1d(x, w, stride=2),
        "1,4,n 4,8,4",
    ),
    *(
        Case(
            f'Resize<mode="{mode}">(a, "", doubled)',
            lambda x, name=name: F.interpolate(x, scale_factor=(1, 2), mode=name),
            "1,2,4,n",
        )
        for mode, name in (("nearest", "nearest"), ("linear", "bilinear"), ("cubic", "bicubic"))
    ),
    Case(
        "GridSample(a, b)",
        lambda x, grid: F.grid_sample(x.double(), grid.double(), align_corners=False).to(x.dtype),
        "1,2,8,n 1,16,16,2",
        others=lambda noise, n: noise.tanh(),
    ),
    Case("DFT(a)", _in_float32(lambda x: torch.view_as_real(torch.fft.fft(x[..., 0]))), "2,n,1"),
    Case("RotaryEmbedding(a, b, c)", _rotated, "1,2,n,8 1,n,4 1,n,4", opset=23),
    Case("DequantizeLinear(codes, a)", lambda x: torch.tensor(CONSTANTS["codes"]) * x, "1"),
    Case("Concat<axis=-1>(a, b)", lambda *parts: torch.cat(parts, -1), "16,n 16,3"),
    Case('DepthToSpace<blocksize=2, mode="CRD">(a)', lambda x: F.pixel_shuffle(x, 2), "1,8,2,n"),
    Case("Expand(a, twice)", lambda x: x.expand(2, -1), "1,n"),
    Case("Flatten<axis=2>(a)", lambda x: x.flatten(0, 1), "2,3,n"),
    Case("Gather<axis=1>(a, last)", lambda x: x[:, -1:]),
    Case("GatherElements<axis=1>(a, rows)", lambda x: x.gather(1, torch.tensor([[2], [0]])), "2,n"),
    Case("GatherND(a, rows)", lambda x: x[[2, 0]]),
    Case("Identity(a)", lambda x: x),
    Case(f"If<{_BRANCH.format('then')}, {_BRANCH.format('else')}>(yes)", lambda x: x),
    Case("Pad(a, pads, low)", lambda x: F.pad(x, (2, 3), value=-0.5)),
    Case('Pad<mode="reflect">(a, pads)', lambda x: F.pad(x, (2, 3), "reflect")),
    Case("Reshape(a, last)", torch.flatten),
    Case(
        'ScatterElements<axis=1, reduction="add">(a, rows, b)',
        lambda x, new: x.scatter_add(1, torch.tensor([[2], [0]]), new),
        "2,n 2,1",
    ),
    Case(
        "ScatterND(a, rows, b)", lambda x, new: x.index_put([torch.tensor([2, 0])], new), "4,n 2,n"
    ),
    *(
        Case(
            f'ScatterND<reduction="{name}">(a, rows, b)',
            lambda x, new, join=join: x.index_put([torch.tensor([2, 0])], join(x[[2, 0]], new)),
            "4,n 2,n",
        )
        for name, join in _JOINS.items()
    ),
    Case("Shape(a)", lambda x: torch.tensor(x.shape)),
    Case("Slice(a, one, last, last)", lambda x: x[:, 1:-1]),
    Case("Split<num_outputs=2>(a)", lambda x: x[:8]),
    Case("Squeeze(a, first)", lambda x: x[0], "1,n"),
    Case("Tile(a, twice)", lambda x: x.repeat(2, 1)),
    Case("Transpose(a)", torch.t),
    Case("Trilu(a)", torch.triu),
    Case("Unsqueeze(a, first)", lambda x: x[None]),
    Case("Where(m, a, b)", lambda a, b: a.where(a < b, b), "16,n n", before="m = Less(a, b)"),
]

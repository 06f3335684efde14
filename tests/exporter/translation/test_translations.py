"""Calls whose stock translation is wrong in every dtype, missing, or fails on onnxruntime."""

import math
import subprocess
import sys

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from helpers import (
    CPU,
    HALVES,
    Function,
    assert_right,
    assert_same,
    casts,
    check_drop_in,
    check_export,
    first_axis_dynamic,
    half,
    ints,
    randn,
)
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.strict_runner import StrictRunner

F32, F64, INF = torch.float32, torch.float64, math.inf
QUANTIZED = torch.ops.quantized_decomposed


def floats(*shape):
    return torch.randn(shape)


def codes(*shape):
    return torch.randint(-127, 127, shape, dtype=torch.int8)


def scatters(x, index, source):
    modes = ("mean", "amax", "amin")
    reduced = [
        x.scatter_reduce(0, index, source, m, include_self=own)
        for m in modes
        for own in (True, False)
    ]
    return *reduced, x.scatter_add(0, index, source)


def cross_entropies(x, classes, shares, weight):
    return [
        F.cross_entropy(x, target, w, reduction=reduction, label_smoothing=smoothing)
        for target, w in ((classes, None), (classes, weight), (shares, None), (shares, weight))
        for reduction, smoothing in (("mean", 0.0), ("mean", 0.2), ("none", 0.2))
    ]


def halves_to_quantize():
    """Every float16 up to saturation. 2.25 / 0.3 is a tie, which has its own test."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    return every[(every.abs() < 60) & (every != 2.25)].repeat(2, 1)


def quantizations(x, scales, zeros):
    return (
        QUANTIZED.quantize_per_tensor(x, 0.1, 0, -128, 127, torch.int8),
        QUANTIZED.quantize_per_tensor(x, 0.3, 2, 0, 15, torch.uint8),
        QUANTIZED.quantize_per_channel(x, scales, zeros, 0, -127, 127, torch.int8),
    )


def pools(x):
    return (
        F.avg_pool2d(x, 2, divisor_override=1),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False, divisor_override=-2),
        F.avg_pool3d(x[None].float(), (1, 2, 3), divisor_override=5),
        F.max_pool2d(x, (3, 2), padding=1, ceil_mode=True),
        F.max_pool2d(x, 1, 3, ceil_mode=True),
    )


def transforms(x):
    z = torch.complex(x, x * 2 + 1)
    norms = ("backward", "ortho", "forward")
    return [
        f(v, norm=n)
        for f, v in ((torch.fft.rfft, x), (torch.fft.ifft, z), (torch.fft.irfft, z))
        for n in norms
    ]


def tails(x):
    return x.erfc(), torch.special.erfcx(x), torch.special.log_ndtr(x)


def without_dimensions(s, index):
    return *s.topk(1), s.prod(0), s.norm(3, 0), s.scatter_add(0, index, s), s.nonzero()


def rotary(x, angles):
    turns = torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(torch.view_as_complex(x.float()) * turns).type_as(x)


TAIL = torch.tensor([-INF, -1e4, -40, -9, -1, -0.1, 0, 0.1, 2.5, 4, 9, 26, 1e4, INF, math.nan])
FLOAT8 = (torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e4m3fnuz)
BOTH_WAYS = {
    "index_add over every row": (
        lambda x, y: (
            x.index_add(0, torch.arange(3), y),
            x.clone().index_add_(1, torch.arange(3), y, alpha=2),
            x.index_put((torch.arange(3),), y, True),
        ),
        floats(3, 3),
        floats(3, 3),
    ),
    "flat matrices multiplied pairwise": (
        lambda a, b: (
            (a.view(4, 2, 2) @ b.view(4, 2, 2)).view(4, 4),
            b.reshape(4, 2, 2).bmm(a.reshape(4, 2, 2)).flatten(1),
        ),
        floats(4, 4),
        floats(4, 4),
    ),
    "scatters": (scatters, floats(4), ints(0, 0, 1, 3), torch.tensor([1, 2, -INF, 5, 9])),
    "half scatters": (scatters, half(0, 0), ints(0, 0, 1), half(1, 3, 5)),
    "integer scatters": (scatters, ints(1, 2), ints(0, 0, 1), ints(-8, 3, 5)),
    "pools": (pools, randn(1, 2, 6, 5).abs()),
    "cross entropy": (
        cross_entropies,
        floats(2, 3, 2),
        ints([0, 1], [2, -100]),
        floats(2, 3, 2).softmax(1),
        torch.rand(3),
    ),
    "half cross entropy with soft labels": (F.cross_entropy, randn(4, 8), randn(4, 8).softmax(-1)),
    "loss of two halves": (F.soft_margin_loss, randn(2, 8), randn(2, 8).sign().bfloat16()),
    "distance of integers": (
        F.pairwise_distance,
        ints([1, 9], dtype=torch.uint8),
        ints([5, 2], dtype=torch.uint8),
    ),
    "close integers": (lambda n: (n.isclose(n + 1), (n > 5).isclose(n > 0)), ints(1, 10**7)),
    "tails": (tails, TAIL),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), torch.tensor([-INF, -INF, -900, -899, 0, 900])),
    "int8 matmul": (torch._int_mm, codes(32, 8), codes(8, 8)),
    "int8 weights": (
        torch._weight_int8pack_mm,
        randn(2, 32, dtype=torch.bfloat16),
        codes(32, 32),
        (torch.rand(32) / 500).bfloat16(),
    ),
    "fractional range": (
        lambda x: x + torch.arange(0.1, 1.1) + torch.arange(0.1, -7.9, -4.0),
        floats(2),
    ),
    "squeezing a longer axis": (lambda x: (x.squeeze(0) + 1, x.squeeze((0, 1)) + 1), floats(2, 1)),
    "strides of a transposed tensor": (
        lambda x: x.t().as_strided((2, 2), (1, 2)) + 1,
        floats(3, 4),
    ),
    "padding with what is cropped": (lambda x: F.pad(x, (-4, 3), "replicate"), floats(1, 2, 4)),
}
EXPORT_ONLY = {
    "quantizing half": (
        quantizations,
        halves_to_quantize(),
        torch.tensor([0.1, 0.0371]),
        ints(0, 1),
    ),
    "complex64 times complex128": (rotary, randn(4, 2, dtype=torch.bfloat16), randn(4, dtype=F64)),
    "complex to real": (lambda z: (z.float(), z.bool()), torch.randn(3, dtype=torch.complex64)),
    "float64 tails": (tails, TAIL.double()),
    "float64 transforms": (transforms, randn(2, 12, dtype=F64)),
    "float32 transform of an awkward length": (torch.fft.fft, floats(400)),
    "float64 layers": (
        lambda x, w: (
            F.gelu(x),
            F.gelu(x, approximate="tanh"),
            F.layer_norm(x, (4,), w, w),
            F.group_norm(x, 2, w, w),
            x.nonzero(),
        ),
        randn(2, 4, 4, dtype=F64),
        randn(4, dtype=F64),
    ),
    "float8 overflows": (
        lambda x: [x.to(dtype).float() for dtype in FLOAT8],
        torch.tensor([1e9, -INF, 470, 6e4, 61440, -65504, 1]),
    ),
    "the sign of a zero": (lambda x: (1 / (x + 0), 1 / (x - 0.0)), torch.tensor([-0.0, 0.0])),
    "no dimensions": (without_dimensions, torch.tensor(2.0), torch.tensor(0)),
    "no elements": (
        lambda e: (e.mean(0), e.var(), F.group_norm(e, 1), torch.cat([e, e])),
        floats(0, 2),
    ),
    "output padding of a whole stride": (
        lambda x, w, b: F.conv_transpose1d(x, w, b, 2, 1, 3, dilation=4),
        floats(1, 2, 4),
        floats(2, 3, 2),
        floats(3),
    ),
    "nearest neighbours": (
        lambda x: [
            *(F.interpolate(x, scale_factor=s) for s in (0.7, 1.02, 2.3)),
            *(F.interpolate(x, n) for n in (22, 46, 64)),
        ],
        floats(1, 1, 10, 26),
    ),
}


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("name", BOTH_WAYS | EXPORT_ONLY)
def test_export(name):
    check_export(*(BOTH_WAYS | EXPORT_ONLY)[name])


@pytest.mark.parametrize("name", BOTH_WAYS)
def test_the_drop_in_path(name):
    check_drop_in(*BOTH_WAYS[name])


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("dtype", [torch.uint8, F32])
def test_resizing(dtype, mode, antialias):
    def function(x):
        options = {"mode": mode, "antialias": antialias}
        by_factor = (F.interpolate(x, scale_factor=s, **options) for s in (0.7, 1.05))
        return *by_factor, F.interpolate(x, (9, 4), align_corners=True, **options)

    check_export(function, torch.randint(256, (1, 3, 7, 10)).to(dtype))


@pytest.mark.parametrize("dtype", [*HALVES, F32, F64, torch.int8, *FLOAT8[:2]])
def test_bits_viewed_as_another_dtype(dtype):
    def function(bits, values):
        viewed = bits.view(dtype)
        return viewed.float() if dtype in FLOAT8 else viewed, values.view(torch.int64)

    special = ints(0, 1, -(2**63), 0x7FF0 << 48, 0x7F800000, 0x7C007F80)
    bits = torch.cat([torch.randint(-(2**63), 2**63 - 1, (500,)), special])
    values = bits.clone().view(dtype)
    values.view(torch.uint8).view(-1, dtype.itemsize)[values.float().isnan()] = 0
    program = tdp.export(Function(function), (bits, values), target=CPU)
    got = StrictRunner(program.model)(bits, values)
    torch.testing.assert_close(got, function(bits, values), rtol=0, atol=0, equal_nan=True)


def of_sizes(*sizes):
    return [torch.full((1,), size, dtype=torch.int64) for size in sizes]


def integer_sizes(x):
    n = x.shape[0]
    return of_sizes(-(-n // 4), n // -4, (3 - n) % 4, math.ceil(n / 3), math.floor(-n / 3), n**2)


def rounded_sizes(x):
    n = x.shape[0]
    sizes = math.trunc(n * 0.7), round(n / 2), math.ceil(-n / 7), math.floor(n * 0.3 // 0.7)
    return *of_sizes(*sizes), torch.ones(1) * (n / 3 - n // 3)


@pytest.mark.parametrize(
    ("function", "check"),
    [(integer_sizes, check_export), (integer_sizes, check_drop_in), (rounded_sizes, check_export)],
)
def test_size_arithmetic_has_pythons_meaning_at_every_size(function, check):
    args = (torch.empty(20, 0),)
    program = check(function, *args, dynamic_shapes=first_axis_dynamic(args))
    for length in (2, 5, 9, 90, 2**24 + 1, 10**9 + 7):
        x = torch.empty(length, 0)
        assert_right(program, function(x), (x,))


def test_resizing_and_pooling_a_dynamic_axis():
    def function(x):
        rows = x.t()[None]
        resized = (F.interpolate(rows, scale_factor=0.7, mode=m) for m in ("linear", "nearest"))
        return *resized, F.avg_pool2d(rows, (1, 3), ceil_mode=True, divisor_override=2)

    args = (floats(10, 2) + 9,)
    program = check_export(function, *args, dynamic_shapes=first_axis_dynamic(args))
    for length in (30, 31, 90):  # In Python, 90 * 0.7 is below 63.
        x = floats(length, 2) + 9
        assert_right(program, function(x), (x,))


def test_logcumsumexp_along_a_dynamic_axis():
    function, args = lambda x: x.logcumsumexp(0), (floats(5) * 300,)
    program = check_export(function, *args, dynamic_shapes=first_axis_dynamic(args))
    longer = floats(1000) * 300
    assert_right(program, function(longer), (longer,))


@pytest.mark.xfail(
    reason="QuantizeLinear divides by the scale, and eager multiplies by its inverse."
)
def test_quantizing_a_value_on_a_tie():
    ties = (torch.arange(-127, 127) + 0.5) * 0.03
    check_export(lambda x: QUANTIZED.quantize_per_tensor(x, 0.03, 0, -128, 127, torch.int8), ties)


def test_a_float64_default_dtype():
    def function(n):
        made = torch.full((2,), 0.1), torch.arange(0.1, 1, 0.3), torch.hamming_window(5)
        return *made, torch.linspace(0, 0.7, 4), n / 3, torch.where(n > 1, 0.1, 0.3)

    torch.set_default_dtype(F64)
    try:
        check_export(function, ints(1, 2))
    finally:
        torch.set_default_dtype(F32)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.gru(x)[0]), x.permute(1, 2, 0).float() @ torch.ones_like(
            x[:, 0]
        ).float()


def test_a_default_session_survives_a_transposed_matmul(tmp_path):
    model, path = Recurrent().half().eval(), tmp_path / "m.onnx"
    axes = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    program = tdp.export(model, (randn(2, 5, 8),), path, target=CPU, dynamic_shapes=(axes,))
    # In a process of its own, which is all that a crash then takes down.
    script = "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == 0
    x = randn(3, 5, 8)
    assert_same(program(x), model(x))


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (
            nn.GRU(4, 5).double(),
            (randn(3, 2, 4, dtype=F64),),
            "gru.*GRU in float64.*allow_narrowing",
        ),
        (
            Function(lambda a, b: torch.complex(a, b).real),
            (randn(4), randn(4)),
            "complex32.*Convert",
        ),
        (
            Function(torch.special.airy_ai),
            (floats(2),),
            "airy_ai.*helpers.py.*cannot translate.*decompositions=",
        ),
        (
            Function(lambda x: x[:, ::2].as_strided((2,), (1,))),
            (floats(2, 4),),
            "memory around a view",
        ),
        (nn.EmbeddingBag(3, 2).double(), (ints([0, 1]),), "float64 in float32"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_is_impossible_is_refused_by_name(model, args, message):
    with pytest.raises(tdp.DtypeError, match=message):
        tdp.export(model.eval(), args, target=CPU)


def test_float64_boxes_are_refused():
    nms = pytest.importorskip("torchvision.ops", reason="`make test-versions` installs it.").nms
    corners = torch.rand(8, 2).double() * 50
    args = torch.cat([corners, corners + 30], 1), torch.rand(8).double()
    with pytest.raises(tdp.DtypeError, match=r"NonMaxSuppression in float64.*allow_narrowing"):
        tdp.export(Function(lambda boxes, scores: nms(boxes, scores, 0.3)), args, target=CPU)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, zero: x / zero,
        lambda x, zero: 1 / (x * zero),
        lambda x, zero: x / torch.full_like(x, zero),
        lambda x, zero: 1 / torch.nn.functional.pad(x, (1, 1), value=zero),
    ],
)
def test_zeros_of_either_sign_stay_apart(function, dtype):
    check_export(lambda x: (function(x, 0.0), function(x, -0.0)), torch.ones(2, dtype=dtype))


def _read_after_out(x):
    out = x.new_zeros(6)
    before = out + 1
    torch.mul(x, x, out=out)
    return before, out * 2


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.add(x, 1, out=torch.empty(0)),
        lambda x: torch.add(x, 1, out=torch.empty(0, dtype=torch.float64)),
        lambda x: torch.cat([x, x], out=torch.empty(0)),
        lambda x: torch.max(x, 1, out=(torch.empty(0), torch.empty(0, dtype=torch.int64))),
        _read_after_out,
    ],
)
def test_an_out_argument_is_resized(function):
    check_export(function, torch.randn(2, 3))


@pytest.mark.parametrize("opset", [18, 20])
@pytest.mark.parametrize("target", ["onnx", "onnxruntime-cpu", "onnxruntime-cuda", "tensorrt"])
def test_any_and_all_cast_only_where_bools_cannot_be_reduced(target, opset):
    x, shapes = torch.rand(2, 3) > 0.5, (({1: torch.export.Dim.DYNAMIC},),)
    options = {"target": target, "opset_version": opset, "dynamic_shapes": shapes}
    program = check_export(lambda x: (x.any(1), x.all(1)), x, **options)
    is_native = opset == 20 and target in ("onnx", "onnxruntime-cpu")
    assert set(casts(program)) == (set() if is_native else {"target"})
    empty = x[:, :0]
    assert_right(program, (empty.any(1), empty.all(1)), (empty,), plain=False)

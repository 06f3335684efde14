"""Each kind of dtype fault that the stock exporter has, through both ways in."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DTYPES,
    OLDEST_TORCH,
    Function,
    assert_right,
    check_drop_in,
    check_export,
    exported,
    first_axis_dynamic,
    half,
    ints,
    op_types,
    randn,
)

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.strict_runner import StrictRunner

F32, F64, U8, I8, I32 = torch.float32, torch.float64, torch.uint8, torch.int8, torch.int32
NAN, INF = math.nan, math.inf


def assign(x, values, mask, index):
    x = x.clone()
    x[0] = values
    x[1, :] = values[0]
    x[2][mask] = 1.7
    x[3].masked_fill_(mask, values[1])
    x[4].fill_(values[2])
    x[index, 0] = 2
    return (
        x,
        x.scatter(0, index[None], 3),
        x.index_add(0, index, x[:2]),
        torch.empty_like(x).copy_(values),
    )


def double_scalars(x):
    filled = (
        torch.full((2,), 0.1, dtype=F64),
        torch.full_like(x, 0.3),
        x.new_full((2,), 1e-300),
        x.clone().fill_(0.7),
    )
    ranges = (torch.arange(0.1, 0.95, 0.1, dtype=F64), torch.linspace(0.1, 0.7, 4, dtype=F64))
    bounds = (
        x.clamp(0.1, 0.3),
        x.clamp_min(0.1),
        x.masked_fill(x > 0, 0.1),
        torch.where(x > 0, x, 0.1),
    )
    constants = (
        x.abs().log2(),
        x.abs().log10(),
        x.exp2(),
        x.deg2rad(),
        x.rad2deg(),
        x.sinc(),
        F.celu(x, 0.3),
    )
    arithmetic = (
        x * 0.1,
        0.1 - x,
        0.3**x,
        x.abs() ** 0.3,
        x % 0.3,
        x.round(decimals=2),
        x + 1e300 > 1e299,
    )
    return (
        *filled,
        *ranges,
        *bounds,
        *constants,
        *arithmetic,
        torch.addmm(x, x, x, beta=0.1, alpha=0.3),
    )


def shifts(x, n):
    return x << n, x >> n, x << 3, x >> 3, x << 70, 1 << n


CASES = {
    "half outputs": (
        lambda x, y: (x.abs().sum(), x.abs(), x.amax(1), F.mse_loss(x, y)),
        randn(3, 4),
        randn(3, 4),
    ),
    "scalars beyond half": (
        lambda x, y: (x * 1e5, y / 1e5, y * 1e-8),
        half(1e-3, 0.5),
        half(2e4, -3e4),
    ),
    "scalars that eager rounds": (lambda x: (x == 0.1, x + 1e5, x > 1e5), half(0.1, -6e4, INF)),
    "0-dim tensor beyond half": (lambda x, s: (x * s, x + s), half(1e-3, 0.5), torch.tensor(1e5)),
    "float minus int mask": (lambda x, keep: x + (1.0 - keep) * -100.0, torch.randn(2), ints(0, 1)),
    "joining": (
        lambda *xs: [
            join(xs)
            for join in (
                torch.stack,
                torch.cat,
                torch.hstack,
                torch.vstack,
                torch.dstack,
                torch.column_stack,
            )
        ],
        randn(2),
        randn(2, dtype=torch.bfloat16),
        ints(1, 2),
    ),
    "int to a float power": (
        lambda n, x: (n**x, x**n, 2.5**n, torch.ldexp(x, n)),
        ints(2, 3, 4),
        randn(3),
    ),
    "norm with float32 parameters": (
        lambda x, w: F.layer_norm(x, (8,), w, w),
        randn(2, 8),
        torch.randn(8),
    ),
    "bfloat16 matmul": (
        lambda a, b: a.bfloat16() @ b.bfloat16(),
        torch.randn(2, 4),
        torch.randn(4, 3),
    ),
    "bools": (
        lambda a, b: (
            a + b,
            a * b,
            a.max(0),
            a.masked_fill(b, False),
            a.cumsum(0),
            a.clamp_min(b),
            a + True,
            a.amin(),
        ),
        torch.rand(8) > 0.5,
        torch.rand(8) > 0.5,
    ),
    "integer meanings": (
        lambda n: (
            n.floor(),
            n.round(),
            n.trunc(),
            n.isnan(),
            n.isfinite(),
            n.nansum(),
            n.angle(),
            n.relu(),
            F.relu6(n),
        ),
        torch.arange(-3, 9),
    ),
    "uint8 truth": (lambda n: (n.any(), n.all(0), n.relu(), -n), ints(0, 3, 200, dtype=U8)),
    "uint8 shifts": (shifts, ints(1, 200, 255, 7, dtype=U8), ints(0, 1, 7, 9, dtype=U8)),
    "int64 shifts": (shifts, ints(-5, 2**60 + 1, -(2**62), 7, 9), ints(1, 3, 63, 64, -1)),
    "exact int64 division": (
        lambda n, d: (
            n.div(d, rounding_mode="floor"),
            n.div(d, rounding_mode="trunc"),
            n.div(3, rounding_mode="floor"),
            n % d,
            n.fmod(d),
        ),
        ints(2**60 + 1, -(2**60) - 1, 2**40 + 1),
        ints(3, 7, -5),
    ),
    "exact int64 reductions": (
        lambda n: (n.sum(), n.prod(), n.sum(dtype=I32), n**3, 3 ** (n % 50)),
        ints(2**60 + 1, 2**31 - 1, 39),
    ),
    "narrow overflow": (
        lambda n: (n * n // 2, n**5, n.square(), n + 300, n > 300, n ** n.abs(), (n * 3).relu()),
        ints(100, -90, 7, dtype=I8),
    ),
    "int32 indices": (
        lambda x, i: (x[i], x[i, i % 2], x.index_select(0, i), x.index_put((i,), x[:3])),
        torch.randn(6, 2),
        ints(4, 0, 2, dtype=I32),
    ),
    "assignment to half": (
        assign,
        randn(5, 3),
        torch.randn(3),
        torch.tensor([True, False, True]),
        ints(0, 4),
    ),
    "assignment to int": (
        assign,
        torch.ones(5, 3, dtype=I32),
        torch.randn(3) * 9,
        torch.tensor([True, False, True]),
        ints(0, 4),
    ),
    "dtype comes first": (
        lambda x, n: (
            x.softmax(-1, dtype=F32),
            x.log_softmax(-1, dtype=F64),
            n.mean(1, dtype=F32),
            x.sum(1, dtype=I32),
            x.cumsum(1, dtype=F32),
            x.norm(dtype=F32),
            n.softmax(0, dtype=F32),
        ),
        randn(2, 9, scale=5),
        ints([1, 2], [2, 5]),
    ),
    "mean of large values into half": (
        lambda x: x.mean(dtype=torch.float16),
        torch.tensor([1e5, 0, 0]),
    ),
    "float64 scalars": (double_scalars, randn(3, 3, dtype=F64)),
    "float64 trigonometry": (
        lambda x: (x.tan(), (x * 1e3).atan(), x.asin(), x.acos(), (x * 50).sinh(), x.cosh()),
        torch.tensor([-1, -0.3, 1e-20, 0.999, 1], dtype=F64),
    ),
    "floor division": (
        lambda a, b: (a // b, a // 0.1, a.div(b, rounding_mode="trunc")),
        randn(4096, scale=9),
        randn(4096),
    ),
    "float32 floor division": (lambda a: (a // 0.1, a // 0), torch.tensor([1.0, -1.0, 0.3])),
    "small epsilon": (
        lambda x: (x / (x.abs().sum(-1, keepdim=True) + 1e-9), ((x + 1) * 1.000001 - 1)),
        torch.zeros(2, 4),
    ),
    "half ranges": (
        lambda x: (
            x + torch.arange(0, 3000, dtype=x.dtype) + torch.linspace(0, 1, 3000, dtype=x.dtype)
        ),
        half(1),
    ),
    "complex": (
        lambda z, x: (z * x, z + 1, z.abs(), z * 0.5, 1 - z),
        torch.randn(3, dtype=torch.complex64),
        randn(3),
    ),
    "0-dim flip": (lambda s: (s % -3).flip(0), torch.tensor(2.0).bfloat16()),
    "integer loss": (
        lambda a, b: F.l1_loss(a, b, reduction="none"),
        ints(1, 5),
        ints(3, 2, dtype=I8),
    ),
    "ldexp": (
        lambda x, h, n: (x.ldexp(h).half(), h.ldexp(x), (h * 1e-3).ldexp(n), n.ldexp(h)),
        randn(2, dtype=F64),
        half(0.3, 1.7),
        ints(15, -3),
    ),
    "copy of a number": (lambda x: x.clone().copy_(True), randn(3)),
    "empty and 0-dim": (
        lambda e, s: (e * s, e.sum(), s.amax(), s // 2, torch.cat([e, s[None]])),
        randn(0),
        torch.tensor(7.0),
    ),
}


@pytest.mark.parametrize("check", [check_export, check_drop_in])
@pytest.mark.parametrize("name", CASES)
def test_case(name, check):
    check(*CASES[name])


@pytest.mark.parametrize(
    "name",
    [
        *list(CASES)[:3],
        "float minus int mask",
        "int to a float power",
        "norm with float32 parameters",
    ],
)
def test_the_drop_in_path_needs_no_legalize(name):
    function, *args = CASES[name]
    program = torch.onnx.export(tdp.promote_types(exported(function, *args)), verbose=False)
    assert_right(tdp.legalize(program), function(*args), args)
    assert [output.dtype for output in program(*args)] == [
        t.dtype for t in torch.utils._pytree.tree_leaves(function(*args))
    ]


def with_sizes(x):
    n = x.shape[0]
    return (
        x * (n / 3),
        x / math.sqrt(n),
        x + n,
        x > n / 4,
        (n / 7) - x,
        torch.full((2,), n / 3, dtype=F64),
        x.double().var(0),
    )


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.bfloat16, F64])
@pytest.mark.sweep
def test_symbolic_sizes_meet_any_dtype(dtype):
    args = (randn(5, 3, dtype=dtype, scale=9),)
    program = check_export(with_sizes, *args, dynamic_shapes=first_axis_dynamic(args))
    larger = randn(70_001, 3, dtype=dtype, scale=9)
    assert_right(program, with_sizes(larger), (larger,))
    check_drop_in(with_sizes, *args, dynamic_shapes=first_axis_dynamic(args), strict=True)


def unlowered(x, y):
    ordered = y.nan_to_num(0).sort().values if y.is_floating_point() else y.sort().values
    extremes = (
        torch.fmin(x, y),
        torch.fmax(x, y),
        y.amax(),
        y.amin(keepdim=True),
        *y.aminmax(),
        *y.aminmax(dim=0),
    )
    searches = (
        torch.bucketize(x, ordered),
        torch.searchsorted(ordered, x, right=True, out_int32=True),
        torch.searchsorted(ordered, 2),
    )
    return (
        *extremes,
        *searches,
        torch.isin(x, y),
        torch.isin(x, 2, invert=True),
        torch.copysign(x, y),
        torch.hypot(x.float(), y.float()),
    )


@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_ops_that_stock_cannot_lower(dtype):
    x = torch.tensor([2, NAN, -INF, 0, 7] if dtype.is_floating_point else [2, 5, -9, 0, 7]).to(
        dtype
    )
    check_export(unlowered, x, torch.tensor([3, -0.0, 2, -4, 7]).to(dtype))


def test_ldexp_of_integers_under_another_default_dtype_is_refused():
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(tdp.DtypeError, match=r"ldexp.*default dtype"):
            tdp.export(Function(torch.ldexp), (ints(3), ints(2)))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3)])
def test_a_norm_over_everything_keeps_its_dims(shape):
    check_export(lambda x: torch.linalg.vector_norm(x, keepdim=True), torch.randn(shape))


@pytest.mark.parametrize("opmath", [False, True])
def test_a_long_stack_with_repeated_operands(opmath):
    def function(x):
        rows = [row.sin() for row in x]
        return torch.stack([*rows, *rows[::7]])

    program = check_export(function, randn(110, 2), opmath=opmath)
    texts = [node.metadata_props.get("pkg.torch.onnx.fx_node", "") for node in program.model.graph]
    assert 1000 < max(map(len, texts)) < 1010
    assert all("format_node" not in vars(node) for node in program.exported_program.graph.nodes)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32])
@pytest.mark.parametrize("equation", ["ij->i", "ii", "ij->ji", "ij,kl->ik", "ij,jk->ik"])
def test_einsum_sums_the_integers_of_one_operand_in_int64(equation, dtype):
    count = equation.count(",") + 1
    value = torch.iinfo(dtype).max if count == 1 else 3  # A sum of two outgrows the dtype.
    args = [torch.full((2, 2), value, dtype=dtype) for _ in range(count)]
    check_export(lambda *tensors: torch.einsum(equation, *tensors), *args)


def test_an_op_without_a_translation_is_refused_without_elements_too():
    with pytest.raises(tdp.DtypeError, match="pinv"):
        tdp.export(Function(torch.linalg.pinv), (torch.ones(0, 0),))


def test_cosine_similarity_normalizes_each_operand_in_its_own_dtype():
    check_export(torch.cosine_similarity, torch.randn(50, 2), randn(50, 2), target="onnx")


def test_ldexp_does_not_overflow_in_its_power_of_two():
    args = half(2**-10), ints(20)  # Eager itself does on torch 2.9.
    program = tdp.export(Function(torch.ldexp), args, target="onnxruntime-cpu")
    assert_right(program, half(1024), args)


@pytest.mark.skipif(OLDEST_TORCH, reason="Its eager overflows in the power of two.")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, F64])
def test_ldexp_by_any_integer_is_exact(dtype):
    limits = torch.finfo(dtype)
    values = [0, 0.5, -1.7, limits.max, limits.tiny, limits.tiny * limits.eps, torch.inf]
    x = torch.tensor(values, dtype=dtype).unsqueeze(1)
    n = torch.cat([torch.arange(-2200, 2200), ints(2**31 + 5, 2**32 + 3, -(2**31) - 1, 2**40)])
    program = tdp.export(Function(torch.ldexp), (x, n), target="onnxruntime-cpu")
    assert program(x, n)[0].equal(x.ldexp(n))
    assert StrictRunner(program.model)(x, n)[0].equal(x.ldexp(n))


def test_batched_searchsorted_with_a_sorter():
    rows, values = torch.randn(2, 5), torch.randn(2, 3)
    check_export(
        lambda r, v, s: torch.searchsorted(r, v, sorter=s, side="right"),
        rows,
        values,
        rows.argsort(),
    )


def test_atan2_on_the_axes():
    y, x = torch.cartesian_prod(*[torch.tensor([0.0, -0.0, 1, -2, INF, -INF])] * 2).unbind(1)
    check_export(torch.atan2, y.contiguous(), x.contiguous())


def test_the_optimizer_keeps_double_roundings_and_disjoint_clips():
    x = torch.tensor([1 + 2**-11 + 2**-30], dtype=F64)
    program = check_export(lambda x: (x.float().half(), x.clamp(0, 1).clamp(2, 3)), x)
    assert op_types(program).count("Cast") == 2


def test_the_optimizer_does_not_add_up_constants_in_half():
    check_export(
        lambda x: x + torch.ones(4096, dtype=x.dtype).cumsum(0)[-1], randn(2, dtype=torch.bfloat16)
    )


def test_exact_no_ops_are_still_removed():
    assert op_types(check_export(lambda x: ((x + 0) * 1).tanh(), randn(3))) == ["Tanh"]


def test_the_drop_in_path_keeps_an_epsilon_on_a_0_dim_tensor():
    check_drop_in(lambda x: x / (x + 1e-9), torch.zeros(()))


def test_an_overflowing_integer_product_along_a_dynamic_axis():
    args = (ints(2**40 + 1, 2**40 + 3),)
    program = check_export(torch.prod, *args, dynamic_shapes=first_axis_dynamic(args))
    for other in (torch.arange(1, 80, 2), ints()):
        assert_right(program, other.prod(), (other,))


@pytest.mark.xfail(OLDEST_TORCH, raises=tdp.DtypeError, reason="torch 2.9 cannot translate loops.")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_loops(dtype):
    from torch._higher_order_ops.scan import scan

    def looping(x, n):
        def step(carry, row):
            return carry + row * n, (carry * n).sin()

        total = torch.while_loop(
            lambda i, total: i < 3,
            lambda i, t: (i + 1, t / 1e5 + n),
            (torch.zeros((), dtype=torch.int64), x[0].clone()),
        )
        return total[1], *scan(step, x[0].clone(), x)

    check_export(looping, randn(3, 2, dtype=dtype), ints(1, 2))


@pytest.mark.parametrize("dtype", [F32, torch.float16])
def test_quantization_passes_through(dtype):
    import torch.ao.quantization.fx._decomposed

    ops = torch.ops.quantized_decomposed
    scales, zeros = torch.tensor([0.1, 0.05, 0.2]), ints(0, 3, -2, dtype=I8)

    def function(x):
        per_tensor = ops.quantize_per_tensor(x.float(), 0.1, 128, 0, 255, U8)
        per_channel = ops.quantize_per_channel(x.float(), scales, zeros, 1, -128, 127, I8)
        restored = ops.dequantize_per_channel(per_channel, scales, zeros, 1, -128, 127, I8)
        return (
            per_tensor,
            per_channel,
            restored.to(dtype) + x,
            ops.dequantize_per_tensor(per_tensor, 0.1, 128, 0, 255, U8),
        )

    program = check_export(function, randn(2, 3, dtype=dtype), opmath=True)
    nodes = [node for node in program.model.graph if "uantizeLinear" in node.op_type]
    assert sorted(node.inputs[2].dtype.name for node in nodes) == ["INT8", "INT8", "UINT8", "UINT8"]
    assert [node.attributes["axis"].value for node in nodes if node.inputs[1].shape.rank()] == [
        1,
        1,
    ]


def test_float8_storage_is_not_promoted():
    weight = torch.randn(4).to(torch.float8_e4m3fn)
    program = check_export(
        lambda x, w: x * w.reshape(2, 2).to(x.dtype), randn(2, 2), weight, opmath=True
    )
    assert program.model.graph.inputs[1].dtype.name == "FLOAT8E4M3FN"
    portable = tdp.export(Function(lambda w: w.reshape(2, 2)), (weight,), opmath=True)
    assert op_types(portable) == ["Reshape"]


def test_bfloat16_sequences():
    args = (randn(4, 6, dtype=torch.bfloat16),)
    program = check_export(lambda x: x.split(2, 1), *args, optimize=False)
    assert "SplitToSequence" not in op_types(program)


NORMS_WITH_STATISTICS = {
    "layer": lambda x, w: torch.native_layer_norm(x, [3], None, w, 1e-5),
    "group": lambda x, w: torch.native_group_norm(x, w, w, 2, 3, 3, 1, 1e-5),
    "batch": lambda x, w: torch.native_batch_norm(x, w, w, None, None, True, 0.1, 1e-5),
}


@pytest.mark.parametrize("kind", NORMS_WITH_STATISTICS)
def test_a_half_norm_with_float32_weights_has_float32_statistics(kind):
    def function(x, weight):
        y, mean, inverse = NORMS_WITH_STATISTICS[kind](x, weight)
        return y * 2, mean, inverse + x.amax()

    check_export(function, randn(2, 3, 3), torch.randn(3))


@pytest.mark.parametrize("dtype", [U8, I32, torch.int64])
def test_an_integer_range_with_fractional_limits(dtype):
    def function(x):
        limits = (2.1, -2.9, -1.0), (0.5, 4, 1.5), (-1.5, 3), (3.7,), (0.5, x.shape[0], 2.0)
        return [torch.arange(*each, dtype=dtype) for each in limits]

    x = torch.ones(7)
    check_export(function, x)
    check_export(function, x, dynamic_shapes=first_axis_dynamic([x]))


def test_log_sigmoid_keeps_its_digits_in_float64():
    x = torch.tensor([-20.5, -25, -39, -41, -800, 30], dtype=F64)
    (got,) = tdp.export(Function(F.logsigmoid), (x,), target="onnxruntime-cpu")(x)
    torch.testing.assert_close(got, F.logsigmoid(x), rtol=1e-13, atol=0)


def test_giving_several_bfloat16_tensors_a_least_rank():
    check_export(torch.atleast_3d, *(randn(*s, dtype=torch.bfloat16) for s in ((), (3,), (2, 3))))


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: F.batch_norm(x, w, w.abs() * 1e-6, w, w),
        lambda x, w: torch.native_batch_norm(x, None, w, w, w.abs() * 1e-6, False, 0.1, 1e-5)[0],
    ],
)
def test_a_float64_batch_norm_keeps_the_digits_of_its_epsilon(norm):
    check_export(norm, randn(2, 3, 4, dtype=torch.float64), randn(3, dtype=torch.float64))


@pytest.mark.parametrize(
    "draw", [lambda x: torch.randint(-5, 2**40, x.shape), lambda x: torch.randint_like(x, 2**40)]
)
def test_every_bit_of_a_large_random_integer_is_drawn(draw):
    x = torch.zeros(4000, dtype=torch.int64)
    (drawn,) = tdp.export(Function(draw), (x,))(x)
    assert drawn.min() >= -5 and drawn.max() < 2**40
    assert all(0.45 < (drawn >> bit & 1).float().mean() < 0.55 for bit in range(40))

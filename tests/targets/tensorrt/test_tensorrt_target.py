"""TensorRT-RTX builds an engine of each graph. None is run: values come from the strict runner."""

import logging

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    Function,
    assert_right,
    assert_same,
    casts,
    check_export,
    first_axis_dynamic,
    ints,
    on_onnxruntime,
    op_types,
    parse_graph,
    randn,
)
from torch import nn

import torch_dtype_passes as tdp
from benchmarks import models
from benchmarks.conformance import calls, judge
from benchmarks.measures import relative_error, strict_error
from torch_dtype_passes.targets.kernel_table import kernel_table

pytest.importorskip("tensorrt_rtx_libs", reason="NVIDIA builds it for Linux on x86-64")
from scripts import tensorrt_table
from scripts.tensorrt_builder import build_error

NARROWING = tdp.Target("tensorrt", allow_narrowing=True)
BYTES = ints(3, 200, 255, 0, dtype=torch.uint8)


def check_builds(model, *args, target="tensorrt"):
    program = check_export(model, *args, target=target)
    assert build_error(program.model_proto) is None
    return program


@pytest.mark.parametrize("mode", ["bf16", "autocast-fp16"])
@pytest.mark.parametrize("name", models.TINY)
@torch.no_grad()
def test_a_model_builds(name, mode):
    exact, exact_args, _ = models.build(name, "fp32", layers=1)
    model, args, _ = models.build(name, mode, layers=1)
    program, reference = tdp.export(model, args, target="tensorrt"), exact(*exact_args)
    assert build_error(program.model_proto) is None
    limit = 2.5 * relative_error(model(*args), reference)
    assert strict_error(program.model, args, reference) <= limit


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("index", range(25))
def test_a_sampled_call_builds_or_is_refused(index):
    call = calls.draw(1, index)
    while (verdict := judge.judge(call, "tensorrt-rtx")) is None:  # torch.export cannot capture it.
        call = calls.draw(1, index := index + 1000)
    assert verdict[0] in ("right", "refused", "no lowering"), f"{call}: {verdict}"


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x * x + 7, BYTES),
        (lambda x: x * x - 100, BYTES.to(torch.int8)),
        (lambda x: (x * 1000).short().int(), ints(3, 200, dtype=torch.int32)),
        (lambda x: torch.where(x > 5, x, x.flip(0)), BYTES),
        (lambda x: x.softmax(0), randn(5)),
        (lambda x: (x.argmax(), x.topk(2)), randn(5)),
        (lambda x: F.max_pool1d(x, 2), randn(1, 2, 6)),
        (F.mish, randn(5)),
        (lambda x: x.sort().indices, randn(5)),
        (lambda x: x.sum().mean(), randn(5)),
        (
            lambda x: torch.einsum("aB,Ba->aB", x, x) + torch.einsum("aB,Cc", x, x).sum(),
            randn(3, 3),
        ),
        (nn.ConvTranspose1d(2, 3, 4, 2).bfloat16(), randn(1, 2, 6, dtype=torch.bfloat16)),
        (lambda x: x.chunk(2)[1] + 1, randn(5)),
    ],
)
def test_what_it_lacks_is_written_with_what_it_has(function, x):
    check_builds(function, x)


def test_an_identity_matrix_of_a_dynamic_size():
    model, args = Function(lambda x: torch.eye(x.shape[0], dtype=x.dtype) @ x), (randn(3, 2),)
    program = tdp.export(model, args, target="tensorrt", dynamic_shapes=first_axis_dynamic(args))
    assert build_error(program.model_proto, [[(3, 2), (5, 2)]]) is None
    other = (randn(5, 2),)
    assert_right(program, model(*other), other, plain=False)


@pytest.mark.parametrize("function", [torch.any, lambda x: x.all(0)])
def test_bools_are_reduced_as_integers(function):
    check_builds(function, torch.rand(2, 3) > 0.5)


def test_the_default_target_builds_too():
    check_builds(lambda x: x**3, ints(2, -5, dtype=torch.int32), target="onnx")


def test_what_keeps_an_infinity_or_a_nan_builds_for_the_default_target():
    def model(x):
        return x.norm(torch.inf, 1), x.clamp(min=0.5), x.diagonal(1)

    check_builds(model, randn(3, 4), target="onnx")


def test_a_float64_dropout_builds_as_stocks_does():
    program = tdp.export(Function(F.dropout), (randn(4, dtype=torch.float64),))
    assert build_error(program.model_proto) is None


def test_an_op_over_a_sequence_is_refused():
    text = """g (float[2] a, float[3] b, int64 i) => (float[?] y) {
        both = SequenceConstruct(a, b)
        y = SequenceAt(both, i)
    }"""
    with pytest.raises(tdp.DtypeError, match="Sequence"):
        tdp.legalize(parse_graph(text), "tensorrt")


def test_an_op_over_a_list_needs_no_sequence():
    check_builds(torch.atleast_2d, randn(2), randn(3))


@pytest.mark.parametrize(
    ("x", "stand_in"),
    [(ints(1, -300, dtype=torch.int16), torch.int32), (randn(2).double(), torch.float32)],
)
def test_a_dtype_that_it_lacks_at_the_interface_needs_the_opt_in(x, stand_in, caplog):
    model = Function(lambda x: x * 200)
    with pytest.raises(tdp.DtypeError, match=r"input 'args_0' is (int16|float64).*allow_narrowing"):
        tdp.export(model, (x,), target="tensorrt")
    with caplog.at_level(logging.WARNING, "torch_dtype_passes"):
        program = tdp.export(model, (x,), target=NARROWING)
    assert "the interface changes" in caplog.text
    assert build_error(program.model_proto) is None
    assert_same(program(x.to(stand_in)), model(x).to(stand_in))


def test_float64_inside_the_graph_needs_the_opt_in():
    model, x = nn.Sequential(Function(lambda x: (x.double() * x).float())), torch.randn(3)
    with pytest.raises(tdp.DtypeError, match=r"module '0'.*float64.*allow_narrowing"):
        tdp.export(model.eval(), (x,), target="tensorrt")
    check_builds(model, x, target=NARROWING)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: x.scatter_add(2, ints([[0, 0]]), x), "with a reduction"),
        (lambda x: x.scatter(0, ints([[0]], [[0]]), 1.0), "more indices than data"),
        (lambda x: F.max_pool1d(x, 2, dilation=2), "with a dilation"),
        (lambda x: F.max_pool1d(x, 2, return_indices=True), "more than its first output"),
    ],
)
def test_what_would_not_build_is_refused(function, problem):
    args = (randn(1, 1, 6),)
    assert build_error(tdp.export(Function(function), args).model_proto) is not None
    with pytest.raises(tdp.DtypeError, match=problem):
        tdp.export(Function(function), args, target="tensorrt")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_and_norms_keep_the_form_that_it_fuses(dtype):
    def function(x):
        q = F.rms_norm(F.layer_norm(x, (8,)), (8,))
        return F.scaled_dot_product_attention(q, q, x)

    x = randn(1, 2, 4, 8, dtype=dtype)
    program = check_builds(function, x)
    written = op_types(tdp.export(Function(function), (x.half(),)))
    assert "LayerNormalization" in op_types(program)
    assert [op for op in op_types(program) if op != "Cast"] == [
        op for op in written if op != "Cast"
    ]
    assert "target" not in casts(program)


def test_the_table_is_what_the_builder_says():
    nodes = [(tensorrt_table.helper.make_node("Neg", ["x"], ["y"]), [BYTES.numpy()])]
    dtypes = ["int16", "int32", "float16", "bfloat16"]
    built = {d for *_, types in tensorrt_table.kernels_of("Neg", nodes, dtypes) for d in types["T"]}
    table = kernel_table("tensorrt-rtx")
    listed = {d.name.lower() for kernel in table.kernels["Neg"] for d in kernel.allowed["T"]}
    assert built == listed & set(dtypes) == {"int32", "float16", "bfloat16"}
    assert table.version.startswith("TensorRT-RTX 1.")


def test_the_log_softmax_of_an_unlikely_token_is_finite():
    """Its parser takes the log of a softmax, which is -inf in half from 17 below the top."""
    model, args = Function(lambda x: x.log_softmax(-1)), (torch.tensor([[0.0, -30, 5]]).half(),)
    assert not tdp.verify(model, tdp.export(model, args), args, target="tensorrt").ok
    program = check_export(model, *args, target="tensorrt")
    assert tdp.verify(model, program, args, target="tensorrt").ok


@pytest.mark.parametrize(
    ("op", "eager", "value", "dtype"),
    [
        ("ReduceL2", torch.norm, 300, "float16"),
        ("ReduceLogSum", lambda x: x.float().sum().log().half(), 30_000, "float16"),
        ("ReduceLogSumExp", lambda x: x.logsumexp(0), 20, "float16"),
        ("ReduceLogSumExp", lambda x: x.logsumexp(0), 100, "float"),
    ],
)
def test_a_reduction_that_overflows_inside(op, eager, value, dtype):
    graph = parse_graph(f"g ({dtype}[4] x) => ({dtype} y) {{ y = {op}<keepdims=0>(x) }}")
    model, x = Function(eager), torch.full((4,), value, dtype=getattr(torch, dtype))
    assert tdp.verify(model, graph, x).ok
    assert tdp.verify(model, graph, x, target="tensorrt").first_divergence.kind == "overflow"
    assert tdp.verify(model, tdp.legalize(graph, "tensorrt"), x, target="tensorrt").ok


EDITIONS = ("tensorrt", "tensorrt-rtx")
DETECTORS = {
    "NonZero": "(float[8] x) => (int64[1,N] y) { [find] y = NonZero(x) }",
    "NonMaxSuppression": """(float[1,8,4] b, float[1,1,8] s) => (int64[N,3] y) {
        [find] y = NonMaxSuppression(b, s) }""",
    "RoiAlign": """(float[1,1,4,4] x, float[2,4] r, int64[2] b) => (float[2,1,1,1] y) {
        [find] y = RoiAlign(x, r, b) }""",
}


@pytest.mark.parametrize("op", DETECTORS)
def test_only_the_rtx_edition_lacks_a_detectors_ops(op):
    model = parse_graph(f"g {DETECTORS[op]}")
    assert op_types(tdp.legalize(model, "tensorrt")) == [op]
    assert build_error(model) is not None
    with pytest.raises(tdp.DtypeError, match=rf"{op} \(node 'find'\).* in any dtype"):
        tdp.legalize(model, "tensorrt-rtx")


def quantized(nodes, opset=21, **constants):
    text = f"g (float[2,128] x) => (float[2,64] y) {{ {nodes} }}"
    defaults = {"s": np.float32(0.5), "w": np.ones((128, 64), "f")}
    return parse_graph(text, opset, **defaults | constants)


PAIR = "[it] q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = MatMul(d, w)"
WEIGHT = "[it] d = DequantizeLinear(w, s) y = MatMul(x, d)"
BLOCKS = WEIGHT.replace("(w", "<axis=0, block_size=64>(w")
CODES = np.arange(128 * 64).reshape(128, 64) % 7


@pytest.mark.parametrize(
    "model",
    [
        quantized(BLOCKS, w=CODES.astype(ml_dtypes.int4), s=np.ones((2, 64), "f")),
        quantized(WEIGHT, w=CODES.astype("i1")),
        quantized(PAIR, z=np.int8(0)),
        quantized("b = DequantizeLinear(c, s) y = Gemm(x, w, b)", 13, c=CODES[0].astype("i4")),
    ],
    ids=["int4", "int8", "pair", "bias"],
)
@pytest.mark.parametrize("edition", EDITIONS)
def test_a_quantized_form_builds(model, edition):
    legal, x = tdp.legalize(model, edition), np.ones((2, 128), "f")
    assert build_error(legal.model_proto) is None
    np.testing.assert_allclose(*(on_onnxruntime(m, x=x)[0] for m in (legal, model)), rtol=1e-6)


LONG_TOP_K = "g (float[2,5000] x) => (float[2,4000] v, int64[2,4000] i) { [it] v, i = TopK(x, k) }"


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (quantized(PAIR, z=np.int8(3)), "zero point"),
        (quantized(WEIGHT, w=CODES.astype("u1")), "uint8 codes"),
        (quantized(WEIGHT, w=CODES.astype(ml_dtypes.uint4)), "uint4 codes"),
        (quantized(WEIGHT, w=CODES.astype("i1"), s=np.float32(-1)), "not positive"),
        (quantized("[it] y = com.microsoft.FusedMatMul(x, w)"), "one runtime's own op"),
        (parse_graph(LONG_TOP_K, k=np.int64([4000])), "k above 3840"),
        (parse_graph("g (float[2,3] x, int64[1] a) => (y) { [it] y = ReduceSum(x, a) }"), "runs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("edition", EDITIONS)
def test_a_refusal_names_the_node_of_a_file(model, problem, edition):
    assert build_error(model) is not None
    with pytest.raises(tdp.DtypeError, match=rf"\(node 'it'\).*{problem}"):
        tdp.legalize(model, edition)


@pytest.mark.parametrize(
    ("dtype", "size", "is_kept"),
    [("float16", 16, True), ("float", 16, False), ("float16", 8, False)],
)
def test_attention_is_written_out_unless_a_kernel_takes_it(dtype, size, is_kept):
    tensor = f"{dtype}[1,2,8,{size}]"
    text = f"g ({tensor} q, {tensor} k, {tensor} v) => ({tensor} y) {{ y = Attention(q, k, v) }}"
    legal = tdp.legalize(parse_graph(text, 23), "tensorrt-rtx")
    assert ("Attention" in op_types(legal)) == is_kept
    assert build_error(legal.model_proto) is None


def test_uint8_codes_are_refused_though_they_build():
    with pytest.raises(tdp.DtypeError, match="uint8 codes, which it reads as int8"):
        tdp.legalize(quantized(PAIR, z=np.uint8(0)), "tensorrt")

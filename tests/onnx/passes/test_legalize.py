import onnx
import onnx_ir as ir
import pytest
from listings import check_pass, onnx_listing, parse

from torch_dtype_passes import DtypeError
from torch_dtype_passes.onnx.graph.nodes import DataType
from torch_dtype_passes.onnx.graph.signatures import signature_of
from torch_dtype_passes.onnx.legalization.backend import Backend
from torch_dtype_passes.onnx.passes.legalize import Legalize
from torch_dtype_passes.onnx.passes.remove_redundant_casts import RemoveRedundantCasts
from torch_dtype_passes.onnx.passes.settle_dtypes import SettleDtypes
from torch_dtype_passes.targets.onnxruntime_cpu.backend import OnnxruntimeCpu

NO_BFLOAT16 = Backend(20, unsupported_dtypes={DataType.BFLOAT16})


def legalized(backend, text):
    """Without the casts left unused. Also checks that the backend runs every op."""
    model = parse(text)
    assert Legalize(backend)(model).modified
    RemoveRedundantCasts()(model)
    for node in model.graph:
        signature = signature_of(node, backend.opset)
        assert backend.runs(node, signature, signature.binding(node))
    assert not Legalize(backend)(model).modified
    return [line.removesuffix("  # target") for line in onnx_listing(model.graph)]


def test_an_op_that_runs_is_left_alone():
    model = parse("g (bfloat16[2] x) => (bfloat16[2] y) { y = Add(x, x) }")
    check_pass(Legalize(Backend(20)), model, "%0 bfloat16 = Add(x, x)\nreturn %0")


def test_an_op_that_the_schema_lacks_is_widened():
    model = parse("g (bfloat16[2] x) => (bfloat16[2] y) { y = Cos(x) }")
    check_pass(
        Legalize(Backend(20)),
        model,
        """
        %0 float32 = Cast(x)  # target
        %1 float32 = Cos(%0)
        %2 bfloat16 = Cast(%1)  # target
        return %2""",
    )


def test_neighbours_share_a_region_but_a_step_reads_the_rounded_value():
    text = "g (bfloat16[2] x) => (bfloat16[2] y) { a = Exp(x) b = Mul(a, a) y = Floor(b) }"
    assert legalized(NO_BFLOAT16, text) == [
        "%0 float32 = Cast(x)",
        "%1 float32 = Exp(%0)",
        "%2 float32 = Mul(%1, %1)",
        "%3 bfloat16 = Cast(%2)",
        "%4 float32 = Cast(%3)",
        "%5 float32 = Floor(%4)",
        "%6 bfloat16 = Cast(%5)",
        "return %6",
    ]


def test_integers_wrap_between_ops():
    text = "g (int8[2] n) => (int8[2] y) { a = Mul(n, n) y = Div(a, n) }"
    listing = legalized(Backend(20, unsupported_dtypes={DataType.INT8}), text)
    assert listing[1:5] == [
        "%1 int16 = Mul(%0, %0)",
        "%2 int8 = Cast(%1)",
        "%3 int16 = Cast(%2)",
        "%4 int16 = Div(%3, %0)",
    ]


def test_an_identity_stands_in_where_no_dtype_is_wide_enough():
    backend = Backend(20, op_dtypes={"Relu": {DataType.FLOAT}})
    text = "g (int64[2] n) => (int64[2] y) { y = Relu(n) }"
    assert legalized(backend, text) == ["%0 int64 = Max(n, 0)", "return %0"]


def test_narrowing_needs_the_opt_in():
    text, only = "g (double[2] x) => (double[2] y) { y = Erf(x) }", {"Erf": {DataType.FLOAT}}
    with pytest.raises(DtypeError, match=r"Erf in float64.*allow_narrowing"):
        Legalize(Backend(20, op_dtypes=only))(parse(text))
    narrowing = Backend(20, op_dtypes=only, allow_narrowing=True)
    assert legalized(narrowing, text)[1] == "%1 float32 = Erf(%0)"


def test_a_workaround_reaches_only_its_own_backend():
    text = "g (int32[2] n) => (int32[1] y) { y = ReduceSum(n) }"
    assert not Legalize(Backend(20))(parse(text)).modified
    assert legalized(OnnxruntimeCpu(20), text)[1] == "%1 int64 = ReduceSum(%0)"


def test_bfloat16_is_float32_while_it_is_in_a_sequence():
    body = "parts = SplitToSequence(x) y = ConcatFromSequence<axis=1>(parts)"
    model = parse(f"g (bfloat16[2, 3] x) => (bfloat16[1, 6] y) {{ {body} }}")
    SettleDtypes()(model)
    assert Legalize(Backend(20))(model).modified
    assert [node.op_type for node in model.graph][::3] == ["Cast", "Cast"]
    onnx.checker.check_model(ir.to_proto(model), full_check=True)

import pytest
from listings import onnx_listing, parse
from onnxscript.rewriter.rules import common

from torch_dtype_passes.onnx.optimizer import Optimize


def optimized(text):
    model = parse(text)
    before, modified = onnx_listing(model.graph), Optimize()(model).modified
    assert modified or onnx_listing(model.graph) == before
    assert not Optimize()(model).modified
    return onnx_listing(model.graph)


def with_number(op, number):
    return optimized(f"""g (float[2] x) => (float[2] y) <float number = {{{number}}}> {{
        a = {op}(x, number)
        y = Sin(a) }}""")


@pytest.mark.parametrize(("op", "number"), [("Add", 0), ("Sub", 0), ("Mul", 1), ("Div", 1)])
def test_exactly_neutral_arithmetic_goes(op, number):
    assert with_number(op, number) == ["%0 float32 = Sin(x)", "return %0"]


@pytest.mark.parametrize(("op", "number"), [("Add", 1e-9), ("Mul", 1.000001)])
def test_nearly_neutral_arithmetic_stays(op, number):
    assert with_number(op, number)[0].startswith(f"%0 float32 = {op}(x, ")


@pytest.mark.parametrize(("dtype", "is_folded"), [("float", True), ("float16", False)])
def test_a_constant_sum_is_folded_unless_it_is_half(dtype, is_folded):
    listing = optimized(f"""g ({dtype}[1] x) => ({dtype}[1] y) <{dtype}[2] w = {{1, 2}}> {{
        total = ReduceSum(w)
        y = Mul(x, total) }}""")
    assert any("ReduceSum" in line for line in listing) != is_folded


@pytest.mark.parametrize(("op", "is_removed"), [("Add", False), ("Sub", True)])
def test_adding_zero_stays_where_the_sign_of_a_zero_matters(op, is_removed):
    listing = optimized(f"""g (float[2] x) => (float[2] y) <float zero = {{0}}> {{
        a = {op}(x, zero)
        b = Neg(a)
        y = Reciprocal(b) }}""")
    assert listing[0] == ("%0 float32 = Neg(x)" if is_removed else "%0 float32 = Add(x, 0)")


def test_a_renamed_onnxscript_rule_is_a_clear_error(monkeypatch):
    monkeypatch.delattr(common, "transpose_transpose_rule")
    with pytest.raises(ImportError, match=r"transpose_transpose_rule, which onnxscript .*Install"):
        optimized("g (float[2] x) => (float[2] y) { y = Sin(x) }")

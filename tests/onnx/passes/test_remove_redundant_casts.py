import onnx_ir as ir
import pytest
from helpers import KEY
from listings import check_pass, parse

from torch_dtype_passes.onnx.passes.remove_redundant_casts import RemoveRedundantCasts

FLOAT, INT64, FLOAT16 = 1, 7, 10


def two_casts(source, first, second, result):
    return parse(f"""g ({source}[2] x) => ({result}[2] y) {{
        a = Cast<to = {first}>(x)
        b = Cast<to = {second}>(a)
        y = Sin(b) }}""")


def test_a_lossless_round_trip_goes():
    model = two_casts("float16", FLOAT, FLOAT16, "float16")
    check_pass(RemoveRedundantCasts(), model, "%0 float16 = Sin(x)\nreturn %0")


def test_a_lossless_step_is_skipped():
    check_pass(
        RemoveRedundantCasts(),
        two_casts("bool", INT64, FLOAT, "float"),
        """
        %0 float32 = Cast(x)
        %1 float32 = Sin(%0)
        return %1""",
    )


def test_a_double_rounding_stays():
    check_pass(
        RemoveRedundantCasts(),
        two_casts("double", FLOAT, FLOAT16, "float16"),
        """
        %0 float32 = Cast(x)
        %1 float16 = Cast(%0)
        %2 float16 = Sin(%1)
        return %2""",
    )


def test_duplicates_merge_and_the_models_reason_wins():
    model = parse(
        "g (float16[2] x) => (float[2] y) { a = Cast<to = 1>(x) b = Cast<to = 1>(x) y = Add(a, b) }"
    )
    model.graph[0].metadata_props[KEY], model.graph[1].metadata_props[KEY] = "target", "model"
    check_pass(
        RemoveRedundantCasts(),
        model,
        """
        %0 float32 = Cast(x)  # model
        %1 float32 = Add(%0, %0)
        return %1""",
    )


def test_a_number_is_converted_and_an_output_stays_apart_from_an_input():
    model = parse("""g (float16[2] x) => (float16[2] y, float16[2] z) {
        number = Constant<value = float {0.1}>()
        half = Cast<to = 10>(number)
        y = Mul(x, half)
        z = Cast<to = 10>(x) }""")
    check_pass(
        RemoveRedundantCasts(),
        model,
        """
        %0 float16 = Mul(x, 0.09997558594)
        %1 float16 = Identity(x)
        return %0, %1""",
    )


def test_it_needs_settled_dtypes():
    model = two_casts("float16", FLOAT, FLOAT16, "float16")
    model.graph[0].outputs[0].type = None
    with pytest.raises(ir.passes.PreconditionError, match="not settled"):
        RemoveRedundantCasts()(model)

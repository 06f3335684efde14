from listings import check_pass, parse

from torch_dtype_passes.onnx.passes.settle_dtypes import SettleDtypes


def test_a_float32_number_gives_way_to_a_half_value():
    model = parse("""g (float16[2] x) => (float16[2] y) {
        half = Constant<value_float = 0.5>()
        y = Mul(half, x) }""")
    check_pass(
        SettleDtypes(),
        model,
        """
        %0 float16 = Cast(0.5)  # lowering
        %1 float16 = Mul(%0, x)
        return %1""",
    )


def test_two_values_promote_and_the_result_gets_its_declared_dtype():
    model = parse("g (float16[2] a, float[2] b) => (float16[2] y) { y = Add(a, b) }")
    check_pass(
        SettleDtypes(),
        model,
        """
        %0 float32 = Cast(a)  # lowering
        %1 float32 = Add(%0, b)
        %2 float16 = Cast(%1)  # lowering
        return %2""",
    )


def test_cast_like_becomes_cast():
    model = parse("g (int64[2] n, double[1] like) => (double[2] y) { y = CastLike(n, like) }")
    check_pass(SettleDtypes(), model, "%0 float64 = Cast(n)\nreturn %0")


def test_values_without_a_dtype_get_one():
    model = parse("g (float[2] x) => (bool[2] y) { s = Sin(x) n = IsNaN(s) y = Not(n) }")
    model.graph[0].outputs[0].type = model.graph[1].outputs[0].type = None
    check_pass(
        SettleDtypes(),
        model,
        """
        %0 float32 = Sin(x)
        %1 bool = IsNaN(%0)
        %2 bool = Not(%1)
        return %2""",
    )

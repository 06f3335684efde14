"""The passes that make a translated graph valid, and the one that checks it."""

import pytest
from listings import check_pass, parse

from torch_dtype_passes import DtypeError
from torch_dtype_passes.onnx.passes.check_validity import CheckValidity
from torch_dtype_passes.onnx.passes.mend_attributes import MendAttributes


def mended(text, result):
    model = parse(text)
    check_pass(MendAttributes(), model, f"%0 {result}\nreturn %0")
    return {name: attribute.value for name, attribute in model.graph[0].attributes.items()}


def test_a_cast_to_float8_e5m2_does_not_saturate():
    text = "g (float[2] x) => (float8e5m2[2] y) { y = Cast<to = 19>(x) }"
    assert mended(text, "float8_e5m2 = Cast(x)")["saturate"] == 0


def test_noise_names_its_dtype():
    text = "g (float16[2] x) => (float16[2] y) { y = RandomNormalLike(x) }"
    assert mended(text, "float16 = RandomNormalLike(x)") == {"dtype": 10}


def test_a_filler_gets_one_dimension():
    text = "g (int64[1] n) => (float[N] y) { y = ConstantOfShape<value = float {2}>(n) }"
    assert mended(text, "float32 = ConstantOfShape(n)")["value"].shape == [1]


def test_a_pool_drops_a_window_that_starts_in_the_padding():
    text = """g (float[1, 1, 5, 6] x) => (float[1, 1, 3, 4] y) {
        y = MaxPool<kernel_shape = [2, 3], strides = [2, 2], pads = [1, 1, 1, 1],
                    ceil_mode = 1>(x) }"""
    assert list(mended(text, "float32 = MaxPool(x)")["pads"]) == [1, 1, 0, 1]


@pytest.mark.parametrize(
    "body", ["y = Add(x, n)", "y = Transpose(x)", "y = Gelu(x, x)", "y = Neg<alpha = 1.0>(x)"]
)
def test_an_invalid_graph_is_refused(body):
    model = parse(f"g (float[2, 3] x, int64[3] n) => (float[2, 3] y) {{ [culprit] {body} }}")
    with pytest.raises(DtypeError, match="invalid"):
        CheckValidity()(model)


def test_large_weights_and_a_runtimes_own_ops_pass():
    weight = f"<float[100] w = {{{', '.join(['1'] * 100)}}}>"
    model = parse(f"g (float[100] x) => (float[100] y) {weight} {{ a = Mul(x, w) y = Odd(a) }}")
    assert not CheckValidity()(model).modified
    assert model.graph.initializers["w"].const_value.size == 100

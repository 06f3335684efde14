import pytest
import torch
from listings import check_pass, parse

from torch_dtype_passes import DtypeError
from torch_dtype_passes.onnx.passes.replace_dtypes import ReplaceDtypes
from torch_dtype_passes.runtime.strict_runner import StrictRunner
from torch_dtype_passes.targets.tensorrt.backend import TensorRt


def through(code):
    body = f"a = Cast<to={code}>(x) y = Cast<to=6>(a)"
    return parse(f"g (int32[3] x) => (int32[3] y) {{ {body} }}")


@pytest.mark.parametrize(("code", "dtype"), [(5, torch.int16), (2, torch.uint8)])
def test_a_stand_in_wraps_like_the_dtype_that_it_replaces(code, dtype):
    model, x = through(code), torch.tensor([70_000, -40_000, 5], dtype=torch.int32)
    assert ReplaceDtypes(TensorRt(20))(model).modified
    assert code not in {value.dtype for node in model.graph for value in node.outputs}
    assert torch.equal(StrictRunner(model)(x)[0], x.to(dtype).int())


def test_float64_that_every_reader_rounds_needs_no_opt_in():
    model = parse("g (int32[1] x) => (float16[1] y) { a = Cast<to=11>(x) y = Cast<to=10>(a) }")
    expected = """
        %0 float32 = Cast(x)  # target
        %1 float16 = Cast(%0)  # target
        return %1
    """
    check_pass(ReplaceDtypes(TensorRt(20)), model, expected)


def test_float64_whose_digits_are_read_needs_it():
    with pytest.raises(DtypeError, match=r"float64.*allow_narrowing"):
        ReplaceDtypes(TensorRt(20))(through(11))
    assert ReplaceDtypes(TensorRt(20, allow_narrowing=True))(through(11)).modified


def test_a_graph_of_dtypes_that_it_has_is_left_alone():
    assert not ReplaceDtypes(TensorRt(20))(through(7)).modified

import pytest
from listings import check_pass, parse

from torch_dtype_passes import DtypeError
from torch_dtype_passes.onnx.passes.convert_opset import ConvertOpset
from torch_dtype_passes.onnx.passes.declare_versions import DeclareVersions
from torch_dtype_passes.onnx.passes.label_casts import LabelCasts
from torch_dtype_passes.onnx.pipeline import Repeat, run_pipeline

GRAPH = "g (float[2] x) => (float16[2] y) { y = Cast<to = 10>(x) }"


def test_a_cast_without_a_reason_gets_one():
    check_pass(LabelCasts(), parse(GRAPH), "%0 float16 = Cast(x)  # lowering\nreturn %0")


def test_the_ir_version_rises_to_one_that_has_the_opset():
    check_pass(DeclareVersions(), model := parse(GRAPH, 23), "%0 float16 = Cast(x)\nreturn %0")
    assert model.ir_version == 11


def test_converting_the_opset_keeps_the_notes():
    LabelCasts()(model := parse(GRAPH))
    check_pass(ConvertOpset(17), model, "%0 float16 = Cast(x)  # lowering\nreturn %0")
    assert model.opset_imports[""] == 17


def test_a_pipeline_lets_the_error_of_a_repeated_pass_through():
    def refuse(model):
        raise DtypeError("the cause")

    with pytest.raises(DtypeError, match=r"^the cause$"):
        run_pipeline([Repeat(LabelCasts(), refuse)], parse(GRAPH))

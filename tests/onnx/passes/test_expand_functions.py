import onnx
import onnx_ir as ir
from helpers import KEY
from listings import onnx_listing, parse

from torch_dtype_passes.onnx.legalization.backend import Backend
from torch_dtype_passes.onnx.passes.expand_functions import ExpandFunctions
from torch_dtype_passes.onnx.passes.settle_dtypes import SettleDtypes


class LacksEverything(Backend):
    def lacks(self, signature):
        return True


def expanded(text):
    model = parse(text)
    assert ExpandFunctions(LacksEverything(20))(model).modified
    SettleDtypes()(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert not model.functions
    return model


def test_an_op_becomes_its_definition():
    assert onnx_listing(expanded("g (float[2] x) => (float[2] y) { y = Mish(x) }").graph)[-3:] == [
        "%1 float32 = Tanh(%0)",
        "%2 float32 = Mul(x, %1)",
        "return %2",
    ]


def test_a_default_attribute_is_filled_in_and_new_casts_are_the_targets():
    model = expanded("g (float16[2] x) => (float16[2] y) { y = LeakyRelu(x) }")
    assert "Cast(0.00999" in " ".join(onnx_listing(model.graph))
    reasons = {n.metadata_props.get(KEY) for n in model.graph if n.op_type.startswith("Cast")}
    assert reasons <= {"target"}


def test_an_op_that_the_target_has_or_that_has_no_definition_stays():
    mish, sin = (
        parse(f"g (float[2] x) => (float[2] y) {{ y = {op}(x) }}") for op in ("Mish", "Sin")
    )
    assert not ExpandFunctions(Backend(20))(mish).modified
    assert not ExpandFunctions(LacksEverything(20))(sin).modified

import numpy as np
import onnx_ir as ir
import pytest
from helpers import on_onnxruntime, parse_graph

from torch_dtype_passes.onnx.passes.make_names_unique import MakeNamesUnique
from torch_dtype_passes.onnx.passes.stop_at_guards import StopAtGuards


@pytest.mark.parametrize("body", ["y = Relu(x)", "s = Shape(x) y = ConstantOfShape(s)"])
def test_it_passes_a_tensor_through_or_stops_even_an_empty_one(body):
    text = f"""g (float[N,2] x) => (float[N,2] y, bool holds) {{
        n = Size(x) holds = Greater(n, two) {body} }}"""
    model = ir.from_proto(parse_graph(text, two=np.int64(2)))
    assert StopAtGuards(["the message"])(model).modified
    proto = ir.to_proto(MakeNamesUnique()(model).model)
    assert [y.shape for y in on_onnxruntime(proto, x=np.ones((3, 2), "f"))] == [(3, 2)]
    for count in (0, 1):
        with pytest.raises(Exception, match="the message"):
            on_onnxruntime(proto, x=np.ones((count, 2), "f"))


def test_a_graph_without_guards_stays():
    model = ir.from_proto(parse_graph("g (float[N] x) => (float[N] y) { y = Relu(x) }"))
    assert not StopAtGuards([])(model).modified

"""Asking the installed onnxruntime what it can run, by loading a model of one node.

Its kernel registry would not do. That leaves out the ops that it runs by inlining their function
body, and reading it ends the process if onnxruntime-gpu finds no CUDA libraries.
"""

import functools

import onnx
import onnx_ir as ir

from ...onnx.graph.nodes import DataType
from ...onnx.graph.signatures import Binding, Signature
from ...onnx.legalization.widening import name_result_dtype
from .session import new_session, require_onnxruntime


def loads(node: ir.Node, signature: Signature, binding: Binding, opset: int) -> bool:
    # A function body may depend on shapes. Any other op is the same for all, and so is asked once.
    has_shapes = signature.schema.has_context_dependent_function  # type: ignore[attr-defined]
    inputs = {
        index: ir.Value(
            name=f"x{index}",
            type=ir.TensorType(binding[name]) if name in binding else value.type,
            shape=value.shape if has_shapes else None,
        )
        for index, value, name in signature.typed_inputs(node)
    }
    operands = [inputs.get(index) for index in range(len(node.inputs))]
    probe = ir.Node(
        "",
        node.op_type,
        operands,
        node.attributes.values(),
        num_outputs=len(node.outputs),
        version=opset,
    )
    if dtype := binding.get(signature.outputs[0]):
        name_result_dtype(probe, dtype)
    return _loads(_serialized(probe, opset))


def has_opset(opset: int) -> bool:
    x = ir.Value(name="x", type=ir.TensorType(DataType.FLOAT))
    return _loads(_serialized(ir.node("Neg", [x]), opset))


def _serialized(node: ir.Node, opset: int) -> bytes:
    inputs = [value for value in node.inputs if value is not None]
    graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports={"": opset}, name="probe")
    ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)], True)
    return ir.to_proto(ir.Model(graph, ir_version=max(ir_version, 10))).SerializeToString()


@functools.lru_cache(maxsize=4096)
def _loads(model: bytes) -> bool:
    require_onnxruntime("Asking what it can run")
    try:
        new_session(model, threads=1)
    except Exception:  # onnxruntime's errors share no other base class.
        return False
    return True

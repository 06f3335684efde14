"""Brings what other tools write, and runtimes load, into the one form that the passes know."""

import contextlib
import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ..graph.builder import Builder
from ..graph.metadata import every_node
from ..graph.nodes import DataType, constant_to_weight, every_graph, is_op, opset_of, values_in
from ..passes.check_validity import find_invalid
from .maps import hides_maps, infer_shapes_beside_maps
from .weights import follow_links_into_a_cache, without_large_weights

_GraphProto = onnx.GraphProto | onnx.FunctionProto
# Runtimes import these domains for a graph that uses them and forgot to.
_IMPLIED_OPSETS = {"com.microsoft": 1, "com.microsoft.nchwc": 1, "ai.onnx.ml": 3}


def has_sparse_tensors(graph: _GraphProto) -> bool:
    return bool(getattr(graph, "sparse_initializer", ())) or any(
        attribute.name == "sparse_value" for node in graph.node for attribute in node.attribute
    )


def make_dense(graph: _GraphProto) -> None:
    if isinstance(graph, onnx.GraphProto):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(math.prod(sparse.dims), values.dtype)
    dense[places if places.ndim < 2 else np.ravel_multi_index(places.T, sparse.dims)] = values
    return onnx.numpy_helper.from_array(dense.reshape(sparse.dims), sparse.values.name)


def tidied_copy(model: ir.Model) -> ir.Model:
    """Returns a normalized copy, or the model itself if it is too broken to be copied."""
    with contextlib.suppress(RuntimeError):
        return tidy(model.clone())
    # Only a sorted graph can be copied, and the user's keeps its order.
    orders = {graph: list(graph) for graph in every_graph(model)}
    try:
        _sort(model)
        with contextlib.suppress(RuntimeError):
            return tidy(model.clone())
        return model
    finally:
        for graph, nodes in orders.items():
            graph.extend(nodes)


def tidy(model: ir.Model) -> ir.Model:
    """Normalizes the model in place.

    What is truly invalid stays, for the check that names its node.
    """
    _name_the_domains(model)
    _sort(model)
    follow_links_into_a_cache(model)
    for value in values_in(model):  # Paddle and others store a dynamic axis as -1.
        if value.shape is not None and any(map(_is_negative, value.shape)):
            value.shape = ir.Shape([None if _is_negative(size) else size for size in value.shape])
    for node in every_node(model):
        while node.inputs and node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)
    if model.ir_version < 4:  # It had to list each weight as an input, which none can be given.
        for graph in every_graph(model):
            for value in [value for value in graph.inputs if value.is_initializer()]:
                graph.inputs.remove(value)
        model.ir_version = 4
    store_constants_as_the_opset_can(model)
    if transforms := [node for node in model.graph.all_nodes() if is_op(node, "STFT")]:
        infer_shapes(model)
        for stft in transforms:
            _add_last_axis(stft)
    culprit, _ = find_invalid(model) or (None, "")
    # ONNX miscounts the windows of a pool in ceil mode, so there the stored shape is the right one.
    if culprit is not None and not culprit.attributes.get_int("ceil_mode"):
        _forget_stale_shapes(model)
    return model


def _is_negative(size: int | ir.SymbolicDim) -> bool:
    return isinstance(size, int) and size < 0


def infer_shapes(model: ir.Model) -> None:
    """Fills in those that it did not store, as far as ONNX can tell them."""
    with without_large_weights(model):
        if hides_maps(model):
            infer_shapes_beside_maps(model)
        else:
            ShapeInferencePass(check_type=False, strict_mode=False)(model)


def _add_last_axis(stft: ir.Node) -> None:
    """Runtimes take a real signal without the axis of length 1 that ONNX asks for."""
    signal = stft.inputs[0] if stft.inputs else None
    if signal is not None and len(signal.shape or ()) == 2:
        column = Builder(stft, DataType.INT64)("Unsqueeze", signal, [-1])
        column.type = signal.type
        stft.replace_input_with(0, column)


def _name_the_domains(model: ir.Model) -> None:
    for imports in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
        if "ai.onnx" in imports:
            imports.setdefault("", imports.pop("ai.onnx"))
    for domain in _IMPLIED_OPSETS.keys() & {node.domain for node in every_node(model)}:
        model.opset_imports.setdefault(domain, _IMPLIED_OPSETS[domain])


def _sort(model: ir.Model) -> None:
    with contextlib.suppress(ValueError):  # A cycle.
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            graph.sort()


def store_constants_as_the_opset_can(model: ir.Model) -> None:
    """Turns Constants into initializers where the opset needs it.

    Before opset 9 a Constant may only be a float.
    """
    for node in list(model.graph.all_nodes()) if opset_of(model) < 9 else ():
        tensor = node.attributes.get_tensor("value") if is_op(node, "Constant") else None
        is_float = tensor is None or tensor.dtype.is_floating_point()
        if not is_float and not node.outputs[0].is_graph_output():
            constant_to_weight(node)


def _forget_stale_shapes(model: ir.Model) -> None:
    """Drops stored shapes that the ops contradict.

    A tool that changes an input's shape often leaves the others, and runtimes go by the ops.
    """
    stored = {value: value.shape for node in model.graph.all_nodes() for value in node.outputs}
    inner = [value for value in stored if value not in model.graph.outputs]
    for values in (inner, stored):
        for value in values:
            value.shape = None
        if find_invalid(model) is None:
            return
    for value, shape in stored.items():
        value.shape = shape

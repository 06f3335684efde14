"""Small reads and edits on onnx-ir graphs."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from ...formats.keys import REASON_KEY, Reason
from ...rules import lattice

DataType = ir.DataType
ONNX_HALVES = frozenset({DataType.FLOAT16, DataType.BFLOAT16})


def _torch_dtypes() -> Iterator[tuple[DataType, torch.dtype]]:
    yield DataType.FLOAT4E2M1, torch.float4_e2m1fn_x2  # Not in onnx-ir's map, as torch packs it.
    for dtype in DataType:
        with contextlib.suppress(TypeError):
            yield dtype, to_torch_dtype(dtype)


TO_ONNX: Mapping[torch.dtype, DataType] = {dtype: onnx for onnx, dtype in _torch_dtypes()}
TO_TORCH: Mapping[DataType | None, torch.dtype] = {onnx: dtype for dtype, onnx in TO_ONNX.items()}

# What ops mean, whichever backend runs them.
MOVES_VALUES = frozenset(
    """Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity
    Reshape Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze""".split()
)
PICKS_VALUES = MOVES_VALUES | set(
    """Clip Max MaxPool Min Pad ReduceMax ReduceMin Relu TopK Trilu Unique Where""".split()
)
# The last bit of an operand can change these results entirely.
STEP_FUNCTIONS = frozenset(
    """ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual IsInf Less LessOrEqual Mod
    NonZero QuantizeLinear Round Sign TopK Unique""".split()
)
READS_SHAPE = frozenset({"Shape", "Size"})
# In the meta of a node that has no kernel: a function from its operands to a list of its results.
PYTHON_KERNEL = "python_kernel"


def tensor_view(array: np.ndarray) -> torch.Tensor:
    """Returns a tensor that shares the array's memory, and is only to be read."""
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.from_numpy(array)


def is_lossless_in_onnx(source: DataType | None, target: DataType | None) -> bool:
    known = source in TO_TORCH and target in TO_TORCH
    return known and lattice.is_lossless(TO_TORCH[source], TO_TORCH[target])


def onnx_dtype_name(dtype: DataType | None) -> str:
    if dtype in TO_TORCH:
        return lattice.dtype_name(TO_TORCH[dtype])
    return "unknown" if dtype is None else dtype.name.lower()


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 18)


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def is_kernel(node: ir.Node, *op_types: str) -> bool:
    """Like `is_op`, but a contrib op of that name counts too."""
    return node.domain in ("", "com.microsoft") and node.op_type in op_types


def bodies(node: ir.Node) -> list[ir.Graph]:
    """Returns the subgraphs of a control flow node."""
    graphs = (a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)
    return [graph for graph in graphs if graph is not None]


def every_graph(model: ir.Model) -> Iterator[ir.Graph]:
    """Yields the model's graph and subgraphs, and those of its functions."""
    yield from model.graphs()
    for function in model.functions.values():
        yield from (function.graph, *function.subgraphs())


def values_in(model: ir.Model) -> Iterator[ir.Value]:
    """Yields each input, weight and result of its graph and subgraphs."""
    for graph in model.graphs():
        yield from dict.fromkeys((*graph.inputs, *graph.initializers.values()))
        yield from (value for node in graph for value in node.outputs)


def is_sequence_op(node: ir.Node) -> bool:
    return not node.domain and "Sequence" in node.op_type and node.op_type != "ReverseSequence"


def values_read(node: ir.Node) -> Iterator[ir.Value]:
    """Yields the node's operands, and what its subgraphs take from outer graphs."""
    yield from (value for value in node.inputs if value is not None)
    for body in bodies(node):
        inner = (value for child in body for value in values_read(child))
        yield from (value for value in (*inner, *body.outputs) if value.graph is not body)


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def drop_unused_outputs(node: ir.Node, required: int = 1) -> None:
    """Removes the trailing optional outputs that nothing reads."""
    while len(node.outputs) > required and not is_used(node.outputs[-1]):
        node.resize_outputs(len(node.outputs) - 1)


def set_dtype(value: ir.Value, dtype: DataType) -> None:
    # Values share type objects, so assigning `value.dtype` would change others too.
    tensor = ir.TensorType(dtype)
    value.type = ir.SequenceType(tensor) if isinstance(value.type, ir.SequenceType) else tensor


def constant_of(value: ir.Value) -> Any:
    """Returns the tensor of an initializer or a Constant node, or None."""
    if (node := value.producer()) and is_op(node, "Constant") and "value" in node.attributes:
        return node.attributes["value"].value  # onnx-ir would rename it, in the user's proto too.
    return None if value.is_graph_input() else ir.convenience.get_const_tensor(value)


def is_weight(value: ir.Value) -> bool:
    """Whether a value is stored data of the model, as opposed to a number in its code."""
    if not value.is_initializer() or value.const_value is None:
        return False
    return value.const_value.size > 1 or "pkg.torch.onnx.original_node_name" in value.metadata_props


def new_node(
    op_type: str,
    inputs: Sequence[ir.Value | None],
    like: ir.Node,
    dtype: DataType,
    **attributes: Any,
) -> ir.Node:
    """Returns a node with one output, attributed to the same source as ``like``.

    Not yet in a graph.
    """
    node = ir.node(op_type, inputs, attributes, metadata_props=dict(like.metadata_props))
    node.metadata_props.pop(REASON_KEY, None)
    node.version = None if like.domain else like.version
    node.outputs[0].type = ir.TensorType(dtype)
    return node


def insert_before(anchor: ir.Node, node: ir.Node) -> ir.Value:
    anchor.prepend(node)
    return node.outputs[0]


def new_constant(array: np.ndarray, before: ir.Node) -> ir.Value:
    tensor = ir.tensor(array)
    value = insert_before(before, new_node("Constant", [], before, tensor.dtype, value=tensor))
    value.shape = ir.Shape(array.shape)
    return value


def renamable(tensor: Any) -> ir.TensorProtocol:
    """Wraps a tensor, which would take its value's name though it may lie in the user's proto."""
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()))


def constant_to_weight(node: ir.Node) -> None:
    (result,), graph, tensor = node.outputs, node.graph, node.attributes["value"].as_tensor()
    assert graph is not None
    graph.register_initializer(weight := ir.val(result.name, const_value=renamable(tensor)))
    result.replace_all_uses_with(weight)
    graph.remove(node)


def new_cast(value: ir.Value, dtype: DataType, reason: Reason, serves: ir.Node) -> ir.Node:
    cast = new_node("Cast", [value], serves, dtype, to=int(dtype))
    cast.metadata_props[REASON_KEY] = reason
    cast.outputs[0].shape = value.shape
    if dtype == DataType.FLOAT8E5M2:  # Its infinities must come back as they were.
        cast.attributes["saturate"] = ir.AttrInt64("saturate", 0)
    return cast


def cast_before(node: ir.Node, value: ir.Value, dtype: DataType, reason: Reason) -> ir.Value:
    return insert_before(node, new_cast(value, dtype, reason, node))


def cast_result(value: ir.Value, computed: DataType, reason: Reason) -> ir.Value:
    """Makes ``value`` a ``computed`` tensor. Its users get a cast back, which takes its name."""
    producer = value.producer()
    assert producer is not None and value.dtype is not None
    result = follow_with(
        value, new_cast(value, value.dtype, reason, producer), onnx_dtype_name(computed)
    )
    set_dtype(value, computed)
    return result


def follow_with(value: ir.Value, node: ir.Node, suffix: str) -> ir.Value:
    """Inserts ``node``, which reads ``value`` and takes over its users and its name."""
    producer, result, position = value.producer(), node.outputs[0], node.inputs.index(value)
    assert producer is not None
    producer.append(node)
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    node.replace_input_with(position, value)
    result.metadata_props.update(value.metadata_props)
    result.name, value.name = value.name, f"{value.name}_{suffix}"
    return result


def remove_unused_nodes(model: ir.Model) -> bool:
    """Removes the nodes and initializers that nothing reads. Returns whether there were any.

    onnx-ir's pass also drops unused outputs, which turns a training batch norm into inference.
    """
    removed = False
    for graph in reversed(list(model.graphs())):
        for node in reversed(graph):
            if not any(map(is_used, node.outputs)):
                graph.remove(node, safe=True)
                removed = True
        for name, value in list(graph.initializers.items()):
            if not is_used(value) and not value.is_graph_input():
                del graph.initializers[name]
                removed = True
    return removed


def require_typed_casts(model: ir.Model) -> None:
    """Raises unless `SettleDtypes` has run, which every pass that goes by dtypes needs."""
    for node in model.graph.all_nodes():
        if is_op(node, "Cast") and node.outputs[0].dtype != node.attributes.get_int("to"):
            raise ir.passes.PreconditionError(
                f"The dtype of {node.outputs[0].name} is not settled."
            )


def converted_number(value: ir.Value, dtype: DataType | None) -> np.ndarray | None:
    """Converts a constant of one element as eager does. Returns None for any other value."""
    tensor = constant_of(value)
    if tensor is None or tensor.size != 1 or is_weight(value) or dtype is None:
        return None
    if not {TO_TORCH.get(tensor.dtype), TO_TORCH.get(dtype)} <= lattice.FLOATS | lattice.INTEGRAL:
        return None
    number = tensor.numpy().item()
    is_cut = tensor.dtype.is_floating_point() and dtype.is_integer()
    if is_cut and not dtype.min <= number <= dtype.max:
        return None  # Each backend has its own answer.
    if not np.isfinite(number) and not dtype.is_floating_point():
        return None
    converted = lattice.convert_number(number, TO_TORCH[dtype])
    return np.full(tensor.shape.numpy(), converted, dtype.numpy())


def made_by(value: ir.Value, op_type: str) -> ir.Node | None:
    """Returns the value's producer behind any casts, if it is that op."""
    producer = value.producer()
    if producer and is_op(producer, "Cast", "Identity"):
        return made_by(operand(producer), op_type)
    return producer if is_op(producer, op_type) else None


def number_in(value: ir.Value | None) -> float | None:
    """Returns the number of a constant that has one element."""
    tensor = None if value is None else constant_of(value)
    if tensor is None or tensor.size != 1 or tensor.dtype == DataType.STRING:
        return None
    return float(tensor.numpy().item())


def integers_in(value: ir.Value | None) -> list[int] | None:
    """Returns the elements of a constant list, such as axes, even before it is folded."""
    while value and (source := value.producer()) and is_op(source, "Cast", "Reshape", "Unsqueeze"):
        value = source.inputs[0]
    tensor = None if value is None else constant_of(value)
    if tensor is None or not tensor.dtype.is_integer():
        return None
    return [int(number) for number in tensor.numpy().ravel()]


def only_reader(value: ir.Value) -> ir.Node | None:
    """Returns the one node that reads the value's numbers, if nothing else does."""
    readers = [node for node in value.consumers() if not is_op(node, *READS_SHAPE)]
    is_alone = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if is_alone and readers[0].graph is value.graph else None

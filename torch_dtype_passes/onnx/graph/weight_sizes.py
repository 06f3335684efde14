"""How much room a model's weights take, in its file and in a runtime's memory."""

from collections.abc import Iterator

import onnx_ir as ir

from ..files.weights import LARGEST_SMALL_WEIGHT, without_large_weights
from .nodes import READS_SHAPE, DataType, constant_of, is_op, values_in


def weight_bytes(model: ir.Model) -> tuple[int, int]:
    """Returns the bytes as stored, and once a runtime has folded the weights' casts on loading."""
    stored = loaded = 0
    for value, tensor in stored_tensors(model):
        stored += tensor.nbytes
        loaded += int(tensor.size * sum(dtype.itemsize for dtype in _dtypes_read(value)))
    return stored, loaded


def file_bytes(model: ir.Model) -> int:
    """Returns about what the model takes when it is saved, without reading a weight."""
    with without_large_weights(model):
        graph = ir.to_proto(model).ByteSize()
    return graph + sum(t.nbytes for _, t in stored_tensors(model) if t.size > LARGEST_SMALL_WEIGHT)


def quantized_bytes(model: ir.Model) -> int:
    numbers = (tensor for _, tensor in stored_tensors(model) if tensor.dtype != DataType.BOOL)
    return sum(tensor.nbytes for tensor in numbers if tensor.dtype.bitwidth <= 8)


def stored_tensors(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Yields the initializers, and the tensors that Constant nodes hold."""
    for value in values_in(model):
        tensor = value.const_value if value.is_initializer() else constant_of(value)
        if tensor is None or tensor.dtype == DataType.STRING:
            continue
        if value.is_initializer() or tensor.size > 1:
            yield value, tensor


def _dtypes_read(value: ir.Value) -> set[DataType]:
    """Looks through a transpose of the weight, which is folded too."""
    dtypes: set[DataType | None] = set()
    for node in value.consumers():
        if is_op(node, "Transpose"):
            dtypes |= _dtypes_read(node.outputs[0])
        elif not is_op(node, *READS_SHAPE):
            dtypes.add(node.outputs[0].dtype if is_op(node, "Cast") else value.dtype)
    return set(filter(None, dtypes))

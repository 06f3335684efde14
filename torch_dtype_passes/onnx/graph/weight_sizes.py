"""How much room a model's weights take, in its file and in a runtime's memory."""

import onnx_ir as ir

from .nodes import READS_SHAPE, DataType, is_op


def weight_bytes(model: ir.Model) -> tuple[int, int]:
    """Returns the bytes as stored, and once a runtime has folded the weights' casts on loading."""
    stored = loaded = 0
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if (tensor := value.const_value) is not None:
            stored += tensor.nbytes
            loaded += int(tensor.size * sum(dtype.itemsize for dtype in _dtypes_read(value)))
    return stored, loaded


def _dtypes_read(value: ir.Value) -> set[DataType]:
    """Looks through a transpose of the weight, which is folded too."""
    dtypes: set[DataType | None] = set()
    for node in value.consumers():
        if is_op(node, "Transpose"):
            dtypes |= _dtypes_read(node.outputs[0])
        elif not is_op(node, *READS_SHAPE):
            dtypes.add(node.outputs[0].dtype if is_op(node, "Cast") else value.dtype)
    return set(filter(None, dtypes))

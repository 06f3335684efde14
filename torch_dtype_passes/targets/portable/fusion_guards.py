"""Workarounds for the patterns that a default onnxruntime session fuses wrongly."""

import numpy as np
import onnx_ir as ir

from ...onnx.graph.builder import Builder, apply_rewrite
from ...onnx.graph.nodes import (
    READS_SHAPE,
    DataType,
    constant_of,
    is_op,
    made_by,
    operand,
    values_read,
)


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def keep_apart(node: ir.Node, index: int) -> None:
    """Puts a Reshape that changes nothing in front of an operand. An Identity would be removed."""
    value = operand(node, index)
    op, rank = Builder(node, value.dtype), _rank(value)
    if rank is None:
        shape = op("Shape", value, to_dtype=DataType.INT64)
    else:
        shape = op.constant([0] * rank, DataType.INT64)
    same = op("Reshape", value, shape)
    same.shape = value.shape
    node.replace_input_with(index, same)


def _batch_transposes(matmul: ir.Node) -> list[int]:
    """Finds each Transpose, Cast, MatMul on which a session crashes while it fuses them.

    That takes a Transpose that moves the first axis behind the batch axes, as after a `batch_first`
    GRU, and operands of two ranks. For float16, the session adds the Cast itself.

    Returns the index of each such operand.
    """
    ranks, found = set(map(_rank, values_read(matmul))), []
    for index in (0, 1) if len(ranks) == 2 or None in ranks else ():
        value = operand(matmul, index)
        transpose = made_by(value, "Transpose")
        if transpose and (transpose is not value.producer() or value.dtype == DataType.FLOAT16):
            order = list(transpose.attributes.get_ints("perm", ()))
            if len(order) > 2 and order[:-2] == list(range(1, len(order) - 1)):
                found.append(index)
    return found


def _may_lose_a_transpose(matmul: ir.Node) -> bool:
    """Whether a session fuses ``a.T @ v`` into ``a @ v``, for a vector ``v``.

    A session moves transposes about first, so any computed matrix may come out of one.
    """
    matrix, vector = values_read(matmul)
    return _rank(vector) == 1 and (_rank(matrix) or 0) > 1 and matrix.producer() is not None


def _with_a_column(op: Builder, matrix: ir.Value, vector: ir.Value) -> ir.Value:
    column = op("Flatten", vector, axis=1)
    column.shape = ir.Shape([*(vector.shape or ()), 1])
    product = op("MatMul", matrix, column)
    if op.opset >= 13:
        return op("Squeeze", product, op.constant([-1], DataType.INT64))
    return op("Squeeze", product, axes=[len(matrix.shape or ()) - 1])


def _has_a_quantized_weight_in_a_body(product: ir.Node) -> bool:
    """Whether a session would fuse a subgraph's quantized product into MatMulNBits.

    In a subgraph that gives zeros in float16, and fails to load if the weight lies further out.
    """
    weight, graph = operand(product, 1), product.graph
    dequantize = weight.producer()
    is_in_a_body = graph is not None and not graph.opset_imports
    if dequantize is None or not is_op(dequantize, "DequantizeLinear") or not is_in_a_body:
        return False
    operands = list(values_read(dequantize))
    is_stored = all(constant_of(value) is not None for value in operands)
    is_own = all(value.graph is graph for value in operands)
    return is_stored and (weight.dtype == DataType.FLOAT16 or not is_own)


def _guard_weight(product: ir.Node) -> None:
    if _has_a_quantized_weight_in_a_body(product):
        keep_apart(product, 1)


def _guard_matmul(matmul: ir.Node) -> None:
    _guard_weight(matmul)
    for index in _batch_transposes(matmul):
        keep_apart(matmul, index)
    if _may_lose_a_transpose(matmul):
        apply_rewrite(matmul, _with_a_column)


def _keeps_its_axes(mean: ir.Node | None) -> bool:
    return mean is None or bool(mean.attributes.get_int("keepdims", 1))


def _is_a_norm(x: ir.Value, power: ir.Node, mean: ir.Node) -> bool:
    exponent = constant_of(operand(power, 1))
    is_square = exponent is not None and exponent.numpy().tolist() in (2, [2])
    has_rows = x.shape is None or (len(x.shape) > 1 and x.shape[-1] != 1)
    centring = made_by(x, "Sub")
    is_centred_plainly = centring is None or (
        not made_by(operand(centring), "ReduceMean")
        and _keeps_its_axes(made_by(operand(centring, 1), "ReduceMean"))
    )
    return is_square and has_rows and is_centred_plainly and _keeps_its_axes(mean)


def _variance_of(division: ir.Node) -> tuple[ir.Node, ir.Node] | None:
    """Returns the Pow and the ReduceMean in ``x / sqrt(mean(x ** p) + eps)``."""
    root = made_by(operand(division, 1), "Sqrt")
    total = root and made_by(operand(root), "Add")
    for term in values_read(total) if total else ():
        if (mean := made_by(term, "ReduceMean")) and (power := made_by(operand(mean), "Pow")):
            return power, mean
    return None


def _is_a_false_norm(division: ir.Node) -> bool:
    """Whether a session would wrongly take ``x / sqrt(mean(x ** p) + eps)`` for a layer norm.

    It overlooks the exponent, ``keepdims`` and the order in ``x - mean``, and fails on a vector.
    """
    variance = _variance_of(division)
    return variance is not None and not _is_a_norm(operand(division), *variance)


def _scaled_dtype(node: ir.Node) -> DataType | None:
    """Returns the dtype of the Mul that reads the node's result, behind any casts."""
    readers = node.outputs[0].consumers()
    if len(readers) == 1 and is_op(readers[0], "Cast", "Identity"):
        return _scaled_dtype(readers[0])
    return readers[0].outputs[0].dtype if len(readers) == 1 and is_op(readers[0], "Mul") else None


def _source_dtype(value: ir.Value) -> DataType | None:
    """Returns the dtype that it was cast from, or else its own."""
    producer = value.producer()
    if producer is None or not is_op(producer, "Cast", "Identity"):
        return value.dtype
    source = operand(producer)
    return _source_dtype(source) if source.dtype == value.dtype else source.dtype


def _mean_of_a_mistyped_norm(division: ir.Node) -> ir.Node | None:
    """Finds the start of a layer norm whose input and scale have two dtypes once it is fused.

    The fusion swallows the casts inside the norm, and one in front that nothing else reads.
    From opset 17 the fused op has one type for both, so the session then fails to load.
    """
    centring = made_by(operand(division), "Sub") if (division.version or 17) >= 17 else None
    mean = centring and made_by(operand(centring, 1), "ReduceMean")
    if mean is None or not _variance_of(division) or not (scale := _scaled_dtype(division)):
        return None
    x = operand(mean)
    others = [node for node in x.consumers() if node is not mean and not is_op(node, "Sub")]
    # A session may fold a Shape away before it fuses.
    dtypes = {_source_dtype(x)} if all(is_op(node, *READS_SHAPE) for node in others) else set()
    if others or x.is_graph_output() or len(x.consumers()) > 2:
        dtypes.add(x.dtype)
    return None if dtypes == {scale} else mean


def _nearly_neutral_operand(node: ir.Node) -> int | None:
    """Finds a float64 operand that rounds to a float32 0 or 1, which a session drops."""
    for index in (1, 0) if is_op(node, "Add", "Mul") else (1,):
        tensor = constant_of(operand(node, index))
        if tensor is not None and tensor.size == 1 and tensor.dtype == DataType.DOUBLE:
            number, neutral = tensor.numpy().item(), float(is_op(node, "Mul", "Div"))
            if number != neutral and abs(number) < 2 and np.float32(number) == neutral:
                return index
    return None


def _guard_arithmetic(node: ir.Node) -> None:
    if is_op(node, "Mul"):
        for position in _reciprocals_with_more_axes(node):
            keep_apart(node, position)
    if (index := _nearly_neutral_operand(node)) is None:
        return
    x, given = operand(node, 1 - index), constant_of(operand(node, index)).numpy()

    def otherwise(op: Builder, *_: ir.Value) -> ir.Value:
        if is_op(node, "Add", "Sub"):
            return op("Sum", x, given if is_op(node, "Add") else -given)
        return op(node.op_type, op(node.op_type, x, given * 2), 0.5)

    apply_rewrite(node, otherwise)


def _reciprocals_with_more_axes(product: ir.Node) -> list[int]:
    """Finds each ``ones / x * y`` that a session would take for ``y / x``.

    That loses the axes that only ``ones`` has.
    """
    divisions = ((index, made_by(operand(product, index), "Div")) for index in (0, 1))
    return [
        index
        for index, division in divisions
        if division
        and (ones := constant_of(operand(division))) is not None
        and ones.size == 1
        and len(ones.shape)
        > max(_rank(operand(division, 1)) or 0, _rank(operand(product, 1 - index)) or 0)
    ]


def _guard_division(division: ir.Node) -> None:
    if _nearly_neutral_operand(division):
        _guard_arithmetic(division)
    elif _is_a_false_norm(division):
        keep_apart(division, 1)
    elif mean := _mean_of_a_mistyped_norm(division):
        if (x := operand(mean)).dtype != _scaled_dtype(division):
            keep_apart(division, 1)
            return
        # Only the cast in front is at fault. Behind a Reshape, the norm itself still fuses.
        keep_apart(mean, 0)
        for centring in mean.outputs[0].consumers():
            if is_op(centring, "Sub") and operand(centring) is x:
                centring.replace_input_with(0, operand(mean))


FUSION_GUARDS = {
    **dict.fromkeys(("Add", "Mul", "Sub"), _guard_arithmetic),
    "Div": _guard_division,
    "Gemm": _guard_weight,
    "MatMul": _guard_matmul,
}


def lacks_a_guard(model: ir.Model) -> bool:
    """Whether a default session may give another answer than the graph, or crash on it."""
    return any(
        (is_op(node, "Div") and _is_a_false_norm(node))
        or (is_op(node, "MatMul") and (_batch_transposes(node) or _may_lose_a_transpose(node)))
        or (is_op(node, "Gemm", "MatMul") and _has_a_quantized_weight_in_a_body(node))
        for node in model.graph.all_nodes()
    )

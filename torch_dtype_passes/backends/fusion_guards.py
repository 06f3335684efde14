"""For neighbours that a default onnxruntime session fuses into something else than they compute."""

import onnx_ir as ir

from ..onnx.building import Builder, apply_rewrite
from ..onnx.graphs import DataType, constant_of, is_op, operand, values_read


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def made_by(value: ir.Value, op_type: str) -> ir.Node | None:
    """The value's producer behind any casts, if it is that op."""
    producer = value.producer()
    if producer and is_op(producer, "Cast"):
        return made_by(operand(producer), op_type)
    return producer if is_op(producer, op_type) else None


def keep_apart(node: ir.Node, index: int, rank: int) -> None:
    """Puts a Reshape that changes nothing in front of an operand. An Identity would be removed."""
    value, op = operand(node, index), Builder(node)
    same = op("Reshape", value, op.constant([0] * rank, DataType.INT64))
    same.shape = value.shape
    node.replace_input_with(index, same)


def _batch_transposes(matmul: ir.Node) -> dict[int, int]:
    """A session crashes on Transpose, Cast, MatMul if it starts to fuse them and cannot.

    That takes a Transpose that moves the first axis behind the batch axes, as after a `batch_first`
    GRU, and operands of two ranks. For float16, the session adds the Cast itself.

    Returns the rank of each such operand, by its index.
    """
    ranks, found = set(map(_rank, values_read(matmul))), {}
    for index in (0, 1) if len(ranks) == 2 or None in ranks else ():
        value = operand(matmul, index)
        transpose = made_by(value, "Transpose")
        if transpose and (transpose is not value.producer() or value.dtype == DataType.FLOAT16):
            order = list(transpose.attributes.get_ints("perm", ()))
            if len(order) > 2 and order[:-2] == list(range(1, len(order) - 1)):
                found[index] = len(order)
    return found


def _may_lose_a_transpose(matmul: ir.Node) -> bool:
    """Fused with a product by a vector, a Transpose is lost: ``a.T @ v`` gives ``a @ v``.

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


def _guard_matmul(matmul: ir.Node) -> None:
    for index, rank in _batch_transposes(matmul).items():
        keep_apart(matmul, index, rank)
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


def _is_a_false_norm(division: ir.Node) -> bool:
    """A session takes ``x / sqrt(mean(x ** p) + eps)`` for a layer norm on too little evidence.

    It overlooks the exponent, ``keepdims`` and the order in ``x - mean``, and fails on a vector.
    """
    root = made_by(operand(division, 1), "Sqrt")
    total = root and made_by(operand(root), "Add")
    for term in values_read(total) if total else ():
        if (mean := made_by(term, "ReduceMean")) and (power := made_by(operand(mean), "Pow")):
            return not _is_a_norm(operand(division), power, mean)
    return False


def _guard_division(division: ir.Node) -> None:
    if _is_a_false_norm(division) and (rank := _rank(operand(division, 1))) is not None:
        keep_apart(division, 1, rank)


FUSION_GUARDS = {"Div": _guard_division, "MatMul": _guard_matmul}


def lacks_a_guard(model: ir.Model) -> bool:
    return any(
        (is_op(node, "Div") and _is_a_false_norm(node))
        or (is_op(node, "MatMul") and (_batch_transposes(node) or _may_lose_a_transpose(node)))
        for node in model.graph.all_nodes()
    )

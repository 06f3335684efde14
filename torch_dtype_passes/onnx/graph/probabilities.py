"""Whether a value is the result of a sigmoid or a softmax."""

import onnx_ir as ir

from .nodes import MOVES_VALUES, bodies, is_op, made_by, number_in, operand

_PASS_THEM_ON = (*MOVES_VALUES, "Cast", "ReduceMax", "ReduceMean", "MaxPool", "Resize")


def is_a_probability(value: ir.Value) -> bool:
    """Looks through ops that only move or pool the numbers, and knows the written-out forms."""
    while (node := value.producer()) and is_op(node, *_PASS_THEM_ON) and node.op_type != "Concat":
        value = operand(node)
    if node is None:
        return False
    if is_op(node, "Concat"):
        return all(map(is_a_probability, filter(None, node.inputs)))
    if is_op(node, "If"):
        return all(is_a_probability(body.outputs[value.index() or 0]) for body in bodies(node))
    if is_op(node, "Reciprocal") and (add := made_by(operand(node), "Add")):
        return bool(made_by(operand(add), "Exp")) and number_in(operand(add, 1)) == 1
    if is_op(node, "Div") and made_by(operand(node), "Exp"):
        return _is_a_sum_of(operand(node, 1), operand(node))
    return is_op(node, "Sigmoid", "Softmax")


def _is_a_sum_of(total: ir.Value, terms: ir.Value) -> bool:
    while (node := total.producer()) and is_op(node, *MOVES_VALUES):
        total = operand(node)
    return node is not None and is_op(node, "ReduceSum") and operand(node) is terms

"""Removes ``x + 0``, ``x - 0``, ``x * 1``, ``x / 1`` and ``x & True`` where that changes no value.

onnxscript's rules have a tolerance, and so delete ``x + 1e-9``. And ``-0.0 + 0.0`` is 0.0,
which matters to whatever divides by it: such an addition stays.
"""

import numpy as np
import onnx_ir as ir

from ..graph.nodes import MOVES_VALUES, READS_SHAPE, bodies, constant_of, operand, values_read

# The neutral number, and the positions at which it is neutral.
_NEUTRAL = {"Add": (0, (0, 1)), "Sub": (0, (1,)), "Mul": (1, (0, 1)), "Div": (1, (1,))}
_NEUTRAL |= {"And": (1, (0, 1)), "Or": (0, (0, 1))}
_TELLS_ZEROS_APART = {"Div", "Reciprocal", "Pow"}


class RemoveNeutralArithmetic(ir.passes.InPlacePass):
    """Turns each such op into an Identity, for constant folding to take out."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for graph in model.graphs():
            signed = _whose_zero_sign_matters(graph, is_main=graph is model.graph)
            for node in graph:
                if (kept := _other_operand(node, node.outputs[0] in signed)) is not None:
                    node.replace_input_with(0, kept)
                    node.resize_inputs(1)
                    node.op_type, modified = "Identity", True
        return ir.passes.PassResult(model, modified)


def _whose_zero_sign_matters(graph: ir.Graph, is_main: bool) -> set[ir.Value]:
    """Returns the values that a division may read, and those that are returned as they are."""
    returned, divisors = set(graph.outputs), set(() if is_main else graph.outputs)
    for node in reversed(graph):
        if node.op_type in MOVES_VALUES and not returned.isdisjoint(node.outputs):
            returned.update(values_read(node))
        is_opaque = node.domain != "" or bool(bodies(node))
        reaches = not divisors.isdisjoint(node.outputs) and node.op_type not in READS_SHAPE
        if reaches or is_opaque or node.op_type in _TELLS_ZEROS_APART:
            divisors.update(values_read(node))
    return returned | divisors


def _other_operand(node: ir.Node, sign_matters: bool) -> ir.Value | None:
    neutral, positions = _NEUTRAL.get(node.op_type if node.domain == "" else "", (0, ()))
    for position in positions:
        tensor = constant_of(operand(node, position))
        if tensor is None or len(tensor.shape) or tensor.numpy() != neutral:
            continue
        if neutral == 0 and sign_matters and tensor.dtype.is_floating_point():
            is_negative = np.signbit(tensor.numpy().astype(np.float64))
            if is_negative != (node.op_type == "Add"):  # Only `+ -0.0` and `- 0.0` keep every sign.
                continue
        return node.inputs[1 - position]
    return None

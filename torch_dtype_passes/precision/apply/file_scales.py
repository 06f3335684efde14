"""Multiplies chosen values of an ONNX model by powers of two, and keeps its outputs."""

import collections
from collections.abc import Mapping

import onnx_ir as ir

from ...onnx.files.weights import converted
from ...onnx.graph.builder import Builder
from ...onnx.graph.nodes import (
    DataType,
    bodies,
    constant_of,
    follow_with,
    is_op,
    new_constant,
    new_node,
    operand,
    remove_unused_nodes,
    values_read,
)
from ..view.kinds import Kind, Role
from ..view.onnx_kinds import POWERS, kind_of, name_in_table, role_of
from .exponents import ScaledOperand, exponents_for

_VIEWS = ("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze")
# Numbers that are added or compared with, and that no factor would reach.
_FIXED_NUMBERS = {"min", "max", "value", "extrapolation_value", "reduction"}


def rescale_model(model: ir.Model, exponents: Mapping[ir.Value, int]) -> set[ir.Node]:
    """Gives these values these exponents. Returns the nodes that make or read a scaled value."""
    rescaler = _Rescaler(model.graph, exponents)
    for node in list(model.graph):
        rescaler.visit(node)
    rescaler.restore_outputs()
    rescaler.fold_into_weights()
    remove_unused_nodes(model)
    scaled = {value for value, exponent in rescaler.exponents.items() if exponent}
    return {node for node in model.graph if not scaled.isdisjoint((*node.inputs, *node.outputs))}


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and value.type == ir.TensorType(DataType.FLOAT)


def _is_number(value: ir.Value) -> bool:
    return (tensor := constant_of(value)) is not None and tensor.size == 1


class _Rescaler:
    def __init__(self, graph: ir.Graph, wanted: Mapping[ir.Value, int]) -> None:
        self.graph, self.wanted = graph, wanted
        self.exponents: dict[ir.Value, int] = collections.defaultdict(int)
        self.products: dict[tuple[ir.Value, int], ir.Value] = {}
        # A tied weight that nodes of two kinds read, as an embedding and a head do, cannot change.
        self.foldable = {
            value
            for value in graph.initializers.values()
            if not (_is_number(value) or value.is_graph_input() or value.is_graph_output())
            and (len({n.op_type for n in value.consumers()}) == 1 or len(value.shape or ()) < 2)
        }

    def visit(self, node: ir.Node) -> None:
        kind, result = kind_of(node.domain, node.op_type) or Kind.OTHER, node.outputs[0]
        touches = result in self.wanted or any(self.exponents[v] for v in values_read(node))
        if not touches or kind in Kind.SIZE | Kind.FILL:
            return
        asked, exponent = self._plan(node, kind) if _is_float(result) else ({}, 0)
        for position, value in enumerate(node.inputs):
            if value is not None:
                node.replace_input_with(position, self._at(value, asked.get(position, 0), node))
        for inner in (inner for body in bodies(node) for inner in body.all_nodes()):
            for position, value in enumerate(inner.inputs):
                if value is not None:
                    inner.replace_input_with(position, self._at(value, 0, node))
        for value in filter(_is_float, node.outputs):
            self.exponents[value] = exponent
        wanted = self.wanted.get(result, exponent)
        if wanted != exponent and len(node.outputs) == 1 and _is_float(result):
            self._follow(result, wanted)

    def _plan(self, node: ir.Node, kind: Kind) -> tuple[dict[int, int], int]:
        """Returns the exponent that each operand must have, and that the results then have."""
        name = name_in_table(node.domain, node.op_type)
        operands = {
            i: ScaledOperand(
                role_of(name, kind, i), self.exponents[v], self._is_foldable(v), _is_number(v)
            )
            for i, v in enumerate(node.inputs)
            if v is not None and _is_float(v)
        }
        # The rows that are looked up in a shared table are far fewer than the table's.
        is_a_lookup = is_op(node, "Gather") and operand(node).is_initializer()
        if (
            (len(node.outputs) > 1 and not is_op(node, "Split"))
            or (kind in Kind.KEEPS_A_FACTOR and not _FIXED_NUMBERS.isdisjoint(node.attributes))
            or (is_a_lookup and not operands[0].is_weight)
            or (kind is Kind.NORM and all(x.role is not Role.WEIGHT for x in operands.values()))
        ):
            return {}, 0
        if kind is Kind.NORM:
            epsilon = node.attributes.get_float("epsilon", 1e-5) * 4.0 ** operands[0].exponent
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
        power = _power_of(node) if kind is Kind.POWER else None
        return exponents_for(kind, operands, self.wanted.get(node.outputs[0]), power or None)

    def _is_foldable(self, value: ir.Value) -> bool:
        """Whether the value is a weight that can take a factor.

        This looks through transposes and reshapes that only one node reads.
        """
        while (node := value.producer()) and is_op(node, *_VIEWS) and len(value.uses()) == 1:
            value = operand(node)
        return value in self.foldable

    def _at(self, value: ir.Value, exponent: int, before: ir.Node) -> ir.Value:
        if not (change := exponent - self.exponents[value]):
            return value
        if _is_number(value):
            return new_constant(constant_of(value).numpy() * 2.0**change, before)
        if (view := value.producer()) is not None and self._is_foldable(value):
            view.replace_input_with(0, self._at(operand(view), exponent, view))
            self.exponents[value] = exponent
            return value
        if (value, exponent) not in self.products:
            product = Builder(before, DataType.FLOAT)("Mul", value, 2.0**change)
            product.shape, self.exponents[product] = value.shape, exponent
            self.products[value, exponent] = product
        return self.products[value, exponent]

    def _follow(self, value: ir.Value, exponent: int) -> None:
        """Multiplies the value, so that all of its readers get it with this exponent."""
        node, change = value.producer(), exponent - self.exponents[value]
        assert node is not None
        factor = Builder(node, DataType.FLOAT).constant(2.0**change)
        result = follow_with(
            value, new_node("Mul", [value, factor], node, DataType.FLOAT), "scaled"
        )
        result.shape, self.exponents[result] = value.shape, exponent

    def restore_outputs(self) -> None:
        for value in [
            value for value in dict.fromkeys(self.graph.outputs) if self.exponents[value]
        ]:
            readers = list(value.uses())
            self._follow(value, 0)
            for node, position in readers:
                node.replace_input_with(position, value)

    def fold_into_weights(self) -> None:
        """Stores a weight scaled, if all that read it want it so."""
        ours = set(self.products.values())
        for weight in self.foldable:
            results = [node.outputs[0] for node in weight.consumers()]
            if len(results) == 1 and results[0] in ours and weight.const_value is not None:
                exponent = self.exponents[weight] = self.exponents[results[0]]
                weight.const_value = converted(weight.const_value, DataType.FLOAT, 2.0**exponent)
                results[0].replace_all_uses_with(weight)


def _power_of(node: ir.Node) -> float | None:
    if node.op_type in POWERS:
        return float(POWERS[node.op_type])
    return (
        float(constant_of(operand(node, 1)).numpy().item())
        if _is_number(operand(node, 1))
        else None
    )

"""Multiplies chosen values of an ONNX model by powers of two, as `rescaling.py` does in a program.

Each value has an exponent. A node passes it on, folds it into a weight or a number, or takes it
out, as a norm does. Any other node gets its operands back through one multiplication.
"""

import collections
from collections.abc import Mapping

import onnx_ir as ir

from ...onnx.building import Builder
from ...onnx.external_weights import converted
from ...onnx.graphs import (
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

_VIEWS = ("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze")
# Numbers that are added or compared with, and that no factor would reach.
_FIXED_NUMBERS = {"min", "max", "value", "extrapolation_value", "reduction"}
_Asked = dict[int, int]  # The exponent that an operand must have, by its position.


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


def _positions(node: ir.Node, kind: Kind, *roles: Role) -> list[int]:
    name = name_in_table(node.domain, node.op_type)
    floats = (position for position, value in enumerate(node.inputs) if _is_float(value))
    return [position for position in floats if role_of(name, kind, position) in roles]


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

    def _plan(self, node: ir.Node, kind: Kind) -> tuple[_Asked, int]:
        """The exponent that each operand must have, and that the results then have."""
        wanted = self.wanted.get(node.outputs[0])
        if len(node.outputs) > 1 and not is_op(node, "Split"):
            return {}, 0
        if kind in Kind.KEEPS_A_FACTOR and _FIXED_NUMBERS.isdisjoint(node.attributes):
            data = _positions(node, kind, Role.DATA)
            given = [operand(node, position) for position in data]
            is_shared_table = is_op(node, "Gather") and given[0].is_initializer()
            if not given or (is_shared_table and not self._is_foldable(given[0])):
                return {}, 0  # The rows that are looked up are far fewer than the table's.
            own = {self.exponents[v] for v in given if not (self._is_foldable(v) or _is_number(v))}
            exponent = wanted if wanted is not None else own.pop() if len(own) == 1 else 0
            return dict.fromkeys(data, exponent), exponent
        if kind in Kind.MULTIPLY | Kind.DIVIDE | Kind.PRODUCT:
            return self._plan_product(node, kind, wanted)
        first = self.exponents[operand(node)] if node.inputs else 0
        if kind is Kind.POWER and (power := _power_of(node)) and (first * power).is_integer():
            return {0: first}, int(first * power)
        if kind is Kind.NORM and (gain := _positions(node, kind, Role.WEIGHT)):
            epsilon = node.attributes.get_float("epsilon", 1e-5) * 4.0**first
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
            after = (wanted or 0) if self._is_foldable(operand(node, gain[0])) else 0
            return {0: first} | dict.fromkeys(
                _positions(node, kind, Role.WEIGHT, Role.BIAS), after
            ), after
        return {}, 0

    def _plan_product(self, node: ir.Node, kind: Kind, wanted: int | None) -> tuple[_Asked, int]:
        powers = dict.fromkeys(_positions(node, kind, Role.DATA), 1)
        powers |= dict.fromkeys(_positions(node, kind, Role.DIVISOR), -1)
        asked = {position: self.exponents[operand(node, position)] for position in powers}
        natural = sum(asked[position] * power for position, power in powers.items())
        weights = [position for position in powers if self._is_foldable(operand(node, position))]
        numbers = [position for position in powers if _is_number(operand(node, position))]
        result = wanted if wanted is not None else 0 if weights else natural
        # Before the product, since the product is what would overflow.
        position = (weights or numbers or list(powers))[0]
        asked[position] += (result - natural) * powers[position]
        return asked | dict.fromkeys(_positions(node, kind, Role.BIAS), result), result

    def _is_foldable(self, value: ir.Value) -> bool:
        """It looks through the transposes and reshapes that only one node reads."""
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
        """All that read the value now read it with this exponent."""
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

"""The view of a program's unoptimized export, which knows more than that of a file can."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from ...formats.plan import OpId
from ...fx.nodes import value_of
from ...fx.op_ids import tagged_id
from ...onnx.graph.nodes import READS_SHAPE, DataType, is_op, operand, values_read
from ...rules.plan import Plan
from .graph_view import GraphView, is_sized_by_values
from .kinds import Kind
from .ops import Op, Size


class ExportView(GraphView):
    """Only the nodes that carry the data of an op with a half form can be half.

    The other numbers inside such an op, such as interpolation weights, are its own concern. They
    count as sizes, so that no hazard takes them for the model's arithmetic.

    Args:
        plans: How to run each op of the program that has a half form.
        parameters: The names of the learned weights.

    Attributes:
        ids: The op of the program that each op of the view came from.
    """

    def __init__(
        self,
        model: ir.Model,
        plans: Mapping[OpId, Plan],
        parameters: Collection[str],
        has_contrib_norms: bool = False,
    ) -> None:
        nodes = (node for node in model.graph.all_nodes() if not is_op(node, "Constant"))
        self._ids = {node: name for node in nodes if (name := tagged_id(node.metadata_props))}
        self._plans, self._parameters = plans, parameters
        self._carry_data = _carrying_data(self._ids)
        self._with_data = {self._ids[node] for node in self._carry_data}
        super().__init__(model, has_contrib_norms)
        self.ids = {op: self._ids[node] for op, node in self.nodes.items() if node in self._ids}

    def _kind_of_weight(self, weight: ir.Value) -> Kind:
        return Kind.PARAMETER if weight.name in self._parameters else Kind.CONSTANT

    def _number_in(self, value: ir.Value) -> float | None:
        return None if value.is_initializer() else super()._number_in(value)

    def _reduced_by(self, node: ir.Node) -> list[Size]:
        """Returns the summed axes.

        An op that divides by the count first, as adaptive pooling does, takes a mean and has none.
        """
        terms = operand(node).producer()
        while terms is not None and self._ids.get(terms) == self._ids.get(node):
            if is_op(terms, "Div") and self.op_at[operand(terms, 1)].kind is Kind.SIZE:
                return []
            terms = operand(terms, 1).producer() if is_op(terms, "Where") else None
        return super()._reduced_by(node)

    def _summed_by(self, op: Op, node: ir.Node) -> list[Size]:
        """Takes a static length from the aten op, since the nodes inside one have no shapes."""
        sizes, seen = super()._summed_by(op, node), self._seen.get(operand(node), ())
        given = node.meta["node"].all_input_nodes[:1] if "node" in node.meta else ()
        last = [size for source in given for size in getattr(value_of(source), "shape", ())[-1:]]
        is_static = bool(last and seen) and isinstance(last[0], int) and last[0] == seen[-1]
        return last if is_static and sizes == ["unknown"] else sizes

    def _read_node(self, node: ir.Node) -> Op:
        op, name = super()._read_node(node), self._ids.get(node)
        if name is None or name not in self._plans:
            op.can_be_half = False
        elif node in self._carry_data or name not in self._with_data:
            op.unsafe = self._plans[name].rule.hazard
        elif (op.is_float or op.kind is Kind.RANGE) and not is_sized_by_values(op):
            del self.nodes[op]
            op = self._new(op.name, Kind.SIZE, op.origin, *node.outputs)
            self.nodes[op] = node
        else:
            op.can_be_half = False
        return op


def _carrying_data(ids: Mapping[ir.Node, OpId]) -> set[ir.Node]:
    """Returns the nodes that a float operand of their op flows through. ``ids`` is in order."""
    found: set[ir.Node] = set()
    for node, name in ids.items():
        floats = (value.producer() for value in values_read(node) if value.dtype == DataType.FLOAT)
        if not is_op(node, *READS_SHAPE) and any(
            source in found or not (is_op(source, "Constant") or ids.get(source) == name)  # type: ignore[arg-type]
            for source in floats
        ):
            found.add(node)
    return found

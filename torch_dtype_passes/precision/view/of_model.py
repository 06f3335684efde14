"""The view of an ONNX model whose values have their dtypes and, where known, their shapes."""

import math

import onnx_ir as ir

from ...onnx.contractions import PRODUCTS, summed_axes, work_of
from ...onnx.graphs import DataType, bodies, constant_of, is_op, operand, values_read
from ...onnx.metadata import example_sizes, origin_of
from ...origin import Origin
from .kinds import Holds, Kind, Role
from .onnx_kinds import OVERFLOW_INSIDE, POWERS, kind_of, name_in_table, role_of
from .ops import Op, Size, View, count_of

_KEEP_THEIR_DTYPE = Kind.SIZE | Kind.CAST | Kind.CONTROL | Kind.RANGE | Kind.FILL
_SIZED_BY_VALUES = "NonZero Compress Unique NonMaxSuppression Range".split()


class ModelView(View):
    """A single stored number is a constant of the op that reads it, as in a program.

    Attributes:
        op_at: The op of each value. All results of a node have the same one.
    """

    def __init__(self, model: ir.Model) -> None:
        self.op_at: dict[ir.Value, Op] = {}
        self._examples = example_sizes(model)
        given = {size for value in model.graph.inputs for size in _shape_of(value)}
        self._has_own_length = any(
            isinstance(size, str) and size not in given
            for value in model.graph.outputs
            for size in _shape_of(value)
        )
        super().__init__(self._read(model.graph))

    def _read(self, graph: ir.Graph) -> list[Op]:
        ops = []
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
            # A file does not say which of its tensors were learned.
            kind = Kind.PARAMETER if value.is_initializer() else Kind.INPUT
            ops.append(self._new("input", kind, Origin(str(value.name)), value))
        ops += map(self._read_node, graph)
        results = {Role.DATA: [self.op_at[value] for value in graph.outputs]}
        return [*ops, Op("output", Kind.OUTPUT, Origin("output"), Holds.OTHER, operands=results)]

    def _new(self, name: str, kind: Kind, origin: Origin, *values: ir.Value) -> Op:
        shape = _shape_of(values[0])
        op = Op(name, kind, origin, _holds(values[0]), shape, count_of(shape, self._examples))
        self.op_at |= dict.fromkeys(values, op)
        return op

    def _read_node(self, node: ir.Node) -> Op:
        kind, name = kind_of(node.domain, node.op_type), name_in_table(node.domain, node.op_type)
        op = self._new(name, kind or Kind.OTHER, origin_of(node), *node.outputs)
        numbers = {i: _number_in(value) for i, value in enumerate(node.inputs) if value is not None}
        for position, number in numbers.items():
            if number is None:
                role = role_of(name, op.kind, position)
                op.operands.setdefault(role, []).append(self.op_at[operand(node, position)])
        if inner := bodies(node):
            op.operands = {Role.DATA: [self.op_at[value] for value in values_read(node)]}
            op.bodies = [self._read(body) for body in inner]

        floats = [i for i in numbers if operand(node, i).dtype == DataType.FLOAT]
        op.constants = [abs(number) for i in floats if (number := numbers[i]) is not None]
        op.can_be_half = bool(kind and floats) and op.kind not in _KEEP_THEIR_DTYPE
        op.unsafe = "overflow" if name in OVERFLOW_INSIDE else None
        are_sizes = bool(op.inputs) and all(given.holds is Holds.SIZE for given in op.inputs)
        if op.holds is Holds.INTEGER and (
            kind is Kind.SIZE or (are_sizes and op.kind not in Kind.RANGE | Kind.FILL)
        ):
            op.kind, op.holds = Kind.SIZE, Holds.SIZE
        op.sets_a_length = self._has_own_length and name in _SIZED_BY_VALUES and not are_sizes
        if kind is Kind.POWER:
            op.power = POWERS.get(name, numbers.get(1))
        elif op.kind in Kind.ALONG_AXES:
            op.reduced = _reduced_by(node)
        elif op.kind in Kind.CONTRACTION:
            self._describe_contraction(op, node)
        return op

    def _describe_contraction(self, op: Op, node: ir.Node) -> None:
        op.work = work_of(node, self._examples)
        if is_op(node, *PRODUCTS) and not is_op(node, "ConvTranspose"):
            op.reduced = [_shape_of(v)[axis] for v, axis in summed_axes(node) if v.shape]


def _shape_of(value: ir.Value) -> tuple[Size, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in value.shape or ())


def _holds(value: ir.Value) -> Holds:
    if value.dtype is not None and value.dtype.is_integer():
        return Holds.INTEGER
    kinds: dict[DataType | None, Holds] = {DataType.FLOAT: Holds.FLOAT, DataType.BOOL: Holds.BOOL}
    return kinds.get(value.dtype, Holds.OTHER)


def _number_in(value: ir.Value) -> float | None:
    """A small integer list, such as a shape or axes, counts as a number with no value."""
    tensor = constant_of(value)
    if tensor is None or tensor.dtype == DataType.STRING:
        return None
    if tensor.size == 1:
        return float(tensor.numpy().item())
    return math.nan if tensor.dtype == DataType.INT64 and tensor.size <= 16 else None


def _reduced_by(node: ir.Node) -> list[Size]:
    shape = _shape_of(operand(node))
    if is_op(node, "TopK", "ArgMax", "ArgMin"):
        axes = [node.attributes.get_int("axis", -is_op(node, "TopK"))]
    elif len(node.inputs) > 1 and node.inputs[1] is not None:
        given = constant_of(node.inputs[1])
        axes = (
            [] if given is None or not given.dtype.is_integer() else given.numpy().ravel().tolist()
        )
    else:
        axes = list(node.attributes.get_ints("axes", []))
    return [shape[axis] for axis in axes or range(len(shape))] if shape else []

"""The view of an ONNX model whose values have their dtypes and, where known, their shapes."""

import math

import onnx_ir as ir

from ...onnx.graph.contractions import PRODUCTS, Shapes, summed_axes, work_of
from ...onnx.graph.metadata import example_sizes, onnx_origin
from ...onnx.graph.nodes import (
    PYTHON_KERNEL,
    DataType,
    bodies,
    constant_of,
    integers_in,
    is_op,
    number_in,
    operand,
    opset_of,
    values_read,
)
from ...onnx.graph.signatures import Signature, signature_of
from ...origin import Origin
from .formulas import feeds_a_softmax
from .kinds import Holds, Kind, Role
from .onnx_kinds import OVERFLOW_INSIDE, POWERS, kind_of, name_in_table, role_of
from .ops import Op, Size, View, count_of
from .units import find_units

_KEEP_THEIR_DTYPE = Kind.SIZE | Kind.CAST | Kind.CONTROL | Kind.RANGE | Kind.FILL
_SIZED_BY_VALUES = "NonZero Compress Unique NonMaxSuppression Range".split()
_SIZED_BY_OPTIONS = "ConstantOfShape Expand Tile Slice Pad TopK".split()


class GraphView(View):
    """Has an op for each node, input and weight. A single number is a constant of its reader.

    Attributes:
        op_at: The op of each value. All results of a node have the same one.
        nodes: The node of each op that has one.
        half_operands: For each candidate's node, the positions of the operands that would be half.
    """

    def __init__(self, model: ir.Model, has_contrib_norms: bool = False) -> None:
        self.op_at: dict[ir.Value, Op] = {}
        self.nodes: dict[Op, ir.Node] = {}
        self.half_operands: dict[ir.Node, list[int]] = {}
        self._examples, self._opset = example_sizes(model), opset_of(model)
        self._seen: Shapes = {}
        self._is_static = False
        self._given = {size for value in model.graph.inputs for size in self._shape_of(value)}
        self._has_own_length = any(
            value.shape is None or any(self._is_unnamed(size) for size in self._shape_of(value))
            for value in model.graph.outputs
        )
        self._has_static_inputs = all(
            v.shape is not None and v.shape.is_static() for v in model.graph.inputs
        )
        super().__init__(self._read(model.graph))
        self.units += find_units(self.nodes, self.op_at, self._opset, has_contrib_norms)
        self.take_sizes({})

    def half_results(self, node: ir.Node) -> list[ir.Value]:
        """Returns the results that are half if the node is."""
        signature = signature_of(node, self._opset)
        assert signature is not None
        names = _half_parameters(node, signature)
        return [value for _, value, name in signature.typed_outputs(node) if name in names]

    def masks_of(self, node: ir.Node) -> list[int]:
        op = self.op_at[node.outputs[0]]
        return [i for i in self.half_operands[node] if role_of(op.name, op.kind, i) is Role.MASK]

    def take_sizes(self, seen: Shapes) -> None:
        """Describes the work and the reduced axes, with the shapes that a run showed, if any."""
        self._seen = seen
        self._is_static = self._has_static_inputs and not any(map(is_sized_by_values, self.nodes))
        for value, op in reversed(self.op_at.items()):  # Of several results, the first counts.
            op.shape = self._shape_of(value)
            op.elements = count_of(seen.get(value, op.shape), self._examples)
        for op, node in self.nodes.items():
            if op.kind in Kind.ALONG_AXES:
                op.reduced = self._reduced_by(node)
            elif op.kind in Kind.CONTRACTION:
                op.work = work_of(node, self._examples, seen)
                if is_op(node, *PRODUCTS) and not is_op(node, "ConvTranspose"):
                    op.reduced = self._summed_by(op, node)

    def _read(self, graph: ir.Graph) -> list[Op]:
        ops = []
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
            kind = self._kind_of_weight(value) if value.is_initializer() else Kind.INPUT
            ops.append(self._new("input", kind, Origin(str(value.name)), value))
        ops += map(self._read_node, graph)
        results = {Role.DATA: [self.op_at[value] for value in graph.outputs]}
        return [*ops, Op("output", Kind.OUTPUT, Origin("output"), Holds.OTHER, operands=results)]

    def _kind_of_weight(self, weight: ir.Value) -> Kind:
        return Kind.PARAMETER  # A file does not say which of its tensors were learned.

    def _new(self, name: str, kind: Kind, origin: Origin, *values: ir.Value) -> Op:
        op = Op(name, kind, origin, _holds(values[0]))
        self.op_at |= dict.fromkeys(values, op)
        return op

    def _read_node(self, node: ir.Node) -> Op:
        kind, name = kind_of(node.domain, node.op_type), name_in_table(node.domain, node.op_type)
        op = self._new(name, kind or Kind.OTHER, onnx_origin(node), *node.outputs)
        self.nodes[op] = node
        numbers = {
            i: self._number_in(value) for i, value in enumerate(node.inputs) if value is not None
        }
        for position, number in numbers.items():
            if number is None:
                role = role_of(name, op.kind, position)
                op.operands.setdefault(role, []).append(self.op_at[operand(node, position)])
        if inner := bodies(node):
            op.operands = {Role.DATA: [self.op_at[value] for value in values_read(node)]}
            op.bodies = [self._read(body) for body in inner]

        signature = signature_of(node, self._opset) if kind else None
        are_tensors = all(
            isinstance(v.type, ir.TensorType) for v in (*values_read(node), node.outputs[0])
        )
        if signature and are_tensors and op.kind not in _KEEP_THEIR_DTYPE:
            names = _half_parameters(node, signature)
            if halves := [i for i, _, name in signature.typed_inputs(node) if name in names]:
                op.can_be_half, self.half_operands[node] = True, halves
        floats = [i for i in numbers if _holds(operand(node, i)) is Holds.FLOAT]
        if PYTHON_KERNEL in node.meta and floats:  # It has no schema that could object.
            op.can_be_half, self.half_operands[node] = True, floats
        floats = self.half_operands.get(node, floats)
        op.constants = [abs(number) for i in floats if (number := numbers[i]) is not None]
        op.unsafe = "overflow" if name in OVERFLOW_INSIDE else None
        are_sizes = bool(op.inputs) and all(given.holds is Holds.SIZE for given in op.inputs)
        if op.holds is Holds.INTEGER and (
            kind is Kind.SIZE or (are_sizes and op.kind not in Kind.RANGE | Kind.FILL)
        ):
            op.kind, op.holds = Kind.SIZE, Holds.SIZE
        op.sets_a_length = self._has_own_length and is_sized_by_values(op)
        if kind is Kind.POWER:
            op.power = POWERS.get(name, numbers.get(1))
        return op

    def _number_in(self, value: ir.Value) -> float | None:
        """Returns a constant's one number.

        A small integer list, such as a shape or axes, gives NaN.
        """
        if (tensor := constant_of(value)) is None or tensor.size == 1:
            return number_in(value)
        return math.nan if tensor.dtype == DataType.INT64 and tensor.size <= 16 else None

    def _shape_of(self, value: ir.Value) -> tuple[Size, ...]:
        """Returns the value's shape.

        A size that the file does not state is dynamic, unless none in the graph can be.
        """
        seen = self._seen.get(value, ())
        if self._is_static and value in self._seen:
            return tuple(seen)
        if value.shape is None:
            return ("unknown",) * len(seen)
        return tuple(size if isinstance(size, int) else str(size) for size in value.shape)

    def _is_unnamed(self, size: Size) -> bool:
        """Whether it is neither a number nor an axis of an input."""
        return isinstance(size, str) and (size not in self._given or size == "None")

    def _summed_by(self, op: Op, node: ir.Node) -> list[Size]:
        places = summed_axes(node, self._seen)
        sizes = [shape[axis] for value, axis in places if (shape := self._shape_of(value))]
        if is_op(node, "MatMul", "Gemm") and (right := self._shape_of(operand(node, 1))):
            own = right[-1 if len(right) == 1 or node.attributes.get_int("transB") else -2]
            sizes = [own] if isinstance(own, int) else sizes
        # Reshapes hide most sizes from ONNX, and the scores of attention sum over a head.
        if sizes and all(map(self._is_unnamed, sizes)) and feeds_a_softmax(op):
            return [int(op.work / max(op.elements, 1))]
        return sizes

    def _reduced_by(self, node: ir.Node) -> list[Size]:
        shape = self._shape_of(operand(node))
        if is_op(node, "TopK", "ArgMax", "ArgMin"):
            axes = [node.attributes.get_int("axis", -is_op(node, "TopK"))]
        elif len(node.inputs) > 1 and node.inputs[1] is not None:
            axes = integers_in(node.inputs[1]) or []
        else:
            axes = list(node.attributes.get_ints("axes", []))
        return [shape[axis] for axis in axes or range(len(shape))] if shape else []


def _half_parameters(node: ir.Node, signature: Signature) -> set[str]:
    """Returns the type parameters of the node's data.

    Statistics, and settings such as a ratio, stay float32.
    """
    read = {
        name
        for position, _, name in signature.typed_inputs(node)
        if position == 0 or not is_op(node, "Resize", "Dropout")
    }
    return {
        name
        for name, dtype in signature.binding(node).items()
        if dtype == DataType.FLOAT and DataType.FLOAT16 in signature.allowed[name]
        if name in read or name == signature.outputs[0]
    }


def is_sized_by_values(op: Op) -> bool:
    """Whether values decide its size, and not only other sizes and constants."""
    given = op.inputs if op.name in _SIZED_BY_VALUES else []
    if op.name in _SIZED_BY_OPTIONS:
        given = op.given_as(Role.OTHER)
    return any(each.holds is not Holds.SIZE and not _is_fixed(each) for each in given)


def _is_fixed(op: Op) -> bool:
    return op.is_stored or (not op.inputs and op.kind is not Kind.INPUT)


def _holds(value: ir.Value) -> Holds:
    if value.dtype is not None and value.dtype.is_integer():
        return Holds.INTEGER
    kinds: dict[DataType | None, Holds] = {DataType.FLOAT: Holds.FLOAT, DataType.BOOL: Holds.BOOL}
    return kinds.get(value.dtype, Holds.OTHER)

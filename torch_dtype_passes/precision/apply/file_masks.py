"""Makes the half form of a mask, once for all the layers that read it.

    m16 = Cast(Max(Where(keep, 0, -3.4e38), floor))     ->      m16 = Where(keep, 0, floor)

Where it can, it repeats the mask's own ops in half, since optimizers know a mask by them.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...formats.keys import FLOAT32_KEY
from ...onnx.graph.builder import Builder
from ...onnx.graph.nodes import (
    MOVES_VALUES,
    DataType,
    cast_before,
    constant_of,
    insert_before,
    is_op,
    new_node,
    number_in,
    operand,
    values_read,
)
from ...rules.mask_values import MASK_SIZE


class HalfMasks:
    """Adds nodes only. Those that make the float32 mask stay for whatever else reads them."""

    def __init__(self, half: DataType) -> None:
        self._half = half
        self._made: dict[tuple[ir.Value, float, ir.Graph | None], ir.Value] = {}

    def of(self, mask: ir.Value, floor: float, reader: ir.Node) -> ir.Value:
        """Returns the mask in half, with each finite number raised to ``floor``."""
        if (key := (mask, floor, reader.graph)) not in self._made:
            self._made[key] = self._make(mask, floor, reader)
            self._made[key].shape = mask.shape
        return self._made[key]

    def _make(self, mask: ir.Value, floor: float, reader: ir.Node) -> ir.Value:
        if mask.dtype == self._half:
            return mask
        if (stored := constant_of(mask)) is not None:
            return self._constant(stored.numpy(), floor, reader)
        if (source := mask.producer()) and (positions := _picked_from(source)):
            inputs = [
                self.of(x, floor, reader) if x and i in positions else x
                for i, x in enumerate(source.inputs)
            ]
            return self._twin(source, inputs, reader)
        if (
            source
            and is_op(source, "Cast")
            and operand(source).dtype in (self._half, DataType.BOOL)
        ):
            return self._narrowed(operand(source), reader)
        if source and _scales_zeros_and_ones(source):
            inputs = [self._binary(x, floor, reader) for x in values_read(source)]
            return self._twin(source, inputs, reader)
        op = Builder(reader, DataType.FLOAT)
        raised = op("Max", mask, floor)
        if op.opset >= 10:  # A row of -inf may stand for zeros.
            raised = op("Where", op("IsInf", mask, to_dtype=DataType.BOOL), mask, raised)
        raised.shape = mask.shape
        return self._narrowed(raised, reader)

    def _binary(self, value: ir.Value, floor: float, reader: ir.Node) -> ir.Value:
        """Returns a constant in half, or the zeros and ones of `_is_binary`."""
        source = value.producer()
        if source is None or constant_of(value) is not None:
            return self.of(value, floor, reader)
        if is_op(source, "Cast"):
            return self._narrowed(operand(source), reader)
        inputs = [
            self._binary(x, floor, reader) if x and x.dtype == value.dtype else x
            for x in source.inputs
        ]
        return self._twin(source, inputs, reader)

    def _narrowed(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        return cast_before(reader, value, self._half, "precision")

    def _constant(self, numbers: np.ndarray, floor: float, reader: ir.Node) -> ir.Value:
        raised = np.where(np.isneginf(numbers), numbers, numbers.clip(min=floor))
        return Builder(reader, self._half).constant(raised)

    def _twin(self, node: ir.Node, inputs: Sequence[ir.Value | None], reader: ir.Node) -> ir.Value:
        twin = new_node(node.op_type, inputs, node, self._half)
        twin.attributes.update(node.attributes)
        twin.metadata_props.pop(FLOAT32_KEY, None)
        twin.outputs[0].shape = node.outputs[0].shape
        return insert_before(reader, twin)


def _picked_from(node: ir.Node) -> Sequence[int]:
    """Returns the operands whose numbers the node only picks or rearranges."""
    if is_op(node, "Where"):
        return 1, 2
    return (0,) if is_op(node, *MOVES_VALUES - {"Concat", "Split"}, "Trilu") else ()


def _scales_zeros_and_ones(node: ir.Node) -> bool:
    """Whether it is ``(1 - attention_mask) * -1e9``, or like it."""
    if not is_op(node, "Mul"):
        return False
    pairs = itertools.permutations(values_read(node))
    return any((number_in(size) or 0) <= -MASK_SIZE and _is_binary(x) for size, x in pairs)


def _is_binary(value: ir.Value) -> bool:
    """Whether it is made from bools or integers. As a mask's, those are zeros and ones."""
    if (source := value.producer()) is None:
        return False
    if is_op(source, "Cast"):
        dtype = operand(source).dtype
        return dtype is not None and (dtype == DataType.BOOL or dtype.is_integer())
    if is_op(source, "Sub"):
        return number_in(operand(source)) == 1 and _is_binary(operand(source, 1))
    return _picked_from(source) == (0,) and _is_binary(operand(source))

"""Gives the values of a float32 model their dtypes, and casts where two disagree."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from ...onnx.files.float32_form import GIVEN_DTYPES
from ...onnx.files.weights import converted
from ...onnx.graph.nodes import (
    ONNX_HALVES,
    READS_SHAPE,
    DataType,
    bodies,
    cast_before,
    cast_result,
    constant_of,
    is_op,
    new_cast,
    opset_of,
    set_dtype,
)
from ...onnx.legalization.widening import name_result_dtype
from .file_masks import HalfMasks

HalfIo = Mapping[str | None, DataType]  # The half inputs and outputs, by name.
_WIDE = DataType.FLOAT
_IF_TAKES_BFLOAT16 = 16  # From this opset on.


class HalfRewriter:
    """Edits one model in place. It decides nothing but where the casts go.

    Args:
        operands: For each node that runs in half, the positions of its half operands.
        masks: Those of them that may be masks, each with the floor that keeps it finite.
    """

    def __init__(
        self,
        model: ir.Model,
        half: DataType,
        operands: Mapping[ir.Node, Collection[int]],
        masks: Mapping[ir.Node, Mapping[int, float]],
    ) -> None:
        self._model, self._half, self._operands, self._masks = model, half, operands, masks
        self._half_masks = HalfMasks(half)
        self._floats: set[ir.Value] = set()  # Those that were float32, and now are half.
        self._casts: dict[tuple[ir.Value, ir.Graph | None, DataType], ir.Value] = {}

    def narrow(self, value: ir.Value, dtype: DataType | None = None) -> None:
        dtype = dtype or self._half
        set_dtype(value, dtype)
        self._floats.add(value)
        if (node := value.producer()) is None:
            if value.const_value is not None:
                value.const_value = converted(value.const_value, dtype)
        elif is_op(node, "Constant"):
            tensor = converted(constant_of(value), dtype)
            node.attributes.clear()
            node.attributes["value"], value.const_value = ir.AttrTensor("value", tensor), None
        elif is_op(node, "Cast"):
            node.attributes["to"] = ir.AttrInt64("to", int(dtype))
        else:
            name_result_dtype(node, dtype)

    def store_in_half(self, also: Collection[ir.Value]) -> None:
        """Narrows each weight, fill and cast that only half ops read, or that is in ``also``."""
        for graph in self._model.graphs():
            made = (n.outputs[0] for n in graph if is_op(n, "Constant", "ConstantOfShape", "Cast"))
            for value in (*graph.initializers.values(), *made):
                is_a_setting = value.is_graph_input() and value.const_value.size == 1  # type: ignore[union-attr]
                if value.dtype != _WIDE or value.is_graph_output() or is_a_setting:
                    continue
                wanted = {self._wanted(*use) for use in value.uses() if not _reads_any(use.node)}
                is_read_by_a_cast = any(is_op(node, "Cast") for node in value.consumers())
                is_mask = any(i in self._masks.get(node, ()) for node, i in value.uses())
                if value in also or (
                    wanted == {self._half} and not is_read_by_a_cast and not is_mask
                ):
                    self.narrow(value)

    def add_casts(self, io_dtypes: HalfIo) -> None:
        self._visit(self._model.graph)
        outputs = self._model.graph.outputs
        self._cast_outputs(
            self._model.graph, [io_dtypes.get(value.name, _WIDE) for value in outputs]
        )

    def _wanted(self, node: ir.Node, position: int) -> DataType:
        return self._half if position in self._operands.get(node, ()) else _WIDE

    def _is_float(self, value: ir.Value) -> bool:
        return value in self._floats or value.type == ir.TensorType(_WIDE)

    def _visit(self, graph: ir.Graph) -> None:
        for node in list(graph):
            for position, value in enumerate(() if _reads_any(node) else node.inputs):
                if value is not None and self._is_float(value):
                    node.replace_input_with(position, self._read(node, position, value))
            for body in bodies(node):
                self._visit(body)
            if bodies(node):
                self._cast_body_outputs(node)

    def _read(self, node: ir.Node, position: int, value: ir.Value) -> ir.Value:
        if value.dtype == (dtype := self._wanted(node, position)):
            return value
        if (floor := self._masks.get(node, {}).get(position)) is not None:
            return self._half_masks.of(value, floor, node)
        if (key := (value, node.graph, dtype)) not in self._casts:
            self._casts[key] = cast_before(node, value, dtype, "precision")
        return self._casts[key]

    def _cast_body_outputs(self, node: ir.Node) -> None:
        """Sets the dtypes of a subgraph's results.

        What a loop carries stays in float32, and what both branches give in half stays in half.
        """
        dtypes = [_WIDE] * len(bodies(node)[0].outputs)
        since = _IF_TAKES_BFLOAT16 if self._half == DataType.BFLOAT16 else 0
        if is_op(node, "If") and opset_of(self._model) >= since:
            for position, value in enumerate(node.outputs):
                if all(body.outputs[position].dtype == self._half for body in bodies(node)):
                    dtypes[position] = self._half
                    self.narrow(value)
        for body in bodies(node):
            self._cast_outputs(body, dtypes)

    def _cast_outputs(self, graph: ir.Graph, dtypes: list[DataType]) -> None:
        """Casts a graph's outputs to these dtypes. Each cast takes its output's name."""
        casts: dict[ir.Value, ir.Value] = {}
        for position, (value, dtype) in enumerate(zip(graph.outputs, dtypes, strict=True)):
            if self._is_float(value) and value.dtype != dtype:
                if value not in casts:
                    cast = new_cast(value, dtype, "precision", value.producer() or graph[-1])
                    graph.append(cast)
                    casts[value] = cast.outputs[0]
                    if value.graph is graph and not value.is_graph_input():
                        name, value.name = value.name, f"{value.name}_{value.dtype.name.lower()}"  # type: ignore[union-attr]
                        casts[value].name = name
                graph.outputs[position] = casts[value]


def _reads_any(node: ir.Node) -> bool:
    return is_op(node, "Cast", *READS_SHAPE)


def restore_custom_dtypes(model: ir.Model) -> None:
    """Gives a custom op the half operands and results that it had. It may know no others."""
    for node in [node for node in model.graph if GIVEN_DTYPES in node.meta]:
        values = (*node.inputs, *node.outputs)
        for position, (value, dtype) in enumerate(
            zip(values, node.meta[GIVEN_DTYPES], strict=True)
        ):
            if value is None or dtype not in ONNX_HALVES:
                continue
            if value.producer() is node:
                cast_result(value, dtype, "precision")
            else:
                node.replace_input_with(position, cast_before(node, value, dtype, "precision"))

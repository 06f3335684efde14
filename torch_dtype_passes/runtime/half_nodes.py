"""Runs single nodes of a float32 graph as a target would run them in half."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..onnx.graph.nodes import (
    TO_ONNX,
    TO_TORCH,
    DataType,
    constant_of,
    is_kernel,
    operand,
    tensor_view,
)
from ..onnx.legalization.backend import Backend
from ..onnx.passes.legalize import Legalize
from ..targets.rounding.steps import FROM_SOFTMAX, is_softmax_result
from .interpreter import is_float32
from .rounding import rounded
from .single_nodes import Run
from .strict_runner import StrictRunner

_LARGEST_SETTING = 16  # The elements of a constant that a kernel may read as its axes or scales.


class HalfNodes:
    """Gives a search the strict runner's roundings, without a new graph for each choice of ops.

    A node whose kernel rounds inside runs on a strict runner of its own.
    """

    def __init__(self, backend: Backend, half: torch.dtype) -> None:
        self._backend, self._half = backend, half
        self._of_node: dict[ir.Node, tuple[StrictRunner, list[int]] | None] = {}
        self._by_form: dict[bytes, StrictRunner] = {}

    def run(
        self, node: ir.Node, halves: Collection[int], operands: list[Any], in_float32: Run
    ) -> list[Any]:
        """Runs one node.

        All floats are float32 arrays, and those at the positions ``halves`` are rounded already.
        """
        if node not in self._of_node:
            self._of_node[node] = self._open(node, halves, operands)
        if (found := self._of_node[node]) is None:
            return [self.rounded(result) for result in in_float32(operands)]
        runner, fed = found
        feeds = (tensor_view(np.asarray(operands[position])) for position in fed)
        results = runner(
            *(x.to(TO_TORCH[v.dtype]) for x, v in zip(feeds, runner.inputs, strict=True))
        )
        return [(x.float() if x.dtype == self._half else x).numpy() for x in results]

    def rounded(self, array: Any) -> Any:
        return rounded(tensor_view(array), self._half).numpy() if is_float32(array) else array

    def _open(
        self, node: ir.Node, halves: Collection[int], operands: Sequence[Any]
    ) -> tuple[StrictRunner, list[int]] | None:
        """Returns a runner and the positions of its feeds, or None if the kernel rounds once."""
        backend = self._backend
        if not is_kernel(node, node.op_type):
            return None
        inputs = [
            value and self._stand_in(value, f"x{position}", position in halves, operands[position])
            for position, value in enumerate(node.inputs)
        ]
        copy = ir.Node(
            node.domain,
            node.op_type,
            inputs,
            node.attributes.values(),
            num_outputs=len(node.outputs),
        )
        for value, own in zip(copy.outputs, node.outputs, strict=True):
            is_float = own.dtype == DataType.FLOAT
            value.type, value.shape = (
                ir.TensorType(TO_ONNX[self._half]) if is_float else own.type,
                own.shape,
            )
        if not (backend.narrow_kernel_of(copy) or backend.terms_per_rounding(copy)):
            return None

        given = {position: value for position, value in enumerate(inputs) if value is not None}
        fed = {position: value for position, value in given.items() if value.const_value is None}
        graph = ir.Graph(
            list(fed.values()),
            copy.outputs,
            nodes=[copy],
            initializers=[value for value in given.values() if value.const_value is not None],
            opset_imports={node.domain: 1, "": backend.opset},
            name=f"from_softmax_{is_softmax_result(operand(node))}",
        )
        model = ir.Model(graph, ir_version=10)
        if (form := ir.to_proto(model).SerializeToString()) not in self._by_form:
            Legalize(backend, advise=False)(model)  # It widens the kernels that are wrong in half.
            self._by_form[form] = StrictRunner(model, backend)
        return self._by_form[form], list(fed)

    def _stand_in(self, value: ir.Value, name: str, is_half: bool, array: Any) -> ir.Value:
        dtype = TO_ONNX[self._half] if is_half else value.dtype
        shape = ir.Shape([None] * np.ndim(array)) if value.shape is None else value.shape
        stand_in = ir.val(name, dtype, shape)
        stand_in.meta[FROM_SOFTMAX] = is_softmax_result(value)
        if not is_half and constant_of(value) is not None and array.size <= _LARGEST_SETTING:
            stand_in.const_value = ir.tensor(array, name=name)
        return stand_in

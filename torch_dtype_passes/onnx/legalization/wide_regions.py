"""Applies the plans of `Legalize`, so that neighbouring widened ops share their casts."""

import onnx_ir as ir

from ..graph.nodes import (
    MOVES_VALUES,
    PICKS_VALUES,
    READS_SHAPE,
    STEP_FUNCTIONS,
    cast_before,
    operand,
)
from ..graph.signatures import Binding, Signature, signature_of
from .backend import Backend
from .widening import retype_results


class WideRegions:
    def __init__(self, graph: ir.Graph, plans: dict[ir.Node, Binding], backend: Backend) -> None:
        self.graph, self.plans, self.backend = graph, plans, backend
        self.wide_forms: dict[ir.Value, ir.Value] = {}
        self.unrounded: set[ir.Value] = set()

    def apply(self) -> None:
        if not self.plans:
            return
        bridges = self._find_bridges()
        for node in list(self.graph):
            signature = signature_of(node, self.backend.opset)
            if signature is None:
                continue
            if node.op_type in READS_SHAPE:
                node.replace_input_with(0, self.wide_forms.get(operand(node), operand(node)))
            binding = (
                self._bridge_binding(node, signature) if node in bridges else self.plans.get(node)
            )
            if binding is not None:
                self._widen(node, signature, binding)

    def _find_bridges(self) -> set[ir.Node]:
        """Finds the reshapes and the like that feed only widened ops.

        They need not end a region.
        """
        bridges: set[ir.Node] = set()
        for node in reversed(self.graph):
            if node.op_type in MOVES_VALUES and node not in self.plans:
                users = [user for value in node.outputs for user in value.consumers()]
                if not any(value.is_graph_output() for value in node.outputs) and all(
                    user in self.plans or user in bridges or user.op_type in READS_SHAPE
                    for user in users
                ):
                    bridges.add(node)
        return bridges

    def _bridge_binding(self, node: ir.Node, signature: Signature) -> Binding | None:
        data = signature.outputs[0]
        operands = [value for _, value, name in signature.typed_inputs(node) if name == data]
        wide = {self.wide_forms[v].dtype if v in self.wide_forms else None for v in operands}
        dtype = wide.pop() if len(wide) == 1 else None
        binding = {**signature.binding(node), data: dtype} if dtype else None
        return binding if binding and self.backend.runs(node, signature, binding) else None

    def _widen(self, node: ir.Node, signature: Signature, binding: Binding) -> None:
        is_rounded = node.op_type in PICKS_VALUES
        for index, value, name in signature.typed_inputs(node):
            dtype = binding.get(name)
            if dtype is None or value.dtype in (None, dtype):
                continue
            wide = self.wide_forms.get(value)
            needs_rounding = node.op_type in STEP_FUNCTIONS and wide in self.unrounded
            if wide is None or wide.dtype != dtype or needs_rounding:
                wide = cast_before(node, value, dtype, "target")
            is_rounded &= wide not in self.unrounded
            node.replace_input_with(index, wide)
        wide_forms = retype_results(node, signature, binding)
        self.wide_forms |= wide_forms
        if not is_rounded:
            self.unrounded.update(wide_forms.values())

"""Python and symbolic numbers as 0-dim tensors."""

import itertools
import operator
from typing import Any

import torch
from torch import fx

from ..compat.fakes import fake_like
from ..compat.operators import ITEM
from ..compat.symbols import is_never_negative
from ..compat.trees import tree_leaves
from ..formats.keys import REASON_KEY, Reason
from ..rules.schemas import aten
from .editor import Editor
from .nodes import annotate, value_of

SIZE_ARITHMETIC = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.floordiv: aten.floor_divide.default,
    operator.mod: aten.remainder.Tensor,
    operator.abs: aten.abs.default,
    operator.pow: aten.pow.Tensor_Tensor,
    operator.neg: aten.neg.default,
    torch.sym_sqrt: aten.sqrt.default,
    torch.sym_max: aten.maximum.default,
    torch.sym_min: aten.minimum.default,
}


def _may_cancel(number: Any) -> bool:
    """Whether float32 could be off by more than its last digits, as in ``n / 3 - n // 3``."""
    if not isinstance(number, fx.Node) or not isinstance(value_of(number), torch.SymFloat):
        return False
    if number.target in (operator.add, operator.sub, operator.floordiv, operator.mod):
        return (
            not all(map(is_never_negative, value_of(number.args)))
            or number.target is not operator.add
        )
    return any(map(_may_cancel, number.args))


class Scalars:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._scalars: dict[tuple[Any, ...], fx.Node] = {}

    def tensor(self, number: Any, dtype: torch.dtype, reason: Reason, before: fx.Node) -> fx.Node:
        """Returns a Python number, or a node that is a symbolic one, as a 0-dim tensor."""
        like = self._a_tensor_near(before)
        key = (number if isinstance(number, fx.Node) else repr(number), dtype, like.device)
        if key not in self._scalars:
            if isinstance(value_of(number), torch.SymFloat):
                self._scalars[key] = self._float_of_sizes(number, dtype, reason, before)
            else:
                self._scalars[key] = self._scalar_tensor(number, dtype, reason, before)
        return self._scalars[key]

    def _scalar_tensor(
        self, number: Any, dtype: torch.dtype, reason: Reason, before: fx.Node
    ) -> fx.Node:
        like = self._a_tensor_near(before)
        options = {"dtype": dtype, "device": like.device}
        value = fake_like(like, dtype, zero_dim=True)
        node = self._editor.insert(before, aten.scalar_tensor.default, (number,), options, value)
        if isinstance(number, fx.Node):  # It becomes a Cast in ONNX.
            annotate(node, REASON_KEY, reason)
        return node

    def _float_of_sizes(
        self, number: fx.Node, dtype: torch.dtype, reason: Reason, before: fx.Node
    ) -> fx.Node:
        """Redoes arithmetic on sizes with tensors: the exporter would do it all in float32."""
        needs_double = dtype in (torch.float64, torch.complex128) or _may_cancel(number)
        wide = torch.float64 if needs_double else torch.float32
        if number.target is torch.sym_float:
            return self.tensor(number.args[0], dtype, reason, before)
        if number.target in (aten.item.default, ITEM) and not self._editor.draft.has_mutation:
            source = number.all_input_nodes[0]
            if not value_of(source).ndim:
                return self._editor.cast(source, dtype, reason, before)
        if number.target not in SIZE_ARITHMETIC:
            return self._scalar_tensor(number, dtype, reason, before)
        operands = [self.tensor(operand, wide, reason, before) for operand in number.args]
        op = SIZE_ARITHMETIC[number.target]
        result = self._editor.insert(before, op, operands, {}, value_of(operands[0]))
        return self._editor.cast(result, dtype, reason, before)

    @staticmethod
    def _a_tensor_near(node: fx.Node) -> torch.Tensor:
        """Finds a recorded tensor from which a new scalar takes its device and its fake mode."""
        values = (tree_leaves(n.meta.get("val")) for n in itertools.chain([node], node.graph.nodes))
        return next(v for leaves in values for v in leaves if isinstance(v, torch.Tensor))

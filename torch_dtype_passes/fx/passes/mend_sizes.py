"""Gives arithmetic on sizes Python's meaning, where the exporter's differs.

    -n // 4                 ->      (-n - -n % 4) // 4      ONNX's Div rounds toward zero
    math.ceil(n / 3)        ->      (n + 3 - 1) // 3        the exporter divides in float32
    int(n * 0.7)            ->      (n_float64 * 0.7).trunc().long().item()

Precondition: the graph is not traced again, if ``through_tensors``. A trace would take the last
form for a size that depends on data.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ...compat.operators import ITEM
from ...compat.symbols import is_never_negative
from ...rules.schemas import aten
from ..draft import Draft
from ..nodes import value_of
from ..rewriter import Rewriter

ROUNDINGS: dict[Any, Any] = {
    math.floor: aten.floor.default,
    math.ceil: aten.ceil.default,
    math.trunc: aten.trunc.default,
    torch.sym_int: aten.trunc.default,
    round: aten.round.default,
}
_COMPARISONS = {
    getattr(operator, name): getattr(aten, name).Tensor for name in "eq ne lt le gt ge".split()
}


def mend_sizes(draft: Draft, *, through_tensors: bool) -> None:
    for module in draft.modules():
        rewriter = Rewriter(draft, module.graph)
        for node in list(module.graph.nodes):
            if node.op != "call_function" or not isinstance(
                node.meta.get("val"), torch.SymInt | torch.SymBool
            ):
                continue
            result = _with_integers(node, rewriter)
            if result is None and through_tensors:
                result = _with_doubles(node, rewriter)
            if result is not None:
                result.meta["val"] = node.meta["val"]
                rewriter.replace(node, result)
        rewriter.erase_unused()


def _as_integer(number: Any) -> Any:
    """Returns the integer that a float was made from, or None."""
    if getattr(number, "target", None) is torch.sym_float:
        number = number.args[0]
    if isinstance(number, float) and number.is_integer():
        return int(number)
    return number if isinstance(value_of(number), int | torch.SymInt) else None


def _with_integers(node: fx.Node, rewriter: Rewriter) -> fx.Node | None:
    def call(function: Callable[..., Any], *args: Any) -> Any:
        result = function(*value_of(args))
        has_node = any(isinstance(arg, fx.Node) for arg in args)
        return rewriter.insert(node, function, args, {}, result) if has_node else result

    if node.target is operator.pow and type(count := node.args[1]) is int and count > 1:
        # Runtimes take Pow through float64.
        return functools.reduce(functools.partial(call, operator.mul), node.all_input_nodes * count)
    is_rounded_quotient = (
        node.target in ROUNDINGS and getattr(node.args[0], "target", None) is operator.truediv
    )
    if not is_rounded_quotient and node.target is not operator.floordiv:
        return None
    a, b = map(_as_integer, (node.all_input_nodes[0] if is_rounded_quotient else node).args)
    if a is None or b is None or node.target is round:
        return None
    if is_never_negative(value_of(a)) and is_never_negative(value_of(b)):
        a = call(operator.add, a, call(operator.sub, b, 1)) if node.target is math.ceil else a
        return call(operator.floordiv, a, b) if is_rounded_quotient else None
    if node.target not in (operator.floordiv, math.floor) or _is_multiple(a, b):
        return None
    return call(operator.floordiv, call(operator.sub, a, call(operator.mod, a, b)), b)


def _is_multiple(a: Any, b: Any) -> bool:
    """Whether ``a`` is some ``n - n % b``."""
    if getattr(a, "target", None) is not operator.sub:
        return False
    number, rest = a.args
    return getattr(rest, "target", None) is operator.mod and rest.args == (number, b)


def _with_doubles(node: fx.Node, rewriter: Rewriter) -> fx.Node | None:
    op = ROUNDINGS.get(node.target) or _COMPARISONS.get(node.target)
    if op is None or not any(isinstance(v, float | torch.SymFloat) for v in value_of(node.args)):
        return None
    numbers = [number for number in node.args if number is not None]  # `round` has no digits here.
    operands = [rewriter.scalar(number, torch.float64, "lowering", node) for number in numbers]
    is_rounding = node.target in ROUNDINGS
    result = rewriter.insert(
        node, op, operands, {}, value_of(operands[0]), dtype=None if is_rounding else torch.bool
    )
    result = rewriter.cast(result, torch.int64, "lowering", node) if is_rounding else result
    return rewriter.insert(node, ITEM, (result,), {}, None)

"""The decompositions as a table for ``ExportedProgram.run_decompositions``."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import traceback

from ..compat.onnx_exporter import default_opset
from ..compat.operators import TO_COPY, OpOverload, schema
from ..decompositions.registry import Decomposition, decompositions_with
from ..reasons import REASON_KEY, Reason
from ..rules.lattice import ARITHMETIC, convert_number
from ..rules.opmath import Opmath, Selection
from ..rules.plan import Plan, plan_call
from ..rules.rule import Rule
from ..rules.schemas import aten, bind, with_defaults
from ..rules.table import rules_with


def decomposition_table(
    opmath: bool | Opmath = False,
    *,
    rules: Mapping[OpOverload, Rule] | None = None,
    decompositions: Mapping[OpOverload, Callable[..., Any]] | None = None,
) -> dict[OpOverload, Callable[..., Any]]:
    """A new table of dtype-faithful decompositions, one function per aten overload.

    Each function promotes its operands, computes in the dtype that ``opmath`` asks for, and returns
    eager's dtype. Where an op lowers well as it is, it returns ``NotImplemented``, which makes
    ``run_decompositions`` keep the op.
    """
    selection = Selection(opmath)
    known_rules = rules_with(rules)
    entries = dict(decompositions_with(opset=default_opset()))
    # Backends fuse attention, so it stays whole until the opset is known.
    del entries[aten.scaled_dot_product_attention.default]
    entries |= decompositions_with(decompositions)
    return {
        op: functools.partial(_decompose, op, candidates, known_rules.get(op), selection)
        for op, candidates in entries.items()
    }


def _decompose(
    op: OpOverload,
    candidates: tuple[Decomposition, ...],
    rule: Rule | None,
    selection: Selection,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    arguments = with_defaults(op, bind(op, args, kwargs))
    plan = None
    if rule is not None:
        stack = (traceback.get_current_meta().get("nn_module_stack") or {}).values()
        selected = selection.names_op(op) or (rule.work != "exact" and selection.covers(stack))
        outputs = len(schema(op).returns)
        plan = plan_call(rule, arguments, outputs, opmath=selected, safety=selection.safety)
    dtype = plan.compute if plan else None
    entry = next((entry for entry in candidates if entry.applies(dtype, arguments)), None)
    if entry is None:
        return NotImplemented
    if plan is None:
        return entry(op, arguments)

    result = entry(op, _converted(arguments, plan))
    if isinstance(result, torch.Tensor):
        return _cast(result, plan.results[0], plan.reason)
    return tuple(
        _cast(r, dtype, plan.reason) for r, dtype in zip(result, plan.results, strict=True)
    )


def _converted(arguments: dict[str, Any], plan: Plan) -> dict[str, Any]:
    converted = dict(arguments)
    for name in plan.converted:
        if not plan.skips_rounding(name, arguments) or plan.compute == plan.promoted:
            converted[name] = _cast(converted[name], plan.promoted, "promotion")
        converted[name] = _cast(converted[name], plan.compute, plan.reason)
    if plan.converted and converted.get("dtype") is not None:
        converted["dtype"] = plan.compute
    return converted


def _cast(value: Any, dtype: torch.dtype | None, reason: Reason) -> Any:
    if dtype not in ARITHMETIC:
        return value
    if isinstance(value, list | tuple):
        return [_cast(item, dtype, reason) for item in value]
    if isinstance(value, int | float) and not dtype.is_complex:
        return convert_number(value, dtype)
    if not isinstance(value, torch.Tensor) or value.dtype == dtype:
        return value
    with traceback.annotate({REASON_KEY: reason}):
        return TO_COPY(value, dtype=dtype)

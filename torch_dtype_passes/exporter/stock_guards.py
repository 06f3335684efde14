"""Guards a promoted program against the faults of plain ``torch.onnx.export``.

Each function here names the one that it is for. `export` has none of them, and does not run this.
"""

import math

import torch
from torch import fx

from ..compat.operators import is_composite
from ..decompositions.factories import has_same_shape
from ..fx.draft import Draft
from ..fx.nodes import arguments_of, dtype_of, op_of, packet_of, value_of
from ..fx.passes.mend_sizes import mend_sizes
from ..fx.passes.simplify_casts import simplify_casts
from ..fx.passes.spell_out_views import spell_out_views
from ..fx.rewriter import Rewriter
from ..rules.lattice import FLOATS, HALVES, convert_number
from ..rules.schemas import CASTS, aten, functional_form, tensor_form
from ..rules.table import RULES
from .unsound_rules import keep_accumulation, keep_reshapes_around_matmul

_NEUTRAL = {aten.add: 0, aten.sub: 0, aten.mul: 1, aten.div: 1}
_UPCAST = {aten.abs, aten.absolute, aten.sum, aten.nansum, aten.prod, aten.amax, aten.amin}
_UPCAST |= {aten.cumsum, aten.cumprod, aten.trace}
_ADAPTIVE_POOLS = {aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d}
_DROPPED_BY_RETRACE = {
    aten.contiguous,
    aten.dropout,
    aten.feature_dropout,
    aten.detach,
    aten.detach_,
}


def guard_against_stock_exporter(draft: Draft) -> None:
    spell_out_views(draft)
    for module in draft.modules():
        rewriter = Rewriter(draft, module.graph)
        for node in list(module.graph.nodes):
            _keep_small_operand(node, rewriter)
            _broadcast_copied_source(node, rewriter)
            keep_accumulation(node, rewriter)
            keep_reshapes_around_matmul(node, rewriter)
        for node in module.graph.find_nodes(op="call_function", target=aten.scalar_tensor.default):
            _build_exact_double(node, rewriter)
        rewriter.erase_unused()
    mend_sizes(draft, through_tensors=False)
    _guard_outputs(draft)
    simplify_casts(draft)  # An idle cast had to stay only while it was an output.


def _build_exact_double(node: fx.Node, rewriter: Rewriter) -> None:
    """Stock rounds every Python float to float32, but folds an integer over a power of two."""
    number = node.args[0]
    if (
        dtype_of(node) != torch.float64
        or not isinstance(number, float)
        or not math.isfinite(number)
    ):
        return
    if convert_number(number, torch.float32) == number:
        return

    def exact(part: float) -> fx.Node:
        return rewriter.insert(
            node, aten.scalar_tensor.default, (part,), node.kwargs, node.meta["val"]
        )

    fraction, exponent = math.frexp(number)
    result, exponent = exact(int(fraction * 2**53)), exponent - 53
    while exponent:
        step = max(-100, min(100, exponent))  # Within float32's range.
        op = aten.mul.Tensor if step > 0 else aten.div.Tensor
        result = rewriter.insert(node, op, (result, exact(2.0 ** abs(step))), {}, node.meta["val"])
        exponent -= step
    rewriter.replace(node, result)


def _keep_small_operand(node: fx.Node, rewriter: Rewriter) -> None:
    """Its optimizer deletes ``x + 1e-9`` and ``x * 1.000001``, but only for a 0-dim constant."""
    op = op_of(node)
    neutral = _NEUTRAL.get((functional_form(op) or op).overloadpacket) if op else None
    if op is None or neutral is None or dtype_of(node) not in FLOATS or not value_of(node).ndim:
        return
    arguments = arguments_of(node)
    for name in ("self", "other"):
        operand = arguments[name]
        form = tensor_form(op, frozenset({"self", "other"}))
        if form is not None and _may_pass_for(neutral, operand, rewriter.draft):
            if not isinstance(operand, fx.Node):
                operand = rewriter.scalar(operand, value_of(node).dtype, "promotion", node)
            arguments[name] = rewriter.call(node, aten.unsqueeze.default, operand, 0)
            rewriter.set_arguments(node, form, arguments)


def _may_pass_for(neutral: int, operand: object, draft: Draft) -> bool:
    """Whether the optimizer may take the operand for 0 or 1 when it is not."""
    if not isinstance(operand, fx.Node):
        return isinstance(operand, float) and 0 < abs(operand - neutral) <= (
            2e-5 if neutral else 2e-8
        )
    while operand.target in (*CASTS, aten.lift_fresh_copy.default, aten.detach_.default):
        operand = operand.all_input_nodes[0]
    if operand.target is aten.scalar_tensor.default:
        return _may_pass_for(neutral, operand.args[0], draft)
    stored = draft.read_only_weight(operand)
    if stored is None or stored.ndim or not stored.is_floating_point():
        return False
    return draft.is_replaceable(operand) or _may_pass_for(neutral, stored.item(), draft)


def _broadcast_copied_source(copy: fx.Node, rewriter: Rewriter) -> None:
    """Its translation of ``copy_`` forgets to broadcast."""
    if copy.target is not aten.copy_.default:
        return
    destination, source = copy.args[:2]
    if has_same_shape(value_of(source), value_of(destination)):
        return
    if not isinstance(source, fx.Node):
        source = rewriter.scalar(source, value_of(copy).dtype, "promotion", copy)
    operands = (source, destination)
    copy.update_arg(1, rewriter.insert(copy, aten.expand_as.default, operands, {}, value_of(copy)))


def _guard_outputs(draft: Draft) -> None:
    """It upcasts half reductions and ``abs``, and drops the cast back if that is an output."""
    rewriter = Rewriter(draft, draft.root.graph)
    output = draft.root.graph.output_node()
    for node in output.all_input_nodes:
        if dtype_of(node) in HALVES and _may_be_upcast(node):
            clone = rewriter.insert(output, aten.clone.default, (node,), {}, node.meta["val"], node)
            output.replace_input_with(node, clone)


def _may_be_upcast(node: fx.Node) -> bool:
    while (op := op_of(node)) is not None:
        is_identity = op in CASTS and dtype_of(node.args[0]) == dtype_of(node)
        if not is_identity and op.overloadpacket not in _DROPPED_BY_RETRACE:
            break
        node = node.all_input_nodes[0]
    if op is None:
        # One result of a region, or of an op that the exporter may decompose.
        return any(
            source.target not in RULES or packet_of(source) in _ADAPTIVE_POOLS
            for source in node.all_input_nodes
        )
    if op not in RULES:  # The exporter may decompose it into anything.
        return op.namespace == "aten" or is_composite(op)
    if (functional_form(op) or op).overloadpacket in _UPCAST:
        return True
    ends_in_a_sum = RULES[op].work == "arithmetic" and is_composite(op)
    return ends_in_a_sum and value_of(node).ndim < getattr(value_of(node.args[0]), "ndim", 0)

"""Guards a promoted program against the faults of plain ``torch.onnx.export``.

Each function here names the one that it is for. `export` has none of them, and does not run this.
"""

import dataclasses
import math

import torch
from torch import fx

from ...compat.fakes import run_fake
from ...compat.operators import CHECK_ERRORS, is_composite
from ...decompositions.factories import has_same_shape
from ...formats.keys import MENDED_KEY
from ...fx.draft import Draft
from ...fx.nodes import (
    all_nodes,
    annotate,
    arguments_of,
    dtype_of,
    mutates,
    op_of,
    packet_of,
    value_of,
    values_of,
)
from ...fx.passes.guard_empty_means import guard_empty_means
from ...fx.passes.mend_sizes import mend_sizes
from ...fx.passes.simplify_casts import simplify_casts
from ...fx.passes.skip_empty_results import skip_empty_results
from ...fx.passes.spell_out_views import spell_out_views
from ...fx.rewriter import Rewriter
from ...rules.lattice import FLOATS, HALVES, convert_number
from ...rules.plan import plan_call
from ...rules.schemas import CASTS, aten, functional_form, tensor_form
from ...rules.table import RULES
from .dtypes import widen_for_stock
from .refusals import refuse_what_stock_gets_wrong
from .shapes import drop_window_in_padding, slice_dynamic_parts, use_whole_spectrum
from .unsound_rules import (
    keep_accumulation,
    keep_broadcasting_unfused,
    keep_clamps_apart,
    keep_half_batch_norm,
    keep_reshapes_around_matmul,
)

_NEUTRAL = {aten.add: 0, aten.sub: 0, aten.mul: 1, aten.div: 1}
_FOLDED = 8192  # The most elements of a constant that the optimizer folds an op on.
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


def avoid_wrong_translations(draft: Draft, opset: int) -> bool:
    """Returns whether it added ops, which are yet to be promoted."""
    before = set(all_nodes(draft.root))
    skip_empty_results(draft)
    guard_empty_means(draft)
    for module in draft.modules():
        rewriter = Rewriter(draft, module.graph)
        for check in module.graph.find_nodes(op="call_function", target=CHECK_ERRORS):
            module.graph.erase_node(check)  # No graph can raise for a singular matrix.
        for node in [node for node in module.graph.nodes if op_of(node)]:
            _quantize_as_in_eager(node, rewriter)
            drop_window_in_padding(node, rewriter, opset)
            slice_dynamic_parts(node, rewriter)
            use_whole_spectrum(node, rewriter)
    widen_for_stock(draft, opset)
    return not before.issuperset(all_nodes(draft.root))


def guard_against_stock_exporter(draft: Draft, opset: int) -> None:
    spell_out_views(draft)
    for module in draft.modules():
        rewriter, constants = Rewriter(draft, module.graph), _constants_in(draft, module.graph)
        ranges: dict[fx.Node, tuple[float, float]] = {}
        for node in [node for node in module.graph.nodes if op_of(node)]:
            _keep_small_operand(node, rewriter, constants)
            _fold_sum_in_float32(node, rewriter, constants)
            _broadcast_copied_source(node, rewriter)
            keep_accumulation(node, rewriter)
            keep_reshapes_around_matmul(node, rewriter)
            keep_clamps_apart(node, rewriter, ranges)
            keep_half_batch_norm(node, rewriter)
            if opset >= 23:
                keep_broadcasting_unfused(node, rewriter)
        for node in module.graph.find_nodes(op="call_function", target=aten.scalar_tensor.default):
            _build_exact_double(node, rewriter)
        rewriter.erase_unused()
    mend_sizes(draft, through_tensors=False)
    refuse_what_stock_gets_wrong(draft)
    _guard_outputs(draft)
    simplify_casts(draft)  # An idle cast had to stay only while it was an output.


def _build_exact_double(node: fx.Node, rewriter: Rewriter) -> None:
    """Builds a float64 number exactly.

    Stock rounds every Python float to float32, but folds an integer over a power of two.
    """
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


def _constants_in(draft: Draft, graph: fx.Graph) -> set[fx.Node]:
    """Finds what the stock optimizer may fold: small weights, and what is computed from them."""
    constants: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "call_function":
            is_constant = constants.issuperset(node.all_input_nodes)
        else:
            is_constant = (weight := draft.weight(node)) is not None and weight.numel() <= _FOLDED
        if is_constant:
            constants.add(node)
    return constants


def _keep_small_operand(node: fx.Node, rewriter: Rewriter, constants: set[fx.Node]) -> None:
    """Gives a nearly neutral constant an axis.

    The stock optimizer deletes ``x + 1e-9`` and ``x * 1.000001``, but only for a 0-dim one.
    """
    op = op_of(node)
    neutral = _NEUTRAL.get((functional_form(op) or op).overloadpacket) if op else None
    if op is None or neutral is None or dtype_of(node) not in FLOATS or node in constants:
        return
    arguments, form = arguments_of(node), tensor_form(op, frozenset({"self", "other"}))
    small = [
        name
        for name in ("self", "other")
        if _may_pass_for(neutral, arguments[name], rewriter.draft, constants)
    ]
    if form is None or not small:
        return
    is_scalar = not value_of(node).ndim
    for name in ("self", "other") if is_scalar else small:
        if not isinstance(operand := arguments[name], fx.Node):
            operand = rewriter.scalar(operand, value_of(node).dtype, "promotion", node)
        arguments[name] = rewriter.call(node, aten.unsqueeze.default, operand, 0)
    rewriter.set_arguments(node, form, arguments)
    if is_scalar:
        scalar, node.meta["val"] = (
            node.meta["val"],
            run_fake(aten.unsqueeze, (value_of(node), 0), {}),
        )
        rewriter.redirect(
            node, rewriter.insert(node.next, aten.squeeze.dim, (node, 0), {}, scalar, node)
        )


def _fold_sum_in_float32(node: fx.Node, rewriter: Rewriter, constants: set[fx.Node]) -> None:
    """Widens a sum of constants, which the stock optimizer would add up in half.

    The casts are folded away with the op.
    """
    op = op_of(node)
    if op is None or node not in constants or dtype_of(node) not in HALVES:
        return
    if (rule := RULES.get(op)) is None or rule.work == "exact" or torch.Tag.pointwise in op.tags:
        return
    plan = plan_call(rule, values_of(arguments_of(node)), opmath=True)
    if plan and not mutates(node):
        rewriter.run_in(node, dataclasses.replace(plan, reason="safety"))


def _quantize_as_in_eager(node: fx.Node, rewriter: Rewriter) -> None:
    """Quantizes as eager does.

    Stock rounds the scale to a half input's dtype, and forgets a range such as -127 to 127.
    """
    if not str(node.target).startswith("quantized_decomposed.quantize_per_"):
        return
    arguments, code = arguments_of(node), value_of(node).dtype
    node.update_arg(0, rewriter.cast(node.all_input_nodes[0], torch.float32, "safety", node))
    ends = arguments["quant_min"], arguments["quant_max"]
    if code.is_floating_point or MENDED_KEY in node.meta.get("custom", {}):
        return
    if ends == (torch.iinfo(code).min, torch.iinfo(code).max):
        return
    clamp = rewriter.insert(node.next, aten.clamp.default, (node, *ends), {}, value_of(node), node)
    rewriter.redirect(node, clamp)
    annotate(node, MENDED_KEY, "range")


def _may_pass_for(neutral: int, operand: object, draft: Draft, constants: set[fx.Node]) -> bool:
    """Whether the optimizer may take the operand for 0 or 1 when it is not."""
    if not isinstance(operand, fx.Node):
        return isinstance(operand, float) and 0 < abs(operand - neutral) <= (
            2e-5 if neutral else 2e-8
        )
    while operand.target in (*CASTS, aten.lift_fresh_copy.default, aten.detach_.default):
        operand = operand.all_input_nodes[0]
    if operand.target is aten.scalar_tensor.default:
        return _may_pass_for(neutral, operand.args[0], draft, constants)
    if operand.op == "call_function":  # Only the optimizer will know its value.
        return operand in constants and dtype_of(operand) in FLOATS and not value_of(operand).ndim
    stored = draft.read_only_weight(operand)
    if stored is None or stored.ndim or not stored.is_floating_point():
        return False
    return draft.is_replaceable(operand) or _may_pass_for(neutral, stored.item(), draft, constants)


def _broadcast_copied_source(copy: fx.Node, rewriter: Rewriter) -> None:
    """Broadcasts the source of a ``copy_``, which the stock translation forgets to do."""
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
    """Protects the dtypes of outputs.

    Stock upcasts half reductions and ``abs``, and drops the cast back if that is an output.
    """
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
    ranks = (getattr(value, "ndim", 0) for value in value_of(node.all_input_nodes))
    return ends_in_a_sum and value_of(node).ndim < max(ranks, default=0)

"""The nodes that must stay in float32 whatever the error on the samples says, and why."""

import operator
from collections.abc import Iterator, Mapping

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from ..fx.nodes import arguments_of, dtype_of, op_of
from ..fx.program_draft import ProgramDraft
from ..rules.lattice import name_of
from ..rules.schemas import CASTS, aten
from ..rules.table import RULES
from .candidates import Candidate
from .ranges import ATTENTION, Ranges

# Inputs that were not among the samples may give values this many times larger, or smaller.
HEADROOM = 4

_SUMS = {aten.add, aten.sub, aten.rsub, aten.mul, aten.div}
_SOFTMAXES = {aten.softmax, aten._softmax, aten._safe_softmax, aten.log_softmax, aten._log_softmax}
_BOUNDED = _SOFTMAXES | {aten.sin, aten.cos, aten.tanh, aten.sigmoid}
_MAGNITUDES = {
    aten.mean,
    aten.sum,
    aten.pow,
    aten.square,
    aten.abs,
    aten.sqrt,
    aten.linalg_vector_norm,
}


def find_hazards(
    draft: ProgramDraft, candidates: Mapping[fx.Node, Candidate], ranges: Ranges, half: torch.dtype
) -> dict[fx.Node, str]:
    info, name = torch.finfo(half), name_of(half)
    high, low = info.max / HEADROOM, info.tiny
    kept: dict[fx.Node, str] = {}
    huge, tiny = [], []
    for node, candidate in candidates.items():
        rule = candidate.plan.rule
        operands = node.all_input_nodes[:3] if node.target is ATTENTION else node.all_input_nodes
        sizes = [ranges.largest.get(value, 0.0) for value in (node, *operands)]
        numbers = list(_numbers(node, candidate))
        if max(sizes) > high:
            kept[node] = f"values reach {max(sizes):.2g}, too near the limit of {name}"
        elif ranges.scores.get(node, 0.0) > high:
            kept[node] = (
                f"attention scores reach {ranges.scores[node]:.2g}, too near the limit of {name}"
            )
        elif any(0 < size < low * HEADROOM for size in sizes):
            kept[node] = f"values are too small for {name}"
        elif rule.hazard and (rule.hazard != "overflow" or half == torch.float16):
            kept[node] = f"its intermediates are not safe in {name}"
        if any(high < number < float("inf") for number in numbers):
            huge.append(node)
            kept.setdefault(node, f"a constant is too large for {name}")
        is_shift = _packet(node) in (aten.add, aten.clamp, aten.clamp_min, aten.maximum)
        if any(0 < number < low for number in (*numbers, *(sizes[1:] if is_shift else ()))):
            tiny += [node] if is_shift else []
            kept.setdefault(node, f"a constant is too small for {name}")

    huge += [
        node for node, size in ranges.largest.items() if size > high and not node.all_input_nodes
    ]
    for why, nodes in (
        ("it carries an attention mask", _masked(draft, set(huge))),
        ("it is part of a formula with a small epsilon", _around_epsilons(tiny)),
        (f"positions and sizes outgrow what {name} holds exactly", _positional(draft)),
    ):
        kept = {node: why for node in nodes if node in candidates} | kept
    return kept


def _packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _work(node: fx.Node) -> str | None:
    op = op_of(node)
    return RULES[op].work if op is not None and op in RULES else None


def _moves_values(node: fx.Node) -> bool:
    return node.target is operator.getitem or _work(node) == "exact"


def _numbers(node: fx.Node, candidate: Candidate) -> Iterator[float]:
    """The magnitudes of the constants that half would round."""
    rule = candidate.plan.rule
    is_one_onnx_op = "first" in rule.results and not rule.hazard  # Its epsilon stays float32.
    for name, value in arguments_of(node).items():
        is_operand = name in rule.arguments and isinstance(value, int)
        if is_operand or (isinstance(value, float) and not is_one_onnx_op):
            yield abs(value)


def _masked(draft: ProgramDraft, sources: set[fx.Node]) -> set[fx.Node]:
    """From a huge constant to the softmax that takes it, even if no sample had any padding."""
    nodes = list(draft.root.graph.nodes)
    carriers = {node for node in nodes if _moves_values(node) or _packet(node) in _SUMS}
    reached = set(sources)
    for node in nodes:
        if (
            node in carriers
            and dtype_of(node) == torch.float32
            and not reached.isdisjoint(node.all_input_nodes)
        ):
            reached.add(node)
    masked = set()
    for node in reversed(nodes):
        if (_packet(node) in _SOFTMAXES and node.args[0] in reached) or (
            node in reached
            and any(
                user in masked or (user.target is ATTENTION and node not in user.args[:3])
                for user in node.users
            )
        ):
            masked.add(node)
    return masked


def _around_epsilons(shifts: list[fx.Node]) -> set[fx.Node]:
    """All of ``x / sqrt(mean(x * x) + eps)``: rounding the sum would lose the epsilon again."""
    found = set(shifts)
    pending = list(shifts)
    while pending:
        for operand in pending.pop().all_input_nodes:
            is_square = _packet(operand) is aten.mul and len(operand.all_input_nodes) == 1
            if (
                operand not in found
                and len(operand.users) == 1
                and (is_square or _packet(operand) in _MAGNITUDES)
            ):
                found.add(operand)
                pending.append(operand)
    pending, seen = list(shifts), set()
    while pending:
        for user in pending.pop().users:
            found.add(user)
            floats = [
                operand for operand in user.all_input_nodes if dtype_of(operand) == torch.float32
            ]
            is_unary = len(floats) == 1 or _packet(user) is aten.expand_as
            if user not in seen and is_unary and _packet(user) not in (*_BOUNDED, aten.log):
                seen.add(user)
                pending.append(user)
    return found


def _positional(draft: ProgramDraft) -> set[fx.Node]:
    """Float arithmetic on integers and sizes, up to where it is bounded or meets activations."""
    static = {node for node in draft.inputs if draft.weight(node) is not None}
    counted: set[fx.Node] = set()  # Made of integers and constants only.
    growing: set[fx.Node] = set()  # Those of them that grow with a size.
    found = set()
    for node in draft.root.graph.nodes:
        floats = [operand for operand in node.all_input_nodes if dtype_of(operand) == torch.float32]
        if node.op != "call_function":
            continue
        is_size = node.target is aten.scalar_tensor.default and node.all_input_nodes
        if is_size or _packet(node) is aten.arange or not growing.isdisjoint(node.all_input_nodes):
            is_pure = all(operand in counted or operand in static for operand in floats)
            if (
                is_pure
                and dtype_of(node) not in (None, torch.bool)
                and _packet(node) not in _BOUNDED
            ):
                growing.add(node)
            if not growing.isdisjoint(floats):
                found.add(node)
        is_integer_cast = node.target in CASTS and dtype_of(node.args[0]) in (
            torch.int32,
            torch.int64,
        )
        if is_integer_cast or (node in growing and not floats):
            counted.add(node)
        elif all(operand in static for operand in node.all_input_nodes):
            static.add(node)
        elif any(o in counted for o in floats) and all(o in counted or o in static for o in floats):
            if _is_learned_layer(node, draft):
                growing.discard(node)
                continue
            found.add(node)
            if _packet(node) not in _BOUNDED:
                counted.add(node)
    return found


def _is_learned_layer(node: fx.Node, draft: ProgramDraft) -> bool:
    kinds = (
        draft.inputs[operand].kind for operand in node.all_input_nodes if operand in draft.inputs
    )
    return _work(node) == "contraction" and InputKind.PARAMETER in kinds

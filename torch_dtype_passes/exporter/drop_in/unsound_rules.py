"""Writes some patterns so that the stock optimizer's unsound rules for them do not match."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx

from ...fx.nodes import arguments_of, dtype_of, op_of, packet_of, value_of
from ...fx.rewriter import Rewriter
from ...rules.lattice import HALVES
from ...rules.schemas import CASTS, aten, functional_form, written_arguments
from ...rules.table import RULES

_MATMULS = {aten.matmul.default, aten.bmm.default, aten.mm.default}
_RESHAPES = {
    aten.view,
    aten.reshape,
    aten._unsafe_view,
    aten.flatten,
    aten.unflatten,
    aten.view_as,
    aten.reshape_as,
}
_COPIES = {aten.clone, aten.contiguous, aten.alias, aten.detach, aten.expand, aten.dropout}
# For each op that limits its operand, the limits that it has without arguments.
_CLAMPS = {
    **dict.fromkeys((aten.clamp, aten.clip, aten.clamp_min, aten.clamp_max), (-math.inf, math.inf)),
    aten.hardtanh: (-1, 1),
    aten.relu: (0, math.inf),
    aten.relu6: (0, 6),
}
_NO_OPS = _COPIES | _RESHAPES | {cast.overloadpacket for cast in CASTS}


def keep_accumulation(node: fx.Node, rewriter: Rewriter) -> None:
    """Hides an accumulating scatter into rows 0 to n - 1.

    The stock optimizer takes it for an assignment.

    Rows -n to -1 are the same rows.
    """
    op = op_of(node)
    functional = op and (functional_form(op) or op)
    if (
        op is None
        or functional not in (aten.index_add.default, aten.index_put.default)
        or "out" in node.kwargs
    ):
        return
    arguments = arguments_of(node)
    x = value_of(arguments["self"])
    if functional is aten.index_add.default:
        indices = [None] * (arguments["dim"] % max(x.ndim, 1)) + [arguments["index"]]
        source, alpha = arguments["source"], arguments.get("alpha", 1)
    else:
        indices, source, alpha = list(arguments["indices"]), arguments["values"], 1
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if (
        len(given) != 1
        or not arguments.get("accumulate", functional is aten.index_add.default)
        or not x.ndim
    ):
        return
    ((dim, index),) = given
    rows = x.shape[dim]
    is_counted_back = (
        index.target is aten.remainder.Scalar and index.args[1] == -rows
        if type(rows) is int
        else True
    )
    if is_counted_back or dtype_of(index) != torch.int64 or _static_shape(index) != (rows,):
        return
    # The remainder is 0 for row 0 and negative for the others, which is enough not to match.
    indices[dim] = rewriter.call(node, aten.remainder.Scalar, index, -rows)
    if alpha != 1:
        source = rewriter.call(node, aten.mul.Tensor, source, alpha)
    put = aten.index_put_.default if written_arguments(op) else aten.index_put.default
    rewriter.set_arguments(
        node,
        put,
        {"self": arguments["self"], "indices": indices, "values": source, "accumulate": True},
    )


def keep_reshapes_around_matmul(node: fx.Node, rewriter: Rewriter) -> None:
    """Hides the reshapes around a matmul.

    The stock optimizer drops them whenever the result's shape stays the same.

    An added axis after the matmul hides the last reshape from it.
    """
    if node.target not in _MATMULS:
        return
    a, b = (_static_shape(operand) for operand in node.args)
    wanted = {_static_shape(user) for user in _reshapes_after(node)}
    if a is None or b is None or not wanted:
        return
    for flat_a in map(_static_shape, _reshaped_from(node.args[0])):
        for flat_b in (b, *map(_static_shape, _reshaped_from(node.args[1]))):
            # With one matrix on the right, only the rows are regrouped, which is sound.
            is_sound = flat_b == b and len(b) == 2
            if not is_sound and _product_shape(flat_a, flat_b) in wanted - {None}:
                for user in [
                    u for u in _reshapes_after(node) if packet_of(u.args[0]) not in _RESHAPES
                ]:
                    _hide_input(user, rewriter)
                return


def keep_clamps_apart(
    node: fx.Node, rewriter: Rewriter, ranges: dict[fx.Node, tuple[float, float]]
) -> None:
    """Separates successive clamps, which the stock optimizer merges even if they do not overlap.

    ``ranges`` holds those of the earlier clamps.
    """
    op = op_of(node)
    usual = _CLAMPS.get((functional_form(op) or op).overloadpacket) if op else None
    if usual is None:
        return
    given = arguments_of(node)
    limits = [given.get(name, given.get(f"{name}_val")) for name in ("min", "max")]
    low, high = (usual[i] if limit is None else limit for i, limit in enumerate(limits))
    if isinstance(low, fx.Node) or isinstance(high, fx.Node):
        low, high = math.inf, -math.inf  # A constant that may be anything meets no range.
    if (earlier := ranges.get(_behind(node.args[0], _NO_OPS))) is not None:
        if max(low, earlier[0]) <= min(high, earlier[1]):
            low, high = max(low, earlier[0]), min(high, earlier[1])
        else:
            _keep_apart(node, node.all_input_nodes[0], rewriter)
    ranges[node] = low, high


def keep_half_batch_norm(node: fx.Node, rewriter: Rewriter) -> None:
    """Hides a half batch norm.

    The stock optimizer folds it into the layer before it in the weights' dtype, where a small eps
    is 0.
    """
    if "batch_norm" not in str(node.target) or (dtype := dtype_of(node.args[0])) not in HALVES:
        return
    is_coarse = dtype == torch.bfloat16 or arguments_of(node).get("eps", 1) < 1e-5
    source = _behind(node.args[0], _NO_OPS).target
    if is_coarse and source in RULES and RULES[source].work == "contraction":
        _keep_apart(node, node.all_input_nodes[0], rewriter)


def keep_broadcasting_unfused(node: fx.Node, rewriter: Rewriter) -> None:
    """Hides RMS norms and rotary embeddings that broadcast.

    From opset 23 the stock optimizer fuses them into ops that do not.
    """
    if node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return
    for factor, other in (node.all_input_nodes, node.all_input_nodes[::-1]):
        shape, inner = value_of(other).shape if dtype_of(other) else (), _behind(factor, _NO_OPS)
        if inner.target is aten.mul.Tensor and aten.rsqrt in map(packet_of, inner.all_input_nodes):
            x = (_behind(operand, _NO_OPS) for operand in inner.all_input_nodes)
            is_plain = str(shape) == str(value_of(inner).shape[-1:]) and dtype_of(other) in map(
                dtype_of, x
            )
            if not is_plain or dtype_of(other) == torch.float64:
                _keep_apart(node, factor, rewriter)
        elif packet_of(inner) is aten.unsqueeze and len(shape) == 4:
            angles = _behind(inner.args[0], _NO_OPS | {aten.mul})
            broadcasts = str(value_of(inner).shape[::2]) != str(shape[::2])
            if packet_of(angles) is aten.cos and (broadcasts or dtype_of(other) == torch.float64):
                _keep_apart(inner, inner.all_input_nodes[0], rewriter)


def _behind(node: Any, packets: Collection[Any]) -> Any:
    while packet_of(node) in packets and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def _keep_apart(node: fx.Node, operand: fx.Node, rewriter: Rewriter) -> None:
    """Adds an axis and takes it away again. That copies nothing, and no rule looks through it."""
    wider = rewriter.call(node, aten.unsqueeze.default, operand, -1)
    node.replace_input_with(operand, rewriter.call(node, aten.squeeze.dim, wider, -1))


def _hide_input(reshape: fx.Node, rewriter: Rewriter) -> None:
    reshape.target, reshape.kwargs = aten.reshape.default, {}
    reshape.args = (
        rewriter.call(reshape, aten.unsqueeze.default, reshape.args[0], 0),
        list(value_of(reshape).shape),
    )


def _static_shape(node: Any) -> tuple[int, ...] | None:
    shape = tuple(value_of(node).shape)
    return shape if all(type(size) is int for size in shape) else None


def _reshaped_from(node: Any) -> Iterator[fx.Node]:
    while packet_of(node) in _RESHAPES | _COPIES:
        is_reshape, node = packet_of(node) in _RESHAPES, node.args[0]
        if is_reshape:
            yield node


def _reshapes_after(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if packet_of(user) in _RESHAPES | _COPIES and user.args[0] is node:
            yield from [user] if packet_of(user) in _RESHAPES else ()
            yield from _reshapes_after(user)


def _product_shape(a: tuple[int, ...] | None, b: tuple[int, ...] | None) -> tuple[int, ...] | None:
    if not a or not b:
        return None
    try:
        return tuple((torch.empty(a, device="meta") @ torch.empty(b, device="meta")).shape)
    except RuntimeError:
        return None

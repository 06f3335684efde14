"""Writes two patterns so that the stock optimizer's unsound rules for them do not match."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ..fx.nodes import arguments_of, dtype_of, op_of, packet_of, value_of
from ..fx.rewriter import Rewriter
from ..rules.schemas import aten, functional_form, written_arguments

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


def keep_accumulation(node: fx.Node, rewriter: Rewriter) -> None:
    """It takes a scatter into rows 0 to n - 1 for an assignment, even one that adds.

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
    """It drops the reshapes around a matmul whenever the result's shape stays the same.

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

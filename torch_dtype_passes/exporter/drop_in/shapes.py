"""Writes other ops for those whose shapes ONNX or the stock optimizer infers wrongly.

`export` mends the same faults on the ONNX graph.
"""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor, fx

from ...compat.operators import COMPLEX_FFT, INVERSE_REAL_FFT, REAL_FFT, OpOverload
from ...decompositions.registry import along
from ...fx.expansion import Expander
from ...fx.nodes import arguments_of, dtype_of, op_of, packet_of, value_of
from ...fx.rewriter import Rewriter
from ...rules.schemas import aten, call_by_name, with_defaults
from .refusals import only_for_export


def _replace(node: fx.Node, function: Any, rewriter: Rewriter) -> None:
    result, _ = Expander().expand(rewriter, node, node.target, function, arguments_of(node))
    rewriter.replace(node, result)


def drop_window_in_padding(node: fx.Node, rewriter: Rewriter, opset: int) -> None:
    """Drops a last window that starts in the padding, as eager does with ``ceil_mode``.

    ONNX does so only from opset 22.
    """
    op = op_of(node)
    if op is None or opset >= 22 or "_pool" not in op.__name__ or "backward" in op.__name__:
        return
    arguments = with_defaults(op, arguments_of(node))
    if not arguments.get("ceil_mode"):
        return
    rank, result = int(op.__name__.partition("_pool")[2][0]), value_of(node)
    sizes = value_of(arguments["self"]).shape[-rank:]
    counts = (result if dtype_of(node) else result[0]).shape[-rank:]
    arguments["stride"] = arguments["stride"] or arguments["kernel_size"]
    options = {
        name: (list(given) if isinstance(given, list | tuple) else [given]) * rank
        for name in ("kernel_size", "stride", "padding", "dilation")
        if (given := arguments.get(name)) is not None
    }
    dropping, rounding_up = list[int](), list[int]()
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        kernel, stride, padding, *dilation = (values[axis] for values in options.values())
        room = size + 2 * padding - (kernel - 1) * math.prod(dilation) - 1
        if type(size) is not int or room % stride:
            (dropping if type(size) is int and count == room // stride + 1 else rounding_up).append(
                axis
            )
    if dropping and not rounding_up:
        rewriter.set_arguments(node, op, arguments | {"ceil_mode": False})
    elif dropping and (not dtype_of(node) or arguments.get("divisor_override")):
        raise only_for_export(node, "would count a window that starts in the padding")
    elif dropping:
        _replace(node, functools.partial(_pooled_in_turn, op, options, dropping, rank), rewriter)


def _pooled_in_turn(
    op: OpOverload, options: dict[str, list[int]], dropping: list[int], rank: int, call: Any
) -> Tensor:
    """Pools first over the axes that round down, and then over the others."""
    x = call["self"]
    for ceil_mode in (False, True):
        own = {
            name: [
                values[i] if (i in dropping) != ceil_mode else int(name != "padding")
                for i in range(rank)
            ]
            for name, values in options.items()
        }
        x = call_by_name(op, call | own | {"self": x, "ceil_mode": ceil_mode})
    return x


def slice_dynamic_parts(node: fx.Node, rewriter: Rewriter) -> None:
    """Writes a split as slices.

    The stock optimizer crashes on one whose parts have dynamic sizes.
    """
    if packet_of(node) not in (aten.chunk, aten.split, aten.split_with_sizes):
        return
    dim = arguments_of(node).get("dim", 0)
    if any(type(part.shape[dim]) is not int for part in value_of(node)):
        _replace(node, functools.partial(_sliced, len(value_of(node)), dim), rewriter)


def _sliced(count: int, dim: int, call: Any) -> list[Tensor]:
    x, sizes = call["self"], call.get("split_sizes", call.get("split_size"))
    if sizes is None:
        sizes = (x.shape[dim] + call["chunks"] - 1) // call["chunks"]
    ends = [0, *itertools.accumulate(sizes if isinstance(sizes, list | tuple) else [sizes] * count)]
    if count == call.get("chunks"):  # torch 2.9 would assume that the last chunk is a full one.
        ends[-1] = x.shape[dim]
    return [aten.slice(x, dim, *bounds) for bounds in itertools.pairwise(ends)]


def use_whole_spectrum(node: fx.Node, rewriter: Rewriter) -> None:
    """Transforms the whole spectrum.

    At a dynamic length, ONNX infers one length for a real signal and for half its spectrum.
    """
    if node.target is INVERSE_REAL_FFT and isinstance(node.args[3], fx.Node):
        _replace(node, _from_whole_spectrum, rewriter)
    elif node.target is REAL_FFT and node.args[3]:
        arguments = arguments_of(node)
        if type(value_of(arguments["self"]).shape[arguments["dim"][-1]]) is not int:
            _replace(node, _half_of_whole_spectrum, rewriter)


def _half_of_whole_spectrum(call: Any) -> Tensor:
    x, dims, norm, _ = call.values()
    pairs = torch.view_as_real(REAL_FFT(x, dims, norm, False))
    half = aten.slice(pairs, dims[-1], 0, x.shape[dims[-1]] // 2 + 1)
    return torch.view_as_complex(half.clone(memory_format=torch.contiguous_format))


def _from_whole_spectrum(call: Any) -> Tensor:
    x, (*others, dim), norm, length = call.values()
    x = COMPLEX_FFT(x, others, norm, False) if others else x
    places = torch.arange(length, device=x.device)
    pairs = torch.view_as_real(x).index_select(dim, places.minimum(length - places))
    real, imaginary = (pairs.select(-1, part) for part in (0, 1))
    imaginary = torch.where(along(places * 2 > length, dim, x.ndim), -imaginary, imaginary)
    whole = torch.view_as_complex(torch.stack([real, imaginary], -1))
    return torch.view_as_real(COMPLEX_FFT(whole, [dim], norm, False)).select(-1, 0)

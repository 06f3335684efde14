"""What plain ``torch.onnx.export`` gets wrong in any form, and only `export` gets right."""

import math
import operator
import re
from typing import Any

import torch
from torch import fx

from ...compat.fake_kernels import RECURRENT_LAYERS
from ...errors import DtypeError
from ...fx.draft import Draft
from ...fx.nodes import (
    all_nodes,
    dtype_of,
    has_a_dynamic_length,
    is_cast,
    origin_of,
    packet_of,
    value_of,
)
from ...fx.passes.mend_sizes import ROUNDINGS
from ...rules.lattice import INTEGRAL
from ...rules.schemas import aten


def _fixes_a_length(node: fx.Node) -> bool:
    if node.target not in RECURRENT_LAYERS:
        return False
    return has_a_dynamic_length(node) and any(n.args[1] == 0 and n.users for n in node.users)


def _casts_a_complex_tensor(node: fx.Node) -> bool:
    source = dtype_of(node.args[0]) if is_cast(node) else None
    return source is not None and source.is_complex


def _needs_floats(node: fx.Node) -> bool:
    if not node.args or (dtype := dtype_of(node.args[0])) not in INTEGRAL:
        return False
    name = getattr(packet_of(node), "__name__", "")
    if "max_pool" in name:
        return dtype not in (torch.int8, torch.uint8)
    return bool(re.match(r"conv(?!ert)|geometric|\w*avg_pool", name))


def _finds_in_a_scalar(node: fx.Node) -> bool:
    return packet_of(node) in (aten.nonzero, aten.argwhere) and not value_of(node.args[0]).ndim


def _rounds_an_inexact_size(node: fx.Node) -> bool:
    if node.target not in ROUNDINGS or _is_exact_in_float32(node.args[0]):
        return False
    product: Any = node.args[0]
    factors = [factor for factor in getattr(product, "args", ()) if isinstance(factor, float)]
    if len(factors) != 1 or product.target is not operator.mul or node.target in (math.ceil, round):
        return True
    sizes = torch.arange(2**16, device="cpu")
    single, double = ((sizes.to(d) * factors[0]).long() for d in (torch.float32, torch.float64))
    return not (single.equal(double) and all(map(_is_exact_in_float32, product.all_input_nodes)))


def _is_exact_in_float32(number: object) -> bool:
    """Whether float32 computes the scaled size exactly.

    A size times 0.5 is exact, but one times 0.7 can fall on the other side of a whole number.
    """
    if not isinstance(number, fx.Node):
        return not isinstance(number, float) or (number * 256).is_integer()
    if not isinstance(value_of(number), torch.SymFloat) or dtype_of(number.args[0]):
        return True
    is_plain = number.target in (torch.sym_float, operator.add, operator.sub, operator.mul)
    return (is_plain or number.target is operator.truediv) and all(
        map(_is_exact_in_float32, number.args)
    )


_FAULTS = {
    _fixes_a_length: "would fix the length of its output at the example's",
    _casts_a_complex_tensor: "cannot change the dtype of a complex tensor",
    _needs_floats: "would write an ONNX op that takes no integers",
    _finds_in_a_scalar: "would give a 0-dim tensor a coordinate",
    _rounds_an_inexact_size: "would compute this size in float32, and be off by one at some sizes",
}


def refuse_what_stock_gets_wrong(draft: Draft) -> None:
    for node in all_nodes(draft.root):
        for is_wrong, fault in _FAULTS.items():
            if is_wrong(node):
                raise only_for_export(node, fault)


def only_for_export(node: fx.Node, fault: str) -> DtypeError:
    problem = f"plain torch.onnx.export {fault}"
    return DtypeError.at(origin_of(node), problem, "Use torch_dtype_passes.export")

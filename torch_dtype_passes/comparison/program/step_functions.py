"""Finds the step functions, at which a small float error flips a result, and perturbs them."""

from typing import Any

import torch
from torch import fx

from ...fx.interpreter import tensors_in
from ...fx.nodes import arguments_of, op_of, written_by
from ...rules.lattice import FLOATS
from ...rules.mask_values import MASK_SIZE
from ...rules.schemas import CASTS, aten
from .runs import Operands

_STEPWISE = """floor ceil round trunc fix frac sign sgn heaviside floor_divide remainder fmod histc
threshold hardshrink lt le gt ge""".split()
_EQUALITY = ("eq", "ne")


def stepped_operands(node: fx.Node, operands: Operands) -> list[torch.Tensor]:
    """Returns the floats that the op turns into steps. For most ops there are none."""
    if op_of(node) is None:
        is_stepwise = _gives_integers(node) and bool(written_by(node))  # It has a subgraph.
    else:
        rounds = _name_of(node) in (*_STEPWISE, *_EQUALITY) or arguments_of(node).get(
            "rounding_mode"
        )
        is_stepwise = bool(rounds) or _gives_integers(node)
    if not is_stepwise:
        return []
    floats = [t for t in tensors_in(operands) if t.dtype in FLOATS and t.numel()]
    if node.target in CASTS or node.target is aten.copy_.default:
        # Whole numbers held in a float were rounded earlier, and that is where they flip.
        return [t for t in floats if node.meta["val"].dtype == torch.bool or t.frac().any()]
    # One side of `==` is enough to move, and only then can the two meet.
    return sorted(floats, key=torch.numel)[-1:] if _name_of(node) in _EQUALITY else floats


def scale_of(value: torch.Tensor) -> torch.Tensor:
    """Returns each element's size, but at least the typical one. Errors are relative to that."""
    size = value.abs().nan_to_num(0, 0, 0)
    usual = size[value > -MASK_SIZE]
    return size.clamp(min=usual.square().mean().sqrt().item() if usual.numel() else 0)


def perturbed(node: fx.Node, operands: Operands, value: torch.Tensor, by: Any) -> torch.Tensor:
    """Returns ``value`` with a relative error of ``by``.

    Operands of ``==`` become equal if they come that near.
    """
    step = (by * scale_of(value)).to(value.dtype)
    if _name_of(node) in _EQUALITY:
        first, second = operands[0][:2]
        other = second if value is first else first
        gap = (other - value).abs()
        if gap.shape == value.shape:
            return torch.where((gap > 0) & (gap <= step.abs()), other, value + step)
    return value + step


def _name_of(node: fx.Node) -> str:
    op = op_of(node)
    return op.overloadpacket.__name__.rstrip("_") if op else ""


def _gives_integers(node: fx.Node) -> bool:
    results = tensors_in(node.meta.get("val"))
    return any(not (t.is_floating_point() or t.is_complex()) for t in results)

"""How a factor on a call's arguments comes out in its result, as the table of kinds has it."""

import operator

from torch import fx

from ..fx.nodes import arguments_of, op_of
from .view.aten_kinds import POWERS, kind_of, name_of, roles_of
from .view.kinds import Kind, Role


def _kind(node: fx.Node) -> Kind:
    op = op_of(node)
    return (op and kind_of(op)) or Kind.OTHER


def _names(node: fx.Node, *roles: Role) -> list[str]:
    op = op_of(node)
    return [name for name, role in roles_of(op).items() if role in roles] if op else []


def alike_arguments(node: fx.Node) -> list[str] | None:
    """The arguments that share the result's factor, or None if the op is not of that kind."""
    if _kind(node) not in Kind.KEEPS_A_FACTOR or arguments_of(node).get("ord") == 0:
        return None
    return _names(node, Role.DATA)


def is_part(node: fx.Node) -> bool:
    return node.target is operator.getitem and alike_arguments(node.all_input_nodes[0]) is not None


def product_arguments(node: fx.Node) -> tuple[dict[str, int], str | None] | None:
    """The factors, each with its power, and the term that is added."""
    if _kind(node) not in Kind.MULTIPLY | Kind.DIVIDE | Kind.PRODUCT:
        return None
    powers = dict.fromkeys(_names(node, Role.DATA, Role.WEIGHT), 1)
    powers |= dict.fromkeys(_names(node, Role.DIVISOR), -1)
    return powers, next(iter(_names(node, Role.BIAS)), None)


def power_of(node: fx.Node) -> float | None:
    op = op_of(node)
    if op is None or _kind(node) not in Kind.POWER | Kind.SPREAD:
        return None
    exponent = POWERS.get(name_of(op), arguments_of(node).get("exponent"))
    return exponent if isinstance(exponent, int | float) else None


def is_norm(node: fx.Node) -> bool:
    """Whether it takes the factor out, once its epsilon has the factor's square."""
    is_single = not isinstance(node.meta["val"], tuple | list)
    return _kind(node) is Kind.NORM and is_single and arguments_of(node).get("running_mean") is None


def is_blind(node: fx.Node) -> bool:
    """Whether it reads only the shape or the dtype of its operands."""
    return _kind(node) in Kind.SIZE | Kind.FILL

"""Conditions on the sizes of a program's inputs, written as Python: ``x.shape[0] % 2 == 0``."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...compat.size_assumptions import Level

# A number, the name of a size, or a function followed by its operands.
Term = int | float | str | tuple[Any, ...]

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Not: torch.sym_not,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": operator.abs,
    "float": torch.sym_float,
    "max": torch.sym_max,
    "min": torch.sym_min,
    "round": round,
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.sqrt": torch.sym_sqrt,
    "math.trunc": math.trunc,
}
_FUNCTIONS |= {f"torch.sym_{name}": _FUNCTIONS[name] for name in ("float", "max", "min")}


@dataclass(frozen=True)
class Condition:
    """What a trace relied on, and the line of source that did, if that is known."""

    text: str
    level: Level = Level.OP
    source: str = ""

    @property
    def term(self) -> Term:
        return parsed(self.text)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            return bool(evaluated(self.term, sizes))
        except (ArithmeticError, ValueError):  # Such as a division by a size of 0.
            return False

    def __str__(self) -> str:
        return f"{self.source or 'The program'} was traced only for {self.text}"


@functools.lru_cache(maxsize=4096)
def parsed(text: str) -> Term:
    """Raises NotImplementedError for anything but arithmetic on sizes."""
    return _term(ast.parse(text, mode="eval").body)


def _term(node: ast.expr) -> Term:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name() | ast.Subscript():
            return ast.unparse(node)
        case ast.UnaryOp(op, value) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], _term(value)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
            type(op) in _OPERATORS
        ):
            return _OPERATORS[type(op)], _term(left), _term(right)
        case ast.BoolOp(op, values):
            return _chained(_OPERATORS[type(op)], values)
        case ast.Call(name, values) if function := _FUNCTIONS.get(ast.unparse(name)):
            return _chained(function, values) if values[1:] else (function, _term(values[0]))
    raise NotImplementedError(f"{ast.unparse(node)} is no arithmetic on sizes")


def _chained(function: Callable[..., Any], values: list[ast.expr]) -> Term:
    return functools.reduce(lambda left, right: (function, left, right), map(_term, values))


def evaluated(
    term: Term,
    sizes: Mapping[str, Any],
    call: Callable[..., Any] = lambda function, *operands: function(*operands),
) -> Any:
    """Evaluates the expression. With another ``call``, the sizes may be the nodes of a graph."""
    if isinstance(term, tuple):
        return call(term[0], *(evaluated(operand, sizes, call) for operand in term[1:]))
    return sizes[term] if isinstance(term, str) else term


def leaves(term: Term) -> Iterator[int | float | str]:
    if isinstance(term, tuple):
        for operand in term[1:]:
            yield from leaves(operand)
    else:
        yield term

"""An einsum whose operands broadcast in ways that ONNX's does not."""

import string
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...rules.schemas import aten
from ..registry import corrects, is_static

Terms = list[tuple[str, Tensor]]


def _parsed(equation: str, tensors: Sequence[Tensor]) -> tuple[Terms, str]:
    """Returns each operand with its term, and the result's term."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    terms = list(zip(given.split(","), tensors, strict=True))
    return terms, result if arrow else "..." + "".join(once)


def _hidden_axes(term: str, x: Tensor) -> int:
    return x.ndim - len(term.replace("...", ""))


def _spelled_out(terms: Terms, result: str) -> tuple[Terms, str]:
    """Replaces each ellipsis by a letter for each of its axes."""
    used, most = "".join(term for term, _ in terms), max(_hidden_axes(*term) for term in terms)
    spare = "".join(letter for letter in string.ascii_letters if letter not in used)[:most]
    terms = [(term.replace("...", spare[most - _hidden_axes(term, x) :]), x) for term, x in terms]
    return terms, result.replace("...", spare)


def _broadcast_letters(terms: Terms) -> set[str]:
    axes = [(letter, n) for term, x in terms for letter, n in zip(term, x.shape, strict=True)]
    single = {letter for letter, size in axes if is_static(size, 1)}
    return {letter for letter, size in axes if letter in single and not is_static(size, 1)}


def _is_not_for_onnx(arguments: Any) -> bool:
    """Whether ONNX's Einsum cannot do the call.

    There only ellipses broadcast, they must be of one rank, and the result must keep them.
    """
    terms, result = _parsed(arguments["equation"], arguments["tensors"])
    ranks = {_hidden_axes(term, x) for term, x in terms if "..." in term}
    if len(ranks) > 1 or (ranks and "..." not in result):
        return True
    broadcast = _broadcast_letters(_spelled_out(terms, result)[0])
    return not broadcast.isdisjoint(arguments["equation"])


@corrects(aten.einsum, when=_is_not_for_onnx)
def einsum(equation: str, tensors: Sequence[Tensor], **_: Any) -> Tensor:
    """An axis that broadcasts is left out of its operand, which means the same."""
    terms, result = _spelled_out(*_parsed(equation, tensors))
    broadcast, kept, operands = _broadcast_letters(terms), [], []
    for term, x in terms:
        idle = [d for d, n in enumerate(x.shape) if term[d] in broadcast and is_static(n, 1)]
        kept.append("".join(letter for d, letter in enumerate(term) if d not in idle))
        operands.append(x.squeeze(idle) if idle else x)
    return aten.einsum(f"{','.join(kept)}->{result}", operands)

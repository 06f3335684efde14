"""Reading an einsum equation."""

from collections.abc import Sequence


def summed_by_einsum(equation: str, shapes: Sequence[Sequence[object]]) -> list[tuple[int, int]]:
    """Returns an operand and its axis for each letter that is summed over."""
    places: dict[str, tuple[int, int]] = {}
    for position, (axes, shape) in enumerate(zip(summed_letters(equation), shapes, strict=True)):
        for axis, letter in axes.items():
            if not shape or shape[axis] != 1:  # An axis of 1 broadcasts.
                places[letter] = position, axis
    return list(places.values())


def summed_letters(equation: str) -> list[dict[int, str]]:
    """Returns, for each operand, the letter of each axis that is summed over."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    found = []
    for term in terms.split(","):
        before, _, after = term.partition("...")
        axes = dict((*enumerate(before), *enumerate(after, -len(after))))
        found.append(
            {a: c for a, c in axes.items() if (c not in result if arrow else terms.count(c) > 1)}
        )
    return found

"""Reading an einsum equation."""

from collections.abc import Sequence


def summed_by_einsum(equation: str, shapes: Sequence[Sequence[object]]) -> list[tuple[int, int]]:
    """Returns an operand and its axis for each letter that is summed over."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    places: dict[str, tuple[int, int]] = {}
    for position, (term, shape) in enumerate(zip(terms.split(","), shapes, strict=True)):
        before, _, after = term.partition("...")
        for axis, letter in (*enumerate(before), *enumerate(after, -len(after))):
            if not shape or shape[axis] != 1:  # An axis of 1 broadcasts.
                places[letter] = position, axis
    return [
        place
        for letter, place in places.items()
        if (letter not in result if arrow else terms.count(letter) > 1)
    ]

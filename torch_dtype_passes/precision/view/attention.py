"""Recognizes a written-out attention: a product, its scale and masks, a softmax and a product."""

from .kinds import Kind
from .ops import Op, Unit, reachable

_BEFORE_THE_SOFTMAX = Kind.ADD | Kind.MULTIPLY | Kind.DIVIDE | Kind.SQUASH | Kind.EXACT
_LONGEST_PATH = 12


def score_path(softmax: Op) -> list[Op]:
    """Returns the ops from the product of queries and keys to this softmax, or none."""
    paths = [[softmax]] if softmax.kind is Kind.SOFTMAX else []
    for path in paths:  # The list grows, so the search is breadth first.
        for op in path[0].data:
            if op.kind is Kind.PRODUCT and len(op.data) == 2:
                return [op, *path]
            is_new = all(op is not other[0] for other in paths)
            if (
                op.is_float
                and op.kind in _BEFORE_THE_SOFTMAX
                and is_new
                and len(path) < _LONGEST_PATH
            ):
                paths.append([op, *path])
    return []


def attention_unit(softmax: Op) -> Unit | None:
    if not (path := score_path(softmax)):
        return None
    scales = [op for op in path[0].data if op.kind is Kind.MULTIPLY and op.constants]
    after = reachable(
        [softmax], lambda op: op.users if op is softmax or op.kind in Kind.EXACT else ()
    )
    if not any(op.kind is Kind.PRODUCT for op in after):
        return None
    return Unit(
        "attention", [*scales, *path, *(op for op in after if op.kind in Kind.EXACT | Kind.PRODUCT)]
    )

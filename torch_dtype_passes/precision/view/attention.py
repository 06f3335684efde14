"""Recognizes a written-out attention: a product, its scale and masks, a softmax and a product."""

from .kinds import Kind
from .ops import Op, Unit, reachable

_BEFORE_THE_SOFTMAX = Kind.ADD | Kind.MULTIPLY | Kind.DIVIDE | Kind.SQUASH | Kind.EXACT
_LONGEST_PATH = 12


def score_path(softmax: Op) -> list[Op]:
    """Returns the ops from the product of queries and keys to this softmax, or none."""
    paths, seen = [[softmax]] if softmax.kind is Kind.SOFTMAX else [], set[Op]()
    for path in paths:  # The list grows, so the search is breadth first.
        for op in path[0].data if len(path) < _LONGEST_PATH else ():
            if op.kind is Kind.PRODUCT and len(op.data) == 2:
                return [op, *path]
            if op.is_float and op.kind in _BEFORE_THE_SOFTMAX and op not in seen:
                seen.add(op)
                paths.append([op, *path])
    return []


def attention_unit(softmax: Op) -> Unit | None:
    def onward(op: Op) -> list[Op]:
        users = () if op.kind is Kind.PRODUCT else op.users
        return [user for user in users if user.kind in Kind.EXACT | Kind.PRODUCT]

    if not (path := score_path(softmax)):
        return None
    scales = [op for op in path[0].data if op.kind is Kind.MULTIPLY and op.constants]
    _, *after = reachable([softmax], onward)
    weighs_values = any(op.kind is Kind.PRODUCT for op in after)
    return Unit("attention", [*scales, *path, *after]) if weighs_values else None

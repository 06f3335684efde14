"""What comes before a model's first learned layer, and after its last.

Half gains next to nothing there, and that is where inputs unlike the samples do the most harm.
"""

from collections.abc import Collection, Iterator

from ..view.kinds import Kind
from ..view.ops import Op, downstream, upstream
from . import hazard
from .facts import Facts

_REAL_SHARE = 0.05  # Less than this share of all multiplications is no real work.
# A fixed filter bank can be most of a small model, and still be no work to speak of.
_REAL_FILTERING = 1e7


@hazard(rank=70)
def front_ends_and_heads(facts: Facts) -> Iterator[tuple[Op, str]]:
    ops = set(facts.view.main)
    parameters, learned = _learned(facts.view.main)
    if not any(op.is_layer or op.bodies for op in learned):
        return
    front, head = ops - downstream(parameters), ops - upstream(learned)
    total = sum(op.work for op in facts.view.ops)
    working = [op for part in (front, head - front) for op in _real_work(part, total)]

    idle_front = front - downstream(working)
    computing = [op for op in idle_front if op.kind not in Kind.EXACT | Kind.SOURCE]
    for op in downstream(computing) & upstream(computing) & idle_front:
        yield op, "it is in a front end that has no learned weights"

    idle_head = head - front - upstream(working)
    for op in downstream(op for op in idle_head if op.is_float and not _is_harmless(op, front)):
        yield op, "it is in a head that has no learned weights"


def _learned(ops: list[Op]) -> tuple[set[Op], list[Op]]:
    """Returns the parameters and what derives from them alone, and the ops that apply those."""
    parameters, applying = set[Op](), []
    for op in ops:
        given = [operand for operand in op.inputs if operand.kind is not Kind.CONSTANT]
        if op.kind is Kind.PARAMETER or (given and parameters.issuperset(given)):
            parameters.add(op)
        elif not parameters.isdisjoint(given) and op.kind not in Kind.SIZE | Kind.FILL:
            applying.append(op)
    return parameters, applying


def _real_work(part: Collection[Op], total: float) -> list[Op]:
    filters = [op for op in part if op.work and op.weights]
    products = [op for op in part if op.work and not op.weights]
    if sum(op.work for op in filters) >= _REAL_FILTERING:
        products += filters
    return products if sum(op.work for op in products) >= _REAL_SHARE * total else []


def _is_harmless(op: Op, front: Collection[Op]) -> bool:
    """Whether the op is no real head.

    Picking from the last layer's result loses nothing, and a residual sum is part of that layer.
    """
    is_residual = op.kind is Kind.ADD and not op.constants and all(o not in front for o in op.data)
    return is_residual or op.kind in Kind.EXACT | Kind.FILL

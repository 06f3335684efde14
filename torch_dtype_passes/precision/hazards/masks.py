"""What is added to scores before a softmax may be huge, even if no sample had any padding."""

from collections.abc import Iterator

from ..view.kinds import Kind, Role
from ..view.ops import Op
from . import hazard
from .facts import Facts

_SINKS = Kind.SOFTMAX | Kind.LOG_SOFTMAX | Kind.LOG_SUM_EXP | Kind.EXP
_WHY = "it carries an attention mask"


@hazard(rank=20)
def attention_masks(facts: Facts) -> Iterator[tuple[Op, str]]:
    """Keeps a mask in float32 up to the attention that applies it, or else up to its softmax."""
    reached, masked = facts.masks.carriers, set[Op]()
    for op in reversed(facts.view.ops):
        is_needed = any(user in masked or _takes_as_a_mask(user, op) for user in op.users)
        is_sink = op.kind in _SINKS or (op.kind is Kind.COMPARE and is_needed)
        if (is_sink and not reached.isdisjoint(op.data)) or (op in reached and is_needed):
            masked.add(op)
            if op not in facts.masks.applying:
                yield op, _WHY
    # A test for fully masked rows must not see -1e9 as -inf either.
    for op in (user for mask in masked & reached for user in mask.users):
        if op.kind is Kind.COMPARE:
            yield op, _WHY


def _takes_as_a_mask(user: Op, op: Op) -> bool:
    return user.kind is Kind.CONTROL or op in user.given_as(Role.MASK)

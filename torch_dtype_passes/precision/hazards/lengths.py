"""Where a rounding decides how long an output is, any error can change that length."""

from collections.abc import Iterator

from ...errors import warn
from ..view.kinds import Kind
from ..view.ops import Op, reachable
from . import hazard
from .facts import Facts

_MOST_WORK = 0.5  # The share of all work that may stay in float32 for this.


@hazard(rank=58)
def sources_of_a_length(facts: Facts) -> Iterator[tuple[Op, str]]:
    ops = facts.view.ops
    for step in _steps_before([op for op in ops if op.sets_a_length]):
        sources = reachable([step], _values_read)
        if sum(op.work for op in sources) <= _MOST_WORK * sum(op.work for op in ops):
            for op in sources:
                yield op, f"{step.origin.op} makes an output's length of it"
        else:
            warn(
                f"{step.origin} decides the length of an output, and most of the model feeds it. "
                f"In {facts.name} that length can differ from float32's on other inputs. If it "
                "must not, select what feeds it in keep_float32=."
            )


def _steps_before(sized: list[Op]) -> list[Op]:
    """Returns the ops at which floats become the integers and bools that these sizes come from."""
    steps = []
    for op in reachable(sized, lambda op: [o for o in _values_read(op) if not o.is_float]):
        is_step = op.kind in Kind.CAST | Kind.COMPARE | Kind.RANK | Kind.RANGE
        for given in op.float_inputs if is_step else ():
            rounding = given
            while rounding.kind in Kind.MOVE | Kind.CLAMP | Kind.SUM and rounding.data:
                rounding = rounding.data[0]
            steps.append(rounding if rounding.kind is Kind.ROUND else op)
    return list(dict.fromkeys(steps))


def _values_read(op: Op) -> list[Op]:
    """Returns the operands whose values it reads, and not only their shape."""
    return op.data if op.kind in Kind.SIZE | Kind.FILL else op.inputs

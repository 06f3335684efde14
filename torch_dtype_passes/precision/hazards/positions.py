"""Float arithmetic on integers and sizes, up to where it is bounded or meets activations."""

from collections.abc import Iterator

from ..view.kinds import Holds, Kind
from ..view.ops import Op
from . import hazard
from .facts import Facts


@hazard(rank=40)
def positions_and_sizes(facts: Facts) -> Iterator[tuple[Op, str]]:
    why = f"positions and sizes outgrow what {facts.name} holds exactly"
    static = {op for op in facts.view.ops if op.kind in Kind.STORED}
    counted: set[Op] = set()  # Made of integers and constants only.
    growing: set[Op] = set()  # Those of them that grow with a size.
    for op in (op for op in facts.view.ops if op.kind not in Kind.SOURCE):
        floats = op.float_inputs
        is_pure = all(operand in counted or operand in static for operand in floats)
        cast_from = op.data[0].holds if op.kind is Kind.CAST and op.data else None
        if cast_from is Holds.SIZE or op.kind is Kind.RANGE or not growing.isdisjoint(op.inputs):
            if is_pure and op.holds in (Holds.FLOAT, Holds.INTEGER) and op.kind not in Kind.BOUNDED:
                growing.add(op)
            if not growing.isdisjoint(floats):
                yield op, why
        if cast_from is Holds.INTEGER or (op in growing and not floats):
            counted.add(op)
        elif static.issuperset(op.inputs):
            static.add(op)
        elif is_pure and not counted.isdisjoint(floats):
            if op.is_learned_layer:
                growing.discard(op)
                continue
            yield op, why
            if op.kind not in Kind.BOUNDED:
                counted.add(op)

"""Where to sample an image. In half, neighbouring pixels of a wide frame have one coordinate."""

from collections.abc import Iterator

from ..view.kinds import Holds, Kind, Role
from ..view.ops import Op, reachable
from . import hazard
from .facts import Facts


@hazard(rank=55)
def sampling_coordinates(facts: Facts) -> Iterator[tuple[Op, str]]:
    ops = facts.view.ops
    samplers = [op for op in ops if op.given_as(Role.COORDINATES)]
    grids = [grid for op in samplers for grid in op.given_as(Role.COORDINATES)]
    # Sampling that is written out casts its coordinates to indices.
    picks = (index for op in ops if op.kind is Kind.MOVE for index in op.given_as(Role.OTHER))
    indices = reachable(filter(_is_integer, picks), lambda op: filter(_is_integer, op.data))
    grids += (given for op in indices if op.kind is Kind.CAST for given in op.float_inputs)

    def is_geometry(op: Op) -> bool:
        return not op.is_learned_layer and op.acts_as not in Kind.NORM | Kind.SAMPLE

    found = reachable(filter(is_geometry, grids), lambda op: filter(is_geometry, op.float_inputs))
    # The distance to the rounded coordinate weighs the neighbours.
    found += [user for op in found for user in op.users if user.kind is Kind.ROUND]
    members = set(found)
    distances = [
        u for op in found for u in op.users if u.kind is Kind.ADD and members.issuperset(u.data)
    ]
    for op in (*samplers, *found, *distances):
        yield op, f"sampling coordinates need more digits than {facts.name} has"


def _is_integer(op: Op) -> bool:
    return op.holds is Holds.INTEGER


@hazard(rank=56)
def resizing_factors(facts: Facts) -> Iterator[tuple[Op, str]]:
    factors = (given for op in facts.view.ops for given in op.given_as(Role.SCALES))
    for op in reachable(factors, lambda op: [o for o in op.float_inputs if not o.is_layer]):
        yield op, "the size of a resized image depends on all of its digits"

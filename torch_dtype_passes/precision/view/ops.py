"""The graph as the analyses see it: ops that have a kind, and operands that have a role."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ...origin import Origin
from .kinds import Holds, Kind, Role

Size = int | str  # A dynamic size is its name.
_NO_KIND = Kind(0)


@dataclass(eq=False, repr=False)
class Op:
    """One op and its result. An input, a stored tensor and a graph's output are ops too.

    Attributes:
        name: The op as it is spelled, such as ``linear`` or ``Gemm``.
        elements: Of the result, at the example sizes.
        constants: The magnitudes of the numbers in the call that half would round.
        reduced: The sizes of the axes that it sums or ranks over.
        power: What a factor on its operand is raised to, for a power.
        work: The multiplications of a contraction, at the example sizes.
        unsafe: Why its half form needs float32 inside, as in `Rule.hazard`.
        sets_a_length: Whether the values of its operands decide the size of an output.
        completes: The softmax or norm, written out as small ops, of which it is the last.
        scales_a_norm_of: For the scale and the bias of a norm that will be one op, its input.
    """

    name: str
    kind: Kind
    origin: Origin
    holds: Holds
    shape: tuple[Size, ...] = ()
    elements: int = 1
    operands: dict[Role, list["Op"]] = field(default_factory=dict)
    constants: Sequence[float] = ()
    reduced: Sequence[Size] = ()
    power: float | None = None
    work: float = 0.0
    can_be_half: bool = False
    unsafe: str | None = None
    sets_a_length: bool = False
    bodies: list[list["Op"]] = field(default_factory=list)
    completes: Kind | None = None
    scales_a_norm_of: "Op | None" = None
    users: list["Op"] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{self.name} in {self.origin.module!r}>"

    def given_as(self, *roles: Role) -> list["Op"]:
        return [operand for role in roles for operand in self.operands.get(role, ())]

    @functools.cached_property
    def inputs(self) -> list["Op"]:
        return list(dict.fromkeys(op for given in self.operands.values() for op in given))

    @functools.cached_property
    def float_inputs(self) -> list["Op"]:
        return [op for op in self.inputs if op.is_float]

    @property
    def data(self) -> list["Op"]:
        return self.given_as(Role.DATA)

    @property
    def is_float(self) -> bool:
        return self.holds is Holds.FLOAT

    @property
    def acts_as(self) -> Kind:
        """Returns its kind, or that of the formula which it completes."""
        return self.completes or self.kind

    @property
    def source(self) -> "Op":
        """Returns what computed these numbers, before they were reshaped or picked from."""
        op = self
        while op.kind in Kind.EXACT and len(data := [d for d in op.data if d.is_float]) == 1:
            op = data[0]
        return op

    @functools.cached_property
    def is_stored(self) -> bool:
        """Whether it is a stored tensor, or a rearranged one."""
        is_rearranged = self.kind is Kind.MOVE and len(self.inputs) == 1
        return self.kind in Kind.STORED or (is_rearranged and self.inputs[0].is_stored)

    @property
    def weights(self) -> list["Op"]:
        return [] if self.is_stored else [op for op in self.inputs if op.is_stored]

    @property
    def learned_tables(self) -> list["Op"]:
        """Returns the weights that make up a file's size: no bias, and no fixed table."""
        return [
            op
            for op in self.weights
            if op.source.kind is Kind.PARAMETER and len(op.shape) > 1 and op.is_float
        ]

    @functools.cached_property
    def is_layer(self) -> bool:
        """Whether it is a matmul, a convolution or a table lookup: what lowering is for."""
        return self.kind in Kind.CONTRACTION or any(len(op.shape) > 1 for op in self.weights)

    @property
    def is_weighted_by_a_softmax(self) -> bool:
        return self.kind is Kind.PRODUCT and any(
            f.source.acts_as is Kind.SOFTMAX for f in self.data
        )

    @property
    def is_learned_layer(self) -> bool:
        is_learned = any(weight.source.kind is Kind.PARAMETER for weight in self.weights)
        return self.kind in Kind.CONTRACTION and is_learned


@dataclass(frozen=True, eq=False)
class Unit:
    """Ops that a backend fuses into one kernel, unless a cast lies between them.

    Attributes:
        name: ``attention``, ``GELU``, ``rotary embedding`` or ``RMS norm``.
        hidden: Those of its ops that the graph will not hold, since it gets one op for the unit.
        residual: The sum in front of a norm, which the kernel can take in too.
    """

    name: str
    ops: Sequence[Op]
    hidden: Sequence[Op] = ()
    residual: Op | None = None

    @property
    def has_layer(self) -> bool:
        return any(op.is_layer for op in self.ops)

    def is_broken(self, lowered: Collection[Op]) -> bool:
        return len({op in lowered for op in self.ops if op.can_be_half}) > 1


class View:
    """The ops of a graph in order, and after them those of its subgraphs."""

    def __init__(self, main: list[Op]) -> None:
        self.main, self.ops = main, list(main)
        self.units: list[Unit] = []
        for op in self.ops:  # The list grows as subgraphs are found.
            self.ops += (inner for body in op.bodies for inner in body)
            _respell(op)
            for operand in op.inputs:
                operand.users.append(op)

    @functools.cached_property
    def candidates(self) -> list[Op]:
        return [op for op in self.ops if op.can_be_half]


def _respell(op: Op) -> None:
    """Gives one form to what can be written in several."""
    if op.kind is Kind.MULTIPLY and len(op.data) == 2 and op.data[0] is op.data[1]:
        op.kind, op.power, op.operands[Role.DATA] = Kind.POWER, 2, op.data[:1]
    elif op.kind is Kind.PRODUCT:
        factors = op.given_as(Role.DATA, Role.WEIGHT)
        op.operands[Role.DATA] = [factor for factor in factors if not factor.is_stored]
        op.operands[Role.WEIGHT] = [factor for factor in factors if factor.is_stored]


def reachable(starts: Iterable[Op], steps: Callable[[Op], Iterable[Op]]) -> list[Op]:
    """Returns the ``starts``, and each op that ``steps`` leads to from one that was reached."""
    found = dict.fromkeys(starts)
    pending = list(found)
    while pending:
        for op in steps(pending.pop()):
            if op not in found:
                found[op] = None
                pending.append(op)
    return list(found)


def downstream(starts: Iterable[Op], until: Kind = _NO_KIND) -> set[Op]:
    """Returns these ops and all that is computed from their values, but for the kind ``until``."""
    skipped = until | Kind.SIZE | Kind.FILL  # The last two read only a shape.
    return set(reachable(starts, lambda op: [u for u in op.users if u.kind not in skipped]))


def upstream(ends: Iterable[Op], until: Kind = _NO_KIND) -> set[Op]:
    """Returns these ops and all that their values are computed from, but for the kind ``until``."""

    def read_by(op: Op) -> list[Op]:
        results = [body[-1] for body in op.bodies]
        return [given for given in (*op.inputs, *results) if given.kind not in until]

    return set(reachable(ends, read_by))


def count_of(sizes: Iterable[Size], examples: Mapping[str, int]) -> int:
    """Returns the product of the sizes at the example inputs. One that is unknown counts as 1."""
    return math.prod(size if isinstance(size, int) else examples.get(size, 1) for size in sizes)

"""Merges the ops that must share one dtype, such as the ONNX nodes of one aten op."""

from collections.abc import Collection, Mapping

from ...formats.plan import OpId
from .kinds import Kind, Role
from .ops import Op, Unit, View, reachable


class GroupedView(View):
    """Has one op for all the ops of ``view`` that share an id. The search decides on these.

    Attributes:
        members: The ops that each group stands for, in the order of the graph.
        group_of: The group of each of those ops.
        ids: The id of each group that has one.
        self_masking: The ops with which an attention that is one group applies its mask. In half,
            it narrows that mask safely by itself, so no hazard holds for them.
    """

    def __init__(self, view: View, ids: Mapping[Op, OpId], rescaled: Collection[Op] = ()) -> None:
        parts: dict[OpId | Op, list[Op]] = {}
        for op in view.ops:
            parts.setdefault(ids.get(op, op), []).append(op)
        self.members = {_merged(members): members for members in parts.values()}
        self.group_of = {op: group for group, ops in self.members.items() for op in ops}
        self.ids = {self.group_of[op]: name for op, name in ids.items()}
        for group, members in self.members.items():
            read = (self.group_of[given] for op in members for given in op.inputs)
            group.operands = {Role.DATA: [other for other in read if other is not group]}
            if x := members[-1].scales_a_norm_of:
                group.scales_a_norm_of = self.group_of[x]
        self.self_masking = {op for ops in self.members.values() for op in _mask_path(ops)}
        super().__init__(list(self.members))
        for unit in view.units:
            # A residual stream that was rescaled for half does not follow its float32 norms.
            ops = unit.ops if unit.residual in rescaled else [unit.residual, *unit.ops]
            groups = dict.fromkeys(self.group_of[op] for op in ops if op and op.can_be_half)
            self.units += [Unit(unit.name, list(groups))] if len(groups) > 1 else []

    def candidates_in(self, groups: Collection[Op]) -> set[Op]:
        return {op for group in groups for op in self.members[group] if op.can_be_half}

    def is_result(self, op: Op) -> bool:
        """Whether something outside its group reads it."""
        return any(self.group_of[user] is not self.group_of[op] for user in op.users)


def _merged(members: list[Op]) -> Op:
    halves = [op for op in members if op.can_be_half] or members[-1:]
    main = max(halves, key=lambda op: (op.kind in Kind.CONTRACTION, op.kind not in Kind.EXACT))
    result = halves[-1]
    merged = Op(main.name, main.kind, main.origin, result.holds, result.shape, result.elements)
    merged.work, merged.can_be_half = sum(op.work for op in members), main.can_be_half
    return merged


def _mask_path(members: list[Op]) -> set[Op]:
    """Returns the ops of an attention between its scores and its weights.

    Other groups have none.
    """
    inside = set(members)

    def before(ops: list[Op]) -> list[Op]:
        return reachable(ops, lambda op: inside.intersection(op.inputs))

    path = before([op for op in members if op.kind is Kind.SOFTMAX])
    scores = [op for op in path if op.kind is Kind.PRODUCT]
    tests = (op for op in members if op.kind is Kind.COMPARE)  # They look for empty rows.
    return set(path).difference(before(scores)).union(tests) if scores else set()

"""The view of a prepared ExportedProgram."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from ...compat.operators import OpOverload
from ...compat.symbols import data_dependent_symbols, example_size
from ...compat.trees import tree_leaves
from ...fx.nodes import SYMBOLIC, arguments_of, op_of, origin_of, subgraphs, values_of
from ...fx.program_draft import ProgramDraft
from ...rules.einsum import summed_by_einsum
from ...rules.lattice import INTEGERS
from ...rules.plan import Plan, plan_call
from ...rules.rule import Rule
from ...rules.schemas import with_defaults
from ...rules.table import RULES
from .aten_kinds import POWERS, kind_of, name_of, roles_of
from .kinds import Holds, Kind, Role
from .ops import Op, Size, View, count_of


class ProgramView(View):
    """It also keeps the way back, for the code that runs and edits the program.

    Attributes:
        nodes: The FX node of each op.
        half_plans: For each candidate's node, how to run it in half.
    """

    def __init__(
        self, draft: ProgramDraft, half: torch.dtype, rules: Mapping[OpOverload, Rule] = RULES
    ) -> None:
        self.draft, self._half, self._rules = draft, half, rules
        self.op_at: dict[fx.Node, Op] = {}
        self.half_plans: dict[fx.Node, Plan] = {}
        self._examples: dict[str, int] = {}
        outputs = draft.root.graph.output_node().all_input_nodes
        self._output_lengths = data_dependent_symbols([n.meta.get("val") for n in outputs])
        super().__init__(self._read(draft.root))
        self.nodes = {op: node for node, op in self.op_at.items()}

    def _read(self, module: Any) -> list[Op]:
        ops = []
        for node in (node for node in module.graph.nodes if node.op != "get_attr"):
            first = next(iter(tree_leaves(node.meta.get("val"))), None)
            first = None if node.op == "output" else first
            shape, target = self._shape_of(first), op_of(node)
            name = name_of(target) if target else getattr(node.target, "__name__", node.op)
            op = Op(name, self._kind_of(node), origin_of(node), _holds(first), shape)
            op.elements = count_of(shape, self._examples)
            op.bodies = [self._read(body) for body in subgraphs(module, node)]
            op.kind = Kind.CONTROL if op.bodies else op.kind
            if target is None:
                op.operands = {Role.DATA: self._ops_in(node.all_input_nodes)}
            else:
                self._describe_call(op, node, target)
            if self._output_lengths:
                before = data_dependent_symbols([n.meta.get("val") for n in node.all_input_nodes])
                made = data_dependent_symbols(node.meta.get("val")) - before
                op.sets_a_length = not made.isdisjoint(self._output_lengths)
            self.op_at[node] = op
            ops.append(op)
        return ops

    def _kind_of(self, node: fx.Node) -> Kind:
        if node.op == "placeholder":
            if self.draft.read_only_weight(node) is None:
                return Kind.INPUT
            is_learned = self.draft.inputs[node].kind == InputKind.PARAMETER
            return Kind.PARAMETER if is_learned else Kind.CONSTANT
        if node.op == "output":
            return Kind.OUTPUT
        if target := op_of(node):
            return kind_of(target) or Kind.OTHER
        return Kind.PART if node.target is operator.getitem else Kind.SIZE

    def _describe_call(self, op: Op, node: fx.Node, target: OpOverload) -> None:
        arguments, roles = arguments_of(node), roles_of(target)
        for name, argument in arguments.items():
            op.operands.setdefault(roles[name], []).extend(self._ops_in(argument))
        values = values_of(arguments)
        if op.kind is Kind.FILL and op.data:  # A size as a tensor.
            op.kind = Kind.CAST
        elif op.kind is Kind.ROUND and values.get("rounding_mode", "") is None:
            op.kind = Kind.DIVIDE
        elif op.kind in Kind.POWER | Kind.SPREAD:
            power = POWERS.get(op.name, values.get("exponent"))
            op.power = power if isinstance(power, int | float) else None
        elif op.kind in Kind.ALONG_AXES:
            op.reduced = self._reduced_by(with_defaults(target, values))
        elif op.kind in Kind.CONTRACTION:
            self._describe_contraction(op, values, [k for k in values if roles[k] is not Role.BIAS])

        results = len(tree_leaves(node.meta.get("val")))
        plan = plan_call(self._rules[target], values, results) if target in self._rules else None
        if plan is not None and plan.promoted == torch.float32 and plan.converted:
            self.half_plans[node] = dataclasses.replace(
                plan, compute=self._half, reason="precision"
            )
            op.can_be_half, op.unsafe = True, plan.rule.hazard
            op.constants = list(_rounded_numbers(plan.rule, arguments))
            if plan.rule.work == "contraction" and op.kind not in Kind.CONTRACTION:  # A custom op.
                depth = max(count_of(given.shape[-1:], self._examples) for given in op.inputs)
                op.kind, op.work = Kind.FUSED, op.elements * depth

    def _reduced_by(self, values: dict[str, Any]) -> list[Size]:
        shape, dims = self._shape_of(next(iter(values.values()))), values.get("dim")
        dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
        return [shape[dim] for dim in dims] if shape else []

    def _describe_contraction(self, op: Op, values: dict[str, Any], names: list[str]) -> None:
        factors = (leaf for name in names for leaf in tree_leaves(values[name]))
        first, *others = shapes = [self._shape_of(f) for f in factors if torch.is_tensor(f)]

        def count(*sizes: Size) -> int:
            return count_of(sizes, self._examples)

        if op.kind is Kind.ATTENTION:
            key, value = others[:2]
            op.work = count(*first[:-1], key[-2]) * (count(first[-1]) + count(value[-1]))
        elif op.kind is Kind.FUSED:
            op.work = count(*first[:-1]) * sum(count(*s) for s in others if len(s) == 2)
        elif values.get("transposed") or "transpose" in op.name:
            op.work = count(*first, *others[0][1:])
        else:
            if op.name == "einsum":
                op.reduced = [shapes[i][n] for i, n in summed_by_einsum(values["equation"], shapes)]
            elif op.name == "tensordot":
                op.reduced = [first[dim] for dim in values["dims_self"]]
            else:
                op.reduced = (
                    self._shape_of(values["weight"])[1:] if "conv" in op.name else first[-1:]
                )
            op.work = op.elements * count(*op.reduced)

    def _ops_in(self, argument: Any) -> list[Op]:
        leaves = (leaf for leaf in tree_leaves(argument) if isinstance(leaf, fx.Node))
        return [self.op_at[leaf] for leaf in leaves if leaf.op != "get_attr"]

    def _shape_of(self, value: Any) -> tuple[Size, ...]:
        sizes = getattr(value, "shape", ())
        self._examples |= {str(n): example_size(n) or 1 for n in sizes if type(n) is not int}
        return tuple(n if type(n) is int else str(n) for n in sizes)


def _holds(value: Any) -> Holds:
    if isinstance(value, SYMBOLIC):
        return Holds.SIZE
    dtype = getattr(value, "dtype", None)
    if dtype in INTEGERS:
        return Holds.INTEGER
    return (
        Holds.FLOAT
        if dtype == torch.float32
        else Holds.BOOL
        if dtype == torch.bool
        else Holds.OTHER
    )


def _rounded_numbers(rule: Rule, arguments: dict[str, Any]) -> Iterator[float]:
    is_one_onnx_op = "first" in rule.results and not rule.hazard  # Its epsilon stays float32.
    for name, value in arguments.items():
        is_operand = name in rule.arguments and isinstance(value, int)
        if is_operand or (isinstance(value, float) and not is_one_onnx_op):
            yield abs(value)

"""Makes promotion explicit, widens for opmath and safety, and applies the decompositions.

    y = add(x_half, n_int64)    ->      n16 = cast(n_int64, float16)    # reason: promotion
                                        y = add(x_half, n16)

Widening is not for every op: ``x_half / 1e5`` must widen, because 1e5 is inf in float16, but
``x_half + 1e5`` must not, because eager rounds that scalar too.

Precondition: autocast is resolved.
Postcondition: the operands of every op with a rule share one dtype.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ...compat.operators import ASSERT_METADATA, OpOverload
from ...compat.trees import tree_leaves
from ...decompositions.attention import narrow_mask, zero_fully_masked_queries
from ...decompositions.registry import (
    NOT_FLOAT32,
    Decomposition,
    Decompositions,
    decompositions_with,
)
from ...errors import DtypeError
from ...formats.keys import GUARD_KEY, REASON_KEY
from ...rules.lattice import ARITHMETIC, FLOATS, HALVES, is_lossless
from ...rules.opmath import Opmath, Selection
from ...rules.plan import Plan, plan_call
from ...rules.promotion import is_single
from ...rules.rule import Rule
from ...rules.schemas import (
    CASTS,
    aten,
    functional_form,
    parameters,
    tensor_form,
    written_arguments,
)
from ...rules.table import rules_with
from ..aliasing import may_return_a_view
from ..draft import Draft
from ..expansion import Expander
from ..nodes import (
    SYMBOLIC,
    ancestor_ops,
    annotate,
    arguments_of,
    dtype_of,
    is_cast,
    module_stack,
    mutates,
    op_of,
    origin_of,
    reason_of,
    subgraphs,
    value_of,
    values_of,
)
from ..rewriter import Rewriter

_ATTENTION = aten.scaled_dot_product_attention.default
_USUAL_REMEDY = "Write it with other ops or dtypes"


@dataclass(frozen=True)
class Policy:
    selection: Selection
    rules: Mapping[OpOverload, Rule]
    decompositions: Decompositions
    # Ops that the user translates to ONNX: they are promoted, but stay the same overload.
    translated: Collection[Any] = ()

    @classmethod
    def of(
        cls,
        opmath: bool | Opmath,
        rules: Mapping[OpOverload, Rule] | None,
        decompositions: Mapping[OpOverload, Callable[..., Any]] | None,
        opset: int | None = None,
        for_onnx: bool = True,
        keeps_whole: bool = False,
    ) -> "Policy":
        """Builds the policy from the arguments that the public functions share."""
        return cls(
            Selection(opmath),
            rules_with(rules),
            decompositions_with(decompositions, opset, for_onnx, keeps_whole),
        )


def promote(draft: Draft, policy: Policy) -> None:
    _Promoter(draft, draft.root, policy, Expander(), inherited=False).run()


def _is_factory(op: OpOverload, policy: Policy) -> bool:
    return op in policy.rules and not policy.rules[op].operands and "dtype" in parameters(op)


def _state_default_dtype(node: fx.Node, op: OpOverload, policy: Policy) -> None:
    """Gives a factory its ``dtype=``.

    Without one it took the default dtype, which the exporter takes for float32.
    """
    is_other = dtype_of(node) in NOT_FLOAT32 and _is_factory(op, policy)
    if is_other and arguments_of(node).get("dtype") is None:
        node.update_kwarg("dtype", dtype_of(node))


class _Promoter:
    """Promotes one graph."""

    def __init__(
        self, draft: Draft, module: Any, policy: Policy, expander: Expander, inherited: bool
    ) -> None:
        self.draft, self.module, self.policy, self.expander = draft, module, policy, expander
        self.inherited = inherited  # The op that calls this subgraph is in a selected module.
        self.rewriter = Rewriter(draft, module.graph)
        self.masks: dict[tuple[fx.Node, torch.dtype], tuple[fx.Node, fx.Node]] = {}
        self.expanding: list[Decomposition] = []

    def run(self) -> None:
        for node in list(self.module.graph.nodes):
            if node.op == "placeholder":
                value_of(node)  # Raises if there is none.
            elif node.op in ("call_function", "call_module"):
                self.visit(node)
        self.rewriter.erase_unused()

    def visit(self, node: fx.Node) -> None:
        op = op_of(node)
        in_module = self.policy.selection.covers(module_stack(node)) or self.inherited
        if op is None:
            for subgraph in subgraphs(self.module, node):
                _Promoter(self.draft, subgraph, self.policy, self.expander, in_module).run()
            self.rewriter.note_writes(node)
        elif GUARD_KEY in node.meta.get("custom", ()):  # A product with one needs no opmath.
            return
        elif op is ASSERT_METADATA:
            if node.kwargs.get("dtype") is not None:
                node.update_kwarg("dtype", dtype_of(node.args[0]))
        elif op in CASTS:
            self._visit_cast(node, op, in_module)
        elif mutates(node):
            self._visit_in_place(node, op, in_module)
        elif in_module or not self._needs_nothing(node, op):
            self._visit_functional(node, op, in_module)

    def _needs_nothing(self, node: fx.Node, op: OpOverload) -> bool:
        """Whether tensors of one dtype go in and that dtype comes out.

        Most nodes of a model take this shortcut.
        """
        rule = self.policy.rules.get(op)
        if rule is None or not rule.is_plain or node.kwargs:
            return False
        dtype = dtype_of(node)
        if (
            dtype not in FLOATS
            or op is _ATTENTION
            or any(entry.rounds_each_step for entry in self.expanding)
        ):
            return False
        for name, argument in zip(parameters(op), node.args, strict=False):
            if isinstance(argument, torch.dtype) or (
                name in rule.arguments and dtype_of(argument) != dtype
            ):
                return False
        is_named = self.policy.selection.names_op(op, ancestor_ops(node))
        return not is_named and not self._decomposition(node, op, dtype)

    def _visit_cast(self, node: fx.Node, op: OpOverload, in_module: bool) -> None:
        value_of(node)
        if plan := self._plan(node, op, in_module):
            self.rewriter.retype(node, plan.results)
        if is_cast(node):
            annotate(node, REASON_KEY, reason_of(node))
            on_same_device = value_of(node).device == value_of(node.args[0]).device
            if on_same_device and not self.draft.has_mutation:
                self.rewriter.remember_cast(node)

    def _visit_functional(self, node: fx.Node, op: OpOverload, in_module: bool) -> None:
        _state_default_dtype(node, op, self.policy)
        plan = self._plan(node, op, in_module)
        if plan is not None:
            self.rewriter.run_in(node, plan)
            if op is _ATTENTION:
                self._convert_mask(node, op, plan)
        if op in self.policy.translated:
            return
        dtype = plan.compute if plan else dtype_of(node) if _is_factory(op, self.policy) else None
        if decomposition := self._decomposition(node, op, dtype):
            self._decompose(node, op, decomposition)
        elif plan is not None:
            self._scalars_to_tensors(node, op, plan)

    def _visit_in_place(self, node: fx.Node, op: OpOverload, in_module: bool) -> None:
        plan = self._plan(node, op, in_module)
        functional = functional_form(op)
        if plan is not None and functional is not None and torch.Tag.inplace_view not in op.tags:
            (written,) = written_arguments(op)
            is_direct = plan.compute == plan.results[0] == dtype_of(arguments_of(node)[written])
            if op is aten.copy_.default or (
                is_direct
                and not self._decomposition(node, functional, plan.compute)
                and not parameters(op)[written].is_out
            ):
                self.rewriter.set_arguments(node, op, self.rewriter.convert_operands(node, plan))
                self._scalars_to_tensors(node, op, plan)
            else:
                self.visit(self.rewriter.make_functional(node))
                self.visit(node)
        self.rewriter.note_writes(node)

    def _plan(self, node: fx.Node, op: OpOverload, in_module: bool) -> Plan | None:
        selection = self.policy.selection
        is_named = selection.names_op(op, ancestor_ops(node))
        rule = self.policy.rules.get(op)
        if rule is None:
            return None
        recorded = value_of(node)
        arguments = values_of(arguments_of(node))
        for name in rule.unrounded:
            if isinstance(arguments.get(name), torch.Tensor) and is_single(arguments[name]):
                arguments[name] = self._constant_or_recorded(arguments_of(node)[name])
        outputs = recorded if isinstance(recorded, list | tuple) else [recorded]
        first = getattr(outputs[0], "dtype", None) if outputs else None
        is_selected = is_named or (in_module and rule.work != "exact")
        if is_selected and self.draft.has_mutation:
            # A cast copy would not see later writes.
            is_selected = (mutates(node) and rule.work != "exact") or not may_return_a_view(node)
        if any(entry.rounds_each_step for entry in self.expanding):
            rule = replace(rule, hazard="step", variant=None)
        return plan_call(
            rule,
            arguments,
            len(outputs),
            opmath=is_selected,
            safety=selection.safety,
            # The default dtype may have been another one when the program was exported.
            default=first if first in FLOATS - HALVES and not mutates(node) else None,
        )

    def _constant_or_recorded(self, operand: fx.Node) -> Any:
        """Returns a one-element constant's stored value, or else the recorded value."""
        source = operand
        while source.target in (
            aten.lift_fresh_copy.default,
            aten.detach_.default,
            aten.detach.default,
        ):
            source = source.all_input_nodes[0]
        stored = self.draft.constant(source)
        is_known = stored is not None and (
            source is operand or not self.draft.has_mutation or len(operand.users) == 1
        )
        return stored if is_known else value_of(operand)

    def _decomposition(
        self, node: fx.Node, op: OpOverload, dtype: torch.dtype | None
    ) -> Decomposition | None:
        candidates = self.policy.decompositions.get(op)
        # A copy in place of a view would not see later writes. `export` retraces those away first.
        if not candidates or (op.is_view and self.draft.has_mutation):
            return None
        arguments = values_of(arguments_of(node))
        found = next((entry for entry in candidates if entry.applies(dtype, arguments)), None)
        # A user's decomposition may call the very op that it decomposes.
        return None if found and found.dtypes is None and found in self.expanding else found

    def _decompose(self, node: fx.Node, op: OpOverload, decomposition: Decomposition) -> None:
        self.expanding.append(decomposition)
        function = functools.partial(decomposition, op)
        try:
            result = self._expand(node, op, function, arguments_of(node))
        except NotImplementedError as error:
            cause, remedy = error.args if len(error.args) == 2 else (error, _USUAL_REMEDY)
            raise DtypeError.at(origin_of(node), str(cause), str(remedy)) from error
        self.expanding.pop()
        if result is None:
            return
        for old, new in zip(
            tree_leaves(value_of(node)), tree_leaves(value_of(result)), strict=True
        ):
            if old.dtype != new.dtype:
                raise DtypeError.at(
                    origin_of(node),
                    f"the op returns {old.dtype} but its decomposition returns {new.dtype}",
                    "Make the decomposition return the op's dtype",
                )
            self.draft.layouts_changed |= str(old.stride()) != str(new.stride())
        self.rewriter.replace(node, result)

    def _expand(self, node: fx.Node, name: Any, function: Any, arguments: dict[str, Any]) -> Any:
        result, created = self.expander.expand(self.rewriter, node, name, function, arguments)
        # A stand-in user follows the result while the new nodes are rewritten in their turn.
        holder = self.rewriter.insert(node, tuple, (result,), {}, None)
        for new in created:
            self.visit(new)
        result = holder.args[0]
        self.module.graph.erase_node(holder)
        return result

    def _convert_mask(self, node: fx.Node, op: OpOverload, plan: Plan) -> None:
        """Converts attention's mask to the dtype of the scores, which never take the mask's."""
        arguments = arguments_of(node)
        mask: Any = arguments.get("attn_mask")
        dtype = dtype_of(mask)
        if dtype is None or dtype in (torch.bool, plan.compute):
            return
        if not is_lossless(dtype, plan.compute):
            if (mask, plan.compute) not in self.masks or self.draft.has_mutation:
                self.masks[mask, plan.compute] = self._expand(
                    node,
                    narrow_mask,
                    lambda given: narrow_mask(**given),
                    {"mask": mask, "dtype": plan.compute},
                )
            mask, is_fully_masked = self.masks[mask, plan.compute]
            arguments["query"] = self._expand(
                node,
                zero_fully_masked_queries,
                lambda given: zero_fully_masked_queries(**given),
                {"query": arguments["query"], "is_fully_masked": is_fully_masked},
            )
        arguments["attn_mask"] = self.rewriter.cast(mask, plan.compute, plan.reason, node)
        self.rewriter.set_arguments(node, op, arguments)

    def _scalars_to_tensors(self, node: fx.Node, op: OpOverload, plan: Plan) -> None:
        """Turns scalars into 0-dim tensors, unless the exporter types them rightly as they are."""
        arguments = arguments_of(node)
        if op is aten.scalar_tensor.default and isinstance(arguments["s"], fx.Node):
            if isinstance(value_of(arguments["s"]), torch.SymFloat) and not self.draft.has_mutation:
                tensor = self.rewriter.scalar(arguments["s"], plan.compute, "promotion", node)
                if tensor.target is not op:
                    self.rewriter.replace(node, tensor)
            return
        scalars = {
            name: arguments[name]
            for name in plan.converted
            if isinstance(value_of(arguments.get(name)), (int, float, complex, *SYMBOLIC))
        }
        if not scalars or plan.compute not in ARITHMETIC:
            return
        is_plain = plan.compute in (*HALVES, torch.float32, torch.int64)
        is_literal = not any(isinstance(scalar, fx.Node) for scalar in scalars.values())
        if is_plain and is_literal and plan.rule.operands[0] not in scalars:
            return
        if (form := tensor_form(op, frozenset(plan.converted))) is not None:
            for name, scalar in scalars.items():
                arguments[name] = self.rewriter.scalar(scalar, plan.compute, plan.reason, node)
            self.rewriter.set_arguments(node, form, arguments)

"""Runs a node in another dtype: the one edit behind promotion, opmath, safety and precision."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ..compat.fakes import run_fake
from ..compat.operators import OpOverload
from ..formats.keys import Reason
from ..rules.lattice import ARITHMETIC, INTEGERS, convert_number, is_lossless
from ..rules.plan import Plan
from ..rules.promotion import requested_dtype, result_dtypes
from ..rules.schemas import aten, functional_form, parameters, unbind, written_arguments
from .draft import Draft
from .editor import Editor
from .nodes import SYMBOLIC, arguments_of, dtype_of, label_of, op_of, value_of, values_of
from .scalars import SIZE_ARITHMETIC, Scalars


class Rewriter(Editor):
    def __init__(self, draft: Draft, graph: fx.Graph) -> None:
        super().__init__(draft, graph)
        self.scalar = Scalars(self).tensor

    def call(self, before: fx.Node, op: OpOverload, *args: Any) -> fx.Node:
        """Returns a new node, whose value comes from running the op on fake tensors."""
        return self.insert(before, op, args, {}, run_fake(op, value_of(args), {}))

    def convert_operands(self, node: fx.Node, plan: Plan) -> dict[str, Any]:
        """Returns the arguments with operands in the compute dtype, and indices in int64."""
        arguments = arguments_of(node)
        values = values_of(arguments)
        asked = requested_dtype(arguments) is not None
        for name in plan.converted:
            if name in arguments:
                direct = plan.compute != plan.promoted and plan.skips_rounding(name, values)
                rounding: Reason | None = None if direct else "model" if asked else "promotion"
                arguments[name] = self._convert(arguments[name], plan, rounding, name, node)
        for name in plan.rule.indices:
            if name in arguments:
                convert = functools.partial(self._index, name in plan.rule.masks, node)
                arguments[name] = fx.node.map_arg(arguments[name], convert)
        if asked and plan.converted:
            arguments["dtype"] = plan.compute
        return arguments

    def _convert(
        self, operand: Any, plan: Plan, rounding: Reason | None, name: str, before: fx.Node
    ) -> Any:
        if isinstance(operand, list | tuple):
            return [self._convert(item, plan, rounding, name, before) for item in operand]
        if isinstance(operand, int | float) and not plan.compute.is_complex:
            if plan.compute.is_floating_point and (
                name in plan.rule.unrounded or plan.promoted == torch.float32
            ):
                return float(operand) if isinstance(operand, bool) else operand
            number = convert_number(operand, plan.promoted)
            same = number == operand and type(operand) is int and plan.compute != torch.bool
            return operand if same else number
        if not isinstance(operand, fx.Node):
            return operand
        if isinstance(value_of(operand), SYMBOLIC):
            assert isinstance(before.target, OpOverload)
            if parameters(before.target)[name].type != "Tensor":
                return operand
            operand = self.scalar(
                operand,
                plan.promoted if rounding else plan.compute,
                rounding or plan.reason,
                before,
            )
        dtype = dtype_of(operand)
        if dtype not in ARITHMETIC:
            return operand
        assert dtype is not None
        if rounding and (plan.compute == plan.promoted or not is_lossless(dtype, plan.promoted)):
            operand = self.cast(operand, plan.promoted, rounding, before)
        return self.cast(operand, plan.compute, plan.reason, before)

    def _index(self, may_be_mask: bool, before: fx.Node, index: fx.Node) -> fx.Node:
        if may_be_mask and dtype_of(index) == torch.uint8:
            return self.cast(index, torch.bool, "promotion", before)
        if dtype_of(index) in INTEGERS:
            return self.cast(index, torch.int64, "promotion", before)
        return index

    def run_in(self, node: fx.Node, plan: Plan) -> None:
        """Applies a plan to a functional node: operands converted, results cast back."""
        op = op_of(node)
        assert op is not None
        arguments = self.convert_operands(node, plan)
        if arguments != arguments_of(node) or _has_numbers(arguments, plan):
            self.set_arguments(node, op, arguments)
        self.retype(node, plan.results)
        is_norm = "first" in plan.rule.results
        if plan.compute == plan.promoted and not is_norm:
            return
        wanted = [getattr(value, "dtype", None) for value in _as_list(node.meta["val"])]
        computed = result_dtypes(plan.rule, values_of(arguments), plan.compute, len(wanted))
        if None in computed and wanted[0] != computed[0]:
            actual = run_fake(op, value_of(node.args), values_of(dict(node.kwargs)))
            computed = tuple(getattr(value, "dtype", None) for value in _as_list(actual))
        self.retype(node, computed)
        self.cast_results(node, wanted, plan.reason)

    def cast_results(
        self, node: fx.Node, wanted: Sequence[torch.dtype | None], reason: Reason
    ) -> None:
        """Gives the readers of each of the node's results that result in its wanted dtype."""
        is_tuple = isinstance(node.meta["val"], list | tuple)
        for output in list(node.users) if is_tuple else [node]:
            dtype = wanted[output.args[1] if is_tuple else 0]  # type: ignore[index]
            if dtype is not None and dtype != dtype_of(output):
                self.redirect(output, self.new_cast(output, dtype, reason, output.next, node))

    def make_functional(self, node: fx.Node) -> fx.Node:
        """Turns ``x.add_(y)`` into ``x.copy_(x.add(y))``, and returns the functional node."""
        op = op_of(node)
        functional = functional_form(op)
        assert op is not None and functional is not None
        arguments = arguments_of(node)
        destination = arguments[written_arguments(op)[0]]
        kept = {name: arguments[name] for name in parameters(functional) if name in arguments}
        result = self.insert(node, functional, *unbind(functional, kept), node.meta["val"])
        if str(value_of(destination).shape) != str(value_of(node).shape):
            # An `out=` of another shape is resized, and nothing that it held is left.
            destination = self.insert(
                node, aten.empty_like.default, (result,), {"dtype": dtype_of(node)}, value_of(node)
            )
        self.set_arguments(node, aten.copy_.default, {"self": destination, "src": result})
        return result

    def erase_unused(self) -> None:
        """Erases the casts, scalars and size arithmetic that edits left without users."""
        for node in reversed(self.graph.nodes):
            if node.users or node.op != "call_function":
                continue
            if label_of(node) or node.target in (
                *SIZE_ARITHMETIC,
                torch.sym_float,
                aten.scalar_tensor.default,
            ):
                self.graph.erase_node(node)


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _has_numbers(arguments: Mapping[str, Any], plan: Plan) -> bool:
    # `True == 1 == 1.0`, so comparing the arguments misses a change of kind.
    return any(isinstance(arguments.get(name), int | float) for name in plan.converted)

"""The edits that passes make: casts, scalars, and running a node in another dtype."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ..lattice import ARITHMETIC, convert_number, is_lossless
from ..nodes import (
    SYMBOLIC,
    annotate,
    arguments_of,
    dtype_of,
    label_of,
    op_of,
    value_of,
    values_of,
)
from ..ops import aten, functional_form, parameters, unbind, written_arguments
from ..reasons import OP_KEY, REASON_KEY, Reason
from ..rules.dtypes import result_dtypes
from ..rules.plan import Plan
from ..torch_internals import (
    ITEM,
    TO_COPY,
    OpOverload,
    expression,
    fake_like,
    run_fake,
    tree_leaves,
)
from .aliasing import Aliases
from .draft import Draft

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node")
_SIZE_ARITHMETIC = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.pow: aten.pow.Tensor_Tensor,
    operator.neg: aten.neg.default,
    torch.sym_sqrt: aten.sqrt.default,
    torch.sym_max: aten.maximum.default,
    torch.sym_min: aten.minimum.default,
}


class Rewriter:
    """Edits one graph. Its nodes must be visited in order: earlier casts serve later nodes."""

    def __init__(self, draft: Draft, graph: fx.Graph) -> None:
        self.draft, self.graph = draft, graph
        self._casts: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}
        self._scalars: dict[tuple[Any, ...], fx.Node] = {}
        self._values: dict[tuple[Any, ...], torch.Tensor] = {}
        self._aliases = Aliases()
        self._casts_by_base: dict[fx.Node, list[tuple[fx.Node, torch.dtype]]] = {}

    # Nodes

    def insert(
        self,
        before: fx.Node,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        value: Any,
        serves: fx.Node | None = None,
    ) -> fx.Node:
        """A new node, attributed to the module and source line of the node that it serves."""
        meta = (serves or before).meta
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta = {key: meta[key] for key in _PROVENANCE if key in meta}
        custom = {k: v for k, v in meta.get("custom", {}).items() if k != REASON_KEY}
        node.meta["custom"] = {OP_KEY: str((serves or before).target), **custom}
        node.meta["val"] = value
        return node

    def redirect(self, old: fx.Node, new: fx.Node) -> None:
        """Makes every other user of ``old`` use ``new``."""
        old.replace_all_uses_with(new, lambda user: user is not new)
        self.draft.record_replacement(old, new)

    def replace(self, old: fx.Node, new: fx.Node | Sequence[fx.Node]) -> None:
        if isinstance(new, fx.Node):
            self.redirect(old, new)
        else:
            for item in list(old.users):
                self.replace(item, new[item.args[1]])  # type: ignore[index]
        self.graph.erase_node(old)

    def inline_subgraph(
        self, module: torch.nn.Module, call: fx.Node, body: fx.Node, inputs: Sequence[Any]
    ) -> None:
        """Replaces a higher-order op that only wraps ``body`` by the body's nodes."""
        subgraph = getattr(module, str(body.target))
        copies = dict(zip(subgraph.graph.find_nodes(op="placeholder"), inputs, strict=True))
        with self.graph.inserting_before(call):
            outputs = self.graph.graph_copy(subgraph.graph, copies)
        for old in subgraph.graph.find_nodes(op="get_attr"):
            copies[old].target = f"{body.target}_{old.target}"
            setattr(module, copies[old].target, getattr(subgraph, old.target))
        self.replace(call, outputs)  # type: ignore[arg-type]
        if not body.users:
            self.graph.erase_node(body)
            delattr(module, str(body.target))

    def set_arguments(self, node: fx.Node, op: OpOverload, arguments: Mapping[str, Any]) -> None:
        node.target = op
        node.args, node.kwargs = unbind(op, arguments)

    def retyped(self, value: Any, dtype: torch.dtype | None) -> Any:
        if not isinstance(value, torch.Tensor) or dtype in (None, value.dtype):
            return value
        assert dtype is not None
        key = (dtype, value.device, *map(expression, (*value.shape, *value.stride())))
        if key not in self._values:
            self._values[key] = fake_like(value, dtype)
        return self._values[key]

    def retype(self, node: fx.Node, dtypes: Sequence[torch.dtype | None]) -> None:
        """Records new dtypes for a node's outputs."""
        old = node.meta["val"]
        if isinstance(old, list | tuple):
            new = type(old)(map(self.retyped, old, dtypes))
            for item in node.users:
                if item.target is operator.getitem:
                    self.retype(item, [dtypes[item.args[1]]])  # type: ignore[index]
        else:
            new = self.retyped(old, dtypes[0])
        if new is not old:
            node.meta["val"] = new
            node.meta.pop("tensor_meta", None)

    # Casts and scalars

    def cast(self, node: fx.Node, dtype: torch.dtype, reason: Reason, before: fx.Node) -> fx.Node:
        """``node`` in ``dtype``. Each value is cast to a dtype once."""
        if dtype_of(node) == dtype:
            return node
        if (node, dtype) not in self._casts:
            self.remember_cast(self.new_cast(node, dtype, reason, before))
        return self._casts[node, dtype]

    def new_cast(
        self,
        node: fx.Node,
        dtype: torch.dtype,
        reason: Reason,
        before: fx.Node,
        serves: fx.Node | None = None,
    ) -> fx.Node:
        value = self.retyped(value_of(node), dtype)
        if any(type(stride) is int and stride == 0 for stride in value.stride()):
            self.draft.layouts_changed = True  # The cast of an expanded tensor is dense.
        cast = self.insert(before, TO_COPY, (node,), {"dtype": dtype}, value, serves)
        annotate(cast, REASON_KEY, reason)
        return cast

    def remember_cast(self, cast: fx.Node) -> None:
        source, dtype = cast.all_input_nodes[0], cast.meta["val"].dtype
        self._casts.setdefault((source, dtype), cast)
        if self.draft.has_mutation:
            for base in self._aliases.bases(source):
                self._casts_by_base.setdefault(base, []).append((source, dtype))

    def note_writes(self, node: fx.Node) -> None:
        """Forgets the casts that ``node`` makes stale, if it writes in place."""
        if not self.draft.has_mutation or node.op != "call_function":
            return
        if (op := op_of(node)) is not None:
            written = tree_leaves([arguments_of(node).get(name) for name in written_arguments(op)])
        else:  # A subgraph may write to any of its inputs.
            has_subgraph = any(source.op == "get_attr" for source in node.all_input_nodes)
            written = node.all_input_nodes if has_subgraph else []
        for tensor in filter(None, written):
            for base in self._aliases.bases(tensor):
                for key in self._casts_by_base.pop(base, ()):
                    self._casts.pop(key, None)

    def scalar(self, number: Any, dtype: torch.dtype, reason: Reason, before: fx.Node) -> fx.Node:
        """A Python number, or a node that is a symbolic one, as a 0-dim tensor."""
        like = self._a_tensor_near(before)
        key = (number if isinstance(number, fx.Node) else repr(number), dtype, like.device)
        if key not in self._scalars:
            if isinstance(value_of(number), torch.SymFloat):
                self._scalars[key] = self._float_of_sizes(number, dtype, reason, before)
            else:
                self._scalars[key] = self._scalar_tensor(number, dtype, reason, before)
        return self._scalars[key]

    def _scalar_tensor(
        self, number: Any, dtype: torch.dtype, reason: Reason, before: fx.Node
    ) -> fx.Node:
        like = self._a_tensor_near(before)
        options = {"dtype": dtype, "device": like.device}
        value = fake_like(like, dtype, zero_dim=True)
        node = self.insert(before, aten.scalar_tensor.default, (number,), options, value)
        if isinstance(number, fx.Node):  # It becomes a Cast in ONNX.
            annotate(node, REASON_KEY, reason)
        return node

    def _float_of_sizes(
        self, number: fx.Node, dtype: torch.dtype, reason: Reason, before: fx.Node
    ) -> fx.Node:
        """Redoes arithmetic on sizes with tensors: the exporter would do it all in float32."""
        wide = torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32
        if number.target is torch.sym_float:
            return self.scalar(number.args[0], dtype, reason, before)
        if number.target in (aten.item.default, ITEM) and not self.draft.has_mutation:
            source = number.all_input_nodes[0]
            if not value_of(source).ndim:
                return self.cast(source, dtype, reason, before)
        if number.target not in _SIZE_ARITHMETIC:
            return self._scalar_tensor(number, dtype, reason, before)
        operands = [self.scalar(operand, wide, reason, before) for operand in number.args]
        op = _SIZE_ARITHMETIC[number.target]
        result = self.insert(before, op, operands, {}, value_of(operands[0]))
        return self.cast(result, dtype, reason, before)

    @staticmethod
    def _a_tensor_near(node: fx.Node) -> torch.Tensor:
        value = node.meta["val"]
        return value[0] if isinstance(value, list | tuple) else value

    # Plans

    def convert_operands(self, node: fx.Node, plan: Plan) -> dict[str, Any]:
        """The node's arguments, with operands in the plan's compute dtype and indices in int64."""
        arguments = arguments_of(node)
        values = values_of(arguments)
        asked = arguments.get("dtype") is not None
        for name in plan.converted:
            if name in arguments:
                direct = plan.compute != plan.promoted and plan.skips_rounding(name, values)
                rounding = None if direct else "model" if asked else "promotion"
                arguments[name] = self._convert(arguments[name], plan, rounding, name, node)
        for name in plan.rule.indices:
            arguments[name] = fx.node.map_arg(arguments[name], lambda i: self._index(i, node))
        if asked and plan.converted:
            arguments["dtype"] = plan.compute
        if arguments.get("half_to_float"):
            arguments["half_to_float"] = False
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

    def _index(self, index: fx.Node, before: fx.Node) -> fx.Node:
        if dtype_of(index) == torch.uint8 and "index" in str(before.target):  # A legacy mask.
            return self.cast(index, torch.bool, "promotion", before)
        if dtype_of(index) in (torch.int32, torch.uint8):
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
        is_tuple = isinstance(node.meta["val"], list | tuple)
        for output in list(node.users) if is_tuple else [node]:
            dtype = wanted[output.args[1] if is_tuple else 0]  # type: ignore[index]
            if dtype is not None and dtype != dtype_of(output):
                self.redirect(output, self.new_cast(output, dtype, plan.reason, output.next, node))

    def make_functional(self, node: fx.Node) -> fx.Node:
        """Turns ``x.add_(y)`` into ``x.copy_(x.add(y))``, and returns the functional node."""
        op = op_of(node)
        functional = functional_form(op)
        assert op is not None and functional is not None
        arguments = arguments_of(node)
        destination = arguments[written_arguments(op)[0]]
        kept = {name: arguments[name] for name in parameters(functional) if name in arguments}
        result = self.insert(node, functional, *unbind(functional, kept), node.meta["val"])
        self.set_arguments(node, aten.copy_.default, {"self": destination, "src": result})
        return result

    def erase_unused(self) -> None:
        """Erases the casts, scalars and size arithmetic that edits left without users."""
        for node in reversed(self.graph.nodes):
            if node.users or node.op != "call_function":
                continue
            if label_of(node) or node.target in (
                *_SIZE_ARITHMETIC,
                torch.sym_float,
                aten.scalar_tensor.default,
            ):
                self.graph.erase_node(node)


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _has_numbers(arguments: Mapping[str, Any], plan: Plan) -> bool:
    # `True == 1 == 1.0`, so comparing the arguments misses a change of kind.
    return any(isinstance(arguments.get(name), int | float) for name in plan.converted)

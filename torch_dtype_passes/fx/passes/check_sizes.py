"""Makes a program check the sizes of its inputs before it does anything else.

    y = x * 2           ->      _assert_scalar(x.shape[0] > 4, "model.py:7: ...")
                                y = x * 2

The stock exporter drops assertions. For it, an input is multiplied by a one that exists only
where the condition holds, as the view of ``ones(1 + max(5 - x.shape[0], 0))`` as a scalar does.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ...compat.fakes import fake_like, run_fake
from ...compat.operators import ASSERT_SCALAR
from ...compat.symbols import expression
from ...errors import DtypeError
from ...formats.keys import GUARD_KEY
from ...origin import Origin
from ...rules.lattice import ARITHMETIC
from ...rules.schemas import aten
from ..nodes import annotate, dtype_of, packet_of, reads_only_shape, value_of
from ..program_draft import ProgramDraft
from ..rewriter import Rewriter
from ..sizes.axes import named_sizes
from ..sizes.conditions import Condition, Term, evaluated, leaves

_OPPOSITES = {operator.gt: operator.lt, operator.ge: operator.le}


def assert_sizes(draft: ProgramDraft, guards: Sequence[Condition]) -> list[fx.Node]:
    """Returns the assertions. A guard on sizes that have become static needs none."""
    builder, checks = _Builder(draft), []
    for guard in guards:
        if isinstance(holds := builder.build(guard.term), fx.Node):
            operands = holds, str(guard)
            checks.append(builder.rewriter.insert(builder.first, ASSERT_SCALAR, operands, {}, None))
    return checks


def fail_in_an_op(draft: ProgramDraft, guards: Sequence[Condition]) -> None:
    """Turns each guard into an op that fails.

    The guard is that op's stack trace, which ONNX nodes keep.
    """
    graph, builder = draft.root.graph, _Builder(draft)
    present = {node.meta.get("custom", {}).get(GUARD_KEY) for node in graph.nodes} if guards else ()
    if not (missing := [guard for guard in guards if str(guard) not in present]):
        return
    # An input stops the graph early. One that is only measured or written to will not do.
    inputs = [node for node, spec in draft.inputs.items() if not spec.target]
    inputs = [node for node in inputs if node not in draft.written and any(map(_reads, node.users))]
    output = graph.output_node()
    carrier = next(n for n in (*inputs, *output.all_input_nodes) if dtype_of(n) in ARITHMETIC)
    before = builder.first if carrier in inputs else output
    for guard in missing:
        count = builder.build((operator.add, 1, _violation(guard.term)))
        if not isinstance(size := value_of(count), torch.SymInt) or expression(size).is_number:
            raise DtypeError.at(
                Origin("The trace", source=guard.source),
                f"it holds only if {guard.text}, which plain torch.onnx.export cannot check",
                "Use torch_dtype_passes.export",
            )
        carrier = _times_one(carrier, count, str(guard), before, builder.rewriter)


def _violation(term: Term) -> Term:
    """Builds an integer that is 0 where the condition holds, and positive elsewhere."""
    function, *operands = term if isinstance(term, tuple) else (None,)
    if function in (operator.and_, operator.or_):
        return operator.add if function is operator.and_ else torch.sym_min, *map(
            _violation, operands
        )
    if function is torch.sym_not:
        return torch.sym_max, (operator.sub, 1, _violation(operands[0])), 0
    if function is operator.ne:
        return _violation((torch.sym_not, (operator.eq, *operands)))
    if function in _OPPOSITES:
        return _violation((_OPPOSITES[function], *reversed(operands)))
    excess = (operator.sub, *operands)
    if function is operator.eq:
        return torch.sym_max, excess, (operator.sub, *reversed(operands))
    return torch.sym_max, (operator.add, excess, 1) if function is operator.lt else excess, 0


def _times_one(
    x: fx.Node, count: fx.Node, message: str, before: fx.Node, rewriter: Rewriter
) -> fx.Node:
    value = value_of(x)
    options = {"dtype": value.dtype, "device": value.device}
    row = run_fake(aten.new_ones.default, (value, [value_of(count)]), {})
    ones = rewriter.insert(before, aten.ones.default, ([count],), options, row)
    scalar = fake_like(value, value.dtype, zero_dim=True)
    one = rewriter.insert(before, aten.view.default, (ones, []), {}, scalar)
    one.meta["stack_trace"] = message
    multiply = aten.logical_and.default if value.dtype == torch.bool else aten.mul.Tensor
    product = rewriter.insert(before, multiply, (x, one), {}, value)
    for node in (one, product):
        annotate(node, GUARD_KEY, message)
    for user in [user for user in x.users if user > product]:
        user.replace_input_with(x, product)
    return product


def _reads(user: fx.Node) -> bool:
    """Whether it needs more of its operand than the shape."""
    is_a_template = getattr(packet_of(user), "__name__", "").endswith("_as")
    return dtype_of(user) is not None and not (is_a_template or reads_only_shape(user))


class _Builder:
    """Emits arithmetic on the sizes of the inputs, in front of the program's first op."""

    def __init__(self, draft: ProgramDraft) -> None:
        self.rewriter = Rewriter(draft, draft.root.graph)
        self.first = next(node for node in draft.root.graph.nodes if node.op != "placeholder")
        self._places = {
            name: (node, dim, size)
            for node, spec in draft.inputs.items()
            if not spec.target
            for dim, (name, size) in enumerate(named_sizes(node).items())
        }

    def build(self, term: Term) -> Any:
        names = {leaf for leaf in leaves(term) if isinstance(leaf, str)}
        return evaluated(term, {name: self._size(name) for name in sorted(names)}, self._call)

    def _size(self, name: str) -> Any:
        node, dim, size = self._places[name]
        if isinstance(size, int) or not dtype_of(node):
            return size if isinstance(size, int) else node
        return self.rewriter.insert(self.first, aten.sym_size.int, (node, dim), {}, size)

    def _call(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not any(isinstance(operand, fx.Node) for operand in operands):
            return function(*operands)
        if function in (operator.floordiv, operator.mod) and isinstance(operands[1], fx.Node):
            operands = operands[0], self._call(torch.sym_max, operands[1], 1)  # A size can be 0.
        return self.rewriter.insert(
            self.first, function, operands, {}, function(*value_of(operands))
        )

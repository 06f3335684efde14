"""Runs a program as export recorded it, in several precisions side by side.

None of the library's passes has a part in this, so a fault in one cannot vouch for itself.
"""

import collections
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ..compat.operators import ASSERT_METADATA
from ..compat.trees import tree_leaves, tree_map
from ..fx.aliasing import written_bases
from ..fx.autocast import (
    STATE_KEY,
    State,
    autocast_device,
    entering,
    recorded_autocast,
    state_of_region,
)
from ..fx.grad_regions import GRAD_MODE
from ..fx.nodes import dtype_of, is_cast, op_of, subgraphs
from ..rules.lattice import FLOATS, HALVES
from ..rules.schemas import aten

_AUTOCAST = torch.ops.higher_order.wrap_with_autocast

Operands = tuple[Sequence[Any], dict[str, Any]]


class Eager:
    """One way to run each op: as it is."""

    def take(self, value: torch.Tensor, kind: InputKind) -> torch.Tensor:
        return value if kind == InputKind.PARAMETER else value.clone()  # It may be written to.

    def call(self, node: fx.Node, operands: Operands, autocast: State) -> Any:
        assert callable(node.target)
        if not autocast:
            return node.target(*operands[0], **operands[1])
        with entering(autocast):
            return node.target(*operands[0], **operands[1])


class Widened(Eager):
    """With every float at least as wide as ``dtype``. Weights convert only while in use."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def widened(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not isinstance(dtype, torch.dtype) or dtype not in FLOATS - {torch.float64}:
            return value
        return self.dtype if dtype is value else value.to(self.dtype)

    def take(self, value: torch.Tensor, kind: InputKind) -> torch.Tensor:
        return value if kind == InputKind.PARAMETER else self.widened(value.clone())

    def call(self, node: fx.Node, operands: Operands, autocast: State) -> Any:
        if node.target is ASSERT_METADATA:
            return None
        if node.target is not aten.view.dtype:
            try:
                result = super().call(node, tree_map(self._prepared, operands), {})
                # In eager a cast made a copy, so a write to it must not reach its source.
                return tree_map(self.widened, result.clone() if is_cast(node) else result)
            except (AssertionError, NotImplementedError, RuntimeError):
                pass  # A quantized or custom op may take only its own dtypes.
        sources = tree_leaves((node.args, node.kwargs))
        recorded = iter(map(dtype_of, sources))
        own = tree_map(lambda v: v.to(d) if (d := next(recorded, None)) else v, operands)
        return tree_map(self.widened, super().call(node, own, autocast))

    def _prepared(self, operand: Any) -> Any:
        if not isinstance(operand, fx.GraphModule):
            return self.widened(operand)
        return lambda *inputs: _walk(operand, [[v] for v in inputs], [self], {}, _each_alone)[0]


# Takes a node, each way's operands, and a function that runs it. Returns each way's result.
Step = Callable[[fx.Node, list[Operands], Callable[[], list[Any]]], list[Any]]


def _each_alone(node: fx.Node, operands: list[Operands], run: Callable[[], list[Any]]) -> list[Any]:
    return run()


def run_program(
    program: ExportedProgram, inputs: Sequence[Any], ways: Sequence[Eager], step: Step = _each_alone
) -> list[list[Any]]:
    """For each way, the outputs that the user sees, flattened. ``inputs`` includes the weights."""
    signature, written = program.graph_signature, written_bases(program.graph_module)
    specs = zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    # A parameter that is written to, as by an embedding's `max_norm`, is copied like a buffer.
    kinds = (InputKind.BUFFER if node in written else spec.kind for node, spec in specs)
    taken = (
        [way.take(value, kind) if isinstance(value, torch.Tensor) else value for way in ways]
        for value, kind in zip(inputs, kinds, strict=True)
    )
    around = _autocast_around(program.graph_module)
    with torch.no_grad(), entering({}):
        results = _walk(program.graph_module, taken, ways, around, step)
    is_seen = [spec.kind == OutputKind.USER_OUTPUT for spec in signature.output_specs]
    return [[v for v, seen in zip(result, is_seen, strict=True) if seen] for result in results]


def _walk(
    module: fx.GraphModule, inputs: Any, ways: Sequence[Eager], autocast: State, step: Step
) -> list[Any]:
    nodes, inputs = list(module.graph.nodes), iter(inputs)
    readers = collections.Counter(source for node in nodes for source in node.all_input_nodes)
    values: dict[fx.Node, Sequence[Any]] = {}

    def operands_of(node: fx.Node, way: int) -> Any:
        return fx.node.map_arg((node.args, node.kwargs), lambda source: values[source][way])

    def call(node: fx.Node, operands: list[Operands]) -> list[Any]:
        return [way.call(node, own, autocast) for way, own in zip(ways, operands, strict=True)]

    for node in nodes[:-1]:
        operands = [operands_of(node, way) for way in range(len(ways))]
        if node.op == "placeholder":
            values[node] = next(inputs)
        elif node.op == "get_attr":
            values[node] = [operator.attrgetter(node.target)(module)] * len(ways)
        elif node.target in (_AUTOCAST, GRAD_MODE):
            args, body = operands[0][0], 4 if node.target is _AUTOCAST else 1
            inside = {
                **autocast,
                **(state_of_region(*args[:3]) if node.target is _AUTOCAST else {}),
            }
            given = zip(*(own[body + 1 :] for own, _ in operands), strict=True)
            values[node] = _walk(args[body], given, ways, inside, step)
        else:
            values[node] = step(node, operands, functools.partial(call, node, operands))
        readers.subtract(node.all_input_nodes)
        for finished in (source for source in (node, *node.all_input_nodes) if not readers[source]):
            del values[finished]
    return [operands_of(nodes[-1], way)[0][0] for way in range(len(ways))]


def _autocast_around(module: fx.GraphModule) -> State:
    """Autocast around a capture leaves no region, but shows in the dtypes that were recorded."""
    state: dict[str, torch.dtype | None] = {}
    for node in _outside_regions(module):
        if STATE_KEY in node.meta:
            return dict(node.meta[STATE_KEY])
        if op_of(node) and (device := autocast_device(node)) and (dtype := recorded_autocast(node)):
            state[device] = dtype if dtype in HALVES else state.get(device, torch.float16)
    return state


def _outside_regions(module: fx.GraphModule) -> Iterator[fx.Node]:
    for node in module.graph.nodes:
        yield node
        for body in () if node.target is _AUTOCAST else subgraphs(module, node):
            yield from _outside_regions(body)

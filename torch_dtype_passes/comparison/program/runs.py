"""Runs a program as export recorded it, in several precisions side by side.

None of the library's passes has a part in this, so a fault in one cannot vouch for itself.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ...compat.operators import ASSERT_METADATA
from ...compat.trees import tree_leaves, tree_map
from ...fx.aliasing import written_bases
from ...fx.autocast import (
    STATE_KEY,
    AutocastState,
    autocast_device,
    entering,
    recorded_autocast,
    state_of_region,
)
from ...fx.grad_regions import GRAD_MODE
from ...fx.interpreter import FxInterpreter
from ...fx.nodes import dtype_of, input_specs, is_cast, op_of, subgraphs
from ...rules.lattice import FLOATS, HALVES
from ...rules.schemas import aten

_AUTOCAST = torch.ops.higher_order.wrap_with_autocast

Operands = tuple[Sequence[Any], dict[str, Any]]


class EagerMode:
    """Runs each op as it is."""

    def take(self, value: torch.Tensor, kind: InputKind) -> torch.Tensor:
        return value if kind == InputKind.PARAMETER else value.clone()  # It may be written to.

    def call(self, node: fx.Node, operands: Operands, autocast: AutocastState) -> Any:
        assert callable(node.target)
        if not autocast:
            return node.target(*operands[0], **operands[1])
        with entering(autocast):
            return node.target(*operands[0], **operands[1])


class WidenedMode(EagerMode):
    """Runs each op with every float at least as wide as ``dtype``.

    A weight is converted only while it is in use.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def widened(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not isinstance(dtype, torch.dtype) or dtype not in FLOATS - {torch.float64}:
            return value
        return self.dtype if dtype is value else value.to(self.dtype)

    def take(self, value: torch.Tensor, kind: InputKind) -> torch.Tensor:
        return value if kind == InputKind.PARAMETER else self.widened(value.clone())

    def call(self, node: fx.Node, operands: Operands, autocast: AutocastState) -> Any:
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
        return lambda *inputs: _Lockstep([self], {}, _each_alone).results(operand, zip(inputs))[0]


# Takes a node, each mode's operands, and a function that runs it. Returns each mode's result.
_Hook = Callable[[fx.Node, list[Operands], Callable[[], list[Any]]], list[Any]]


def _each_alone(node: fx.Node, operands: list[Operands], run: Callable[[], list[Any]]) -> list[Any]:
    return run()


def run_program(
    program: ExportedProgram,
    inputs: Sequence[Any],
    modes: Sequence[EagerMode],
    step: _Hook = _each_alone,
) -> list[list[Any]]:
    """Runs the program in each mode, and returns each one's flattened outputs.

    ``inputs`` includes the weights.
    """
    signature, written = program.graph_signature, written_bases(program.graph_module)
    specs = input_specs(program).items()
    # A parameter that is written to, as by an embedding's `max_norm`, is copied like a buffer.
    kinds = (InputKind.BUFFER if node in written else spec.kind for node, spec in specs)
    taken = (
        [mode.take(value, kind) if isinstance(value, torch.Tensor) else value for mode in modes]
        for value, kind in zip(inputs, kinds, strict=True)
    )
    around = _autocast_around(program.graph_module)
    with torch.no_grad(), entering({}):
        results = _Lockstep(modes, around, step).results(program.graph_module, taken)
    is_seen = [spec.kind == OutputKind.USER_OUTPUT for spec in signature.output_specs]
    return [[v for v, seen in zip(result, is_seen, strict=True) if seen] for result in results]


class _PerMode:
    """Holds one value for each mode."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values


class _Lockstep(FxInterpreter):
    """Runs each op in every mode before it goes on to the next op."""

    def __init__(self, modes: Sequence[EagerMode], autocast: AutocastState, step: _Hook) -> None:
        self._modes, self._autocast, self._step = modes, autocast, step

    def results(self, module: fx.GraphModule, inputs: Iterable[Sequence[Any]]) -> list[Any]:
        return self._for_each_mode(self.run(module, map(_PerMode, inputs)))

    def fetch(self, attribute: Any) -> _PerMode:
        return _PerMode([attribute] * len(self._modes))

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _PerMode:
        operands = self._for_each_mode((args, kwargs))
        if node.target in (_AUTOCAST, GRAD_MODE):
            first, body = operands[0][0], 4 if node.target is _AUTOCAST else 1
            entered = state_of_region(*first[:3]) if node.target is _AUTOCAST else {}
            given = zip(*(own[body + 1 :] for own, _ in operands), strict=True)
            inside = _Lockstep(self._modes, {**self._autocast, **entered}, self._step)
            return _PerMode(inside.results(first[body], given))

        def run() -> list[Any]:
            pairs = zip(self._modes, operands, strict=True)
            return [mode.call(node, own, self._autocast) for mode, own in pairs]

        return _PerMode(self._step(node, operands, run))

    def _for_each_mode(self, structure: Any) -> list[Any]:
        def picked(mode: int, value: Any) -> Any:
            return value.values[mode] if isinstance(value, _PerMode) else value

        modes = range(len(self._modes))
        return [fx.node.map_aggregate(structure, functools.partial(picked, mode)) for mode in modes]


def _autocast_around(module: fx.GraphModule) -> AutocastState:
    """Returns the autocast state around the capture.

    It leaves no region, but shows in the recorded dtypes.
    """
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

"""Predicts a lowered model's outputs by rounding a float32 run where that graph would round."""

import contextlib
import functools
import heapq
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ...backends.eager_products import with_half_sums
from ...backends.interpreter import as_it_is, is_float32
from ...backends.rounding import rounded
from ...backends.run_errors import RunError
from ...backends.single_nodes import Run
from ...onnx.graphs import MOVES_VALUES, TO_TORCH, as_tensor, is_op
from ...verification.measure import relative_l2, worst_error
from ...verification.model_cases import ModelReference
from ...verification.samples import Call
from ...verification.sketches import sample
from ..calibration import Calibration
from ..options import Options
from ..view.kinds import Kind
from ..view.of_model import ModelView
from ..view.ops import Op
from .model_dtypes import Ends

# A search may spend this many multiplications on ranking, and as many on trying ops again.
_BUDGET = 4e10
_PER_OP = 2e6  # What running any op costs, in the same unit.


class SimulatedModel:
    """The search's `Predictor` for an ONNX model.

    The layers in ``half_weights`` read rounded weights, whatever they run in. With
    ``only_weights`` that is also all that happens to the lowered ones.
    """

    def __init__(
        self,
        reference: ModelReference,
        view: ModelView,
        calibration: Calibration,
        options: Options,
        ends: Ends,
        half_weights: Collection[Op] = (),
        only_weights: bool = False,
    ) -> None:
        self._reference, self._view, self._calibration = reference, view, calibration
        self._half, self._ends, self._only_weights = options.half, ends, only_weights
        self._blocks = options.backend.half_sums if options.half == torch.float16 else {}
        self._half_weights = set(half_weights)
        affordable = _BUDGET / sum(op.work + _PER_OP for op in view.ops)
        self._ranking_runs = int(min(max(affordable, 8), 64))
        self.retries = int(min(max(affordable / 2, 2), 24))

    def error(self, lowered: Collection[Op], goal: float) -> float:
        step, graph = functools.partial(self._step, set(lowered)), self._reference.model.graph

        def error_on(call: Call, want: list[Any]) -> float:
            try:
                results = self._reference.run(self._at_the_ends(graph.inputs, call.args), step)
            except RunError:  # Rounding has moved an index or a size.
                return math.inf
            return self._calibration.error(self._at_the_ends(graph.outputs, results), want)

        return self._calibration.worst(error_on, goal)

    def _at_the_ends(self, values: Sequence[ir.Value], tensors: Sequence[Any]) -> list[Any]:
        halves = (TO_TORCH.get(self._ends.get(value.name)) for value in values)
        return [rounded(x, half) if half else x for x, half in zip(tensors, halves, strict=True)]

    def harm(self, lowered: Collection[Op]) -> dict[Op, float]:
        """A file has no backward pass, so runs with one group of ops in half measure it.

        The group that does the most harm is halved again and again. Within a group, each op
        gets a share by its own rounding error.
        """
        _, hardest, want = next(iter(self._calibration))
        own = self._own_errors(hardest, lowered)

        def measured(group: list[Op]) -> tuple[float, int, list[Op]]:
            step, error = functools.partial(self._step, set(group), others=False), 1.0
            with contextlib.suppress(RunError):
                error = worst_error(self._reference.run(hardest.args, step), want, self._half)
            return -(min(error, 1.0) ** 2), next(count), group

        ops, count = [op for op in self._view.candidates if own.get(op)], itertools.count()
        size = math.ceil(len(ops) / (self._ranking_runs // 2)) or 1
        groups = sorted(measured(ops[start : start + size]) for start in range(0, len(ops), size))
        single = []
        for _ in range(self._ranking_runs // 4):
            while groups and len(groups[0][2]) == 1:
                single.append(heapq.heappop(groups))
            if groups:
                *_, group = heapq.heappop(groups)
                for part in (group[: len(group) // 2], group[len(group) // 2 :]):
                    heapq.heappush(groups, measured(part))
        harm = dict.fromkeys(lowered, 0.0)
        for negative, _, group in (*single, *groups):
            total = sum(own[op] for op in group)
            harm |= {op: -negative * own[op] / total for op in group}
        return harm

    def _own_errors(self, call: Call, lowered: Collection[Op]) -> dict[Op, float]:
        """The square of what each op is off by, if its operands are exact until it rounds them."""
        errors: dict[Op, float] = {}

        def step(node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
            exact, op = run(operands), self._view.op_at[node.outputs[0]]
            if op in lowered and (op.kind not in Kind.MOVE | Kind.JOIN or op.is_layer):
                got, want = self._step({op}, node, operands, run, others=False)[0], exact[0]
                error = 1.0
                if got.shape == want.shape:
                    error = relative_l2(sample(as_tensor(got)), sample(as_tensor(want)), self._half)
                errors[op] = max(errors.get(op, 0.0), min(error, 1.0) ** 2)
            return exact

        self._reference.run(call.args, step)
        return errors

    def _step(
        self, lowered: set[Op], node: ir.Node, operands: list[Any], run: Run, others: bool = True
    ) -> list[Any]:
        op = self._view.op_at[node.outputs[0]]
        if op in lowered and not self._only_weights:
            return self._in_half(lowered, node, operands, run)
        if op in lowered or (others and op in self._half_weights):
            return self._with_half_weights(op, node, operands, run)
        return as_it_is(node, operands, run)

    def _rounded(self, array: Any) -> Any:
        return rounded(as_tensor(array), self._half).numpy() if is_float32(array) else array

    def _with_half_weights(self, op: Op, node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
        if op.learned_tables and is_op(node, *MOVES_VALUES):  # A table is too large to round whole.
            return list(map(self._rounded, run(operands)))
        pairs = zip(node.inputs, operands, strict=True)
        tables = op.learned_tables
        return run(
            [self._rounded(x) if v and self._view.op_at[v] in tables else x for v, x in pairs]
        )

    def _in_half(self, lowered: set[Op], node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
        view, operands = self._view, list(operands)
        positions = view.half_operands[node]
        wide = [i for i in positions if view.op_at[node.inputs[i]] not in lowered]  # type: ignore[index]
        if is_op(node, *MOVES_VALUES):
            return list(map(self._rounded, run(operands))) if wide else run(operands)
        for position in wide:
            if position in view.masks_of(node):
                operands[position] = operands[position].clip(min=torch.finfo(self._half).min)
            operands[position] = self._rounded(operands[position])
        results = run(operands)
        name = "Linear" if node.attributes.get_int("transB") else node.op_type
        if is_op(node, *self._blocks):
            (squares,) = run([x * x if is_float32(x) else x for x in operands])
            op, factors = view.op_at[node.outputs[0]], list(map(as_tensor, operands[:2]))
            total, terms = as_tensor(results[0]), op.work / max(op.elements, 1)
            sums = with_half_sums(
                total, as_tensor(squares).abs(), factors, terms, self._blocks[name]
            )
            results = [sums.numpy()]
        return list(map(self._rounded, results))

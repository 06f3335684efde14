"""Predicts the lowered ONNX graph's outputs by rounding a float32 run where that graph rounds."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from ..backends.rounding import Rounding, rounded
from ..compat.programs import flat_inputs
from ..compat.symbols import example_size
from ..compat.trees import tree_flatten, tree_leaves, tree_map
from ..fx.execution import Execution, own_random_numbers, tensors_in
from ..fx.nodes import op_of
from ..rules.schemas import bind
from ..verification.measure import worst_error
from ..verification.samples import Call
from .calibration import Calibration
from .options import ProgramOptions
from .preparing import widened
from .view.of_program import ProgramView
from .view.ops import Op


class Simulation(Execution):
    """Runs the float32 program as if the ops in ``lowered`` ran in half.

    The layers in ``half_weights`` read rounded weights, whatever they run in. With no ``rounding``
    that is also all that happens to those in ``lowered``.
    """

    def __init__(
        self,
        view: ProgramView,
        lowered: Collection[Op],
        rounding: Rounding | None,
        half_weights: Collection[Op] = (),
    ) -> None:
        super().__init__(view.draft)
        self.plans = {node: view.half_plans[node] for node in map(view.nodes.__getitem__, lowered)}
        self._view, self._rounding = view, rounding
        self._half_weights = {view.nodes[op] for op in half_weights}

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call = self.call_in_half if node in self.plans else self.call_in_float32
        return call(node, args, kwargs)

    def call_in_float32(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if node in self._half_weights:
            return self._with_half_weights(node, args, kwargs)
        return super().call(node, args, kwargs)

    def call_in_half(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._rounding is None:
            return self._with_half_weights(node, args, kwargs)
        op = op_of(node)
        assert op is not None
        result = self._rounding.call(op, bind(op, args, kwargs), self.plans[node])
        return _laid_out_like(result, node.meta["val"])

    def _with_half_weights(self, node: fx.Node, *operands: Any) -> Any:
        weights = [self._view.nodes[op] for op in self._view.op_at[node].learned_tables]
        half, (leaves, spec) = self._view.half_plans[node].compute, tree_flatten(operands)
        sources = tree_leaves((node.args, node.kwargs))
        pairs = zip(leaves, sources, strict=True)
        leaves = [rounded(value, half) if source in weights else value for value, source in pairs]
        return super().call(node, *spec.unflatten(leaves))


def _laid_out_like(value: Any, recorded: Any) -> Any:
    """A later view may count on eager's strides."""
    if not isinstance(value, torch.Tensor):
        return value
    strides = [example_size(stride) or 0 for stride in recorded.stride()]
    order = sorted(range(value.ndim), key=strides.__getitem__, reverse=True)
    return value.permute(order).contiguous().permute([order.index(d) for d in range(value.ndim)])


class _Attribution(Simulation):
    """Runs in float32, and weighs each node's own half error by the outputs' gradient."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.local = dict.fromkeys(self.plans, 0.0)
        self.weighted = dict.fromkeys(self.plans, 0.0)

    def take(self, node: fx.Node, value: Any) -> Any:
        return value.detach() if node in self.draft.inputs and torch.is_tensor(value) else value

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if node in self.plans:  # First, so that both calls draw the same random numbers.
            with torch.no_grad(), own_random_numbers(tensors_in(args)):
                approximate = tensors_in(self.call_in_half(node, args, kwargs))
        exact = self.call_in_float32(node, args, kwargs)
        if node in self.plans:
            with torch.no_grad():
                error = worst_error(approximate, tensors_in(exact), self.plans[node].compute)
                self.local[node] = min(error, 1.0) ** 2
            for want, got in zip(tensors_in(exact), approximate, strict=True):
                if want.dtype == torch.float32 and want.shape == got.shape:
                    self._weigh(node, want, (got - want.detach()).nan_to_num(0, 0, 0))
                elif self.local[node]:  # A decision flipped, and has no gradient.
                    self.weighted[node] += self.local[node]
        return exact

    def _weigh(self, node: fx.Node, value: torch.Tensor, error: torch.Tensor) -> None:
        def add_up(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                self.weighted[node] += (
                    (gradient * error).nan_to_num(0, 0, 0).double().square().sum().item()
                )

        (value if value.requires_grad else value.requires_grad_()).register_hook(add_up)


class SimulatedHalf:
    """The search's `Predictor` for a program. The last two arguments are those of `Simulation`."""

    retries = 24

    def __init__(
        self,
        program: ExportedProgram,
        view: ProgramView,
        calibration: Calibration,
        options: ProgramOptions,
        rounding: Rounding | None,
        half_weights: Collection[Op] = (),
    ) -> None:
        self._program, self._view = program, view
        self._calibration, self._interface = calibration, options.interface
        self._how = rounding, half_weights

    def error(self, lowered: Collection[Op], goal: float) -> float:
        simulation, calibration = Simulation(self._view, lowered, *self._how), self._calibration

        def error_on(call: Call, want: list[Any]) -> float:
            results = simulation.outputs(self._inputs(call))
            pairs = zip(results, self._interface.outputs, strict=True)
            return calibration.error([rounded(v, half) if half else v for v, half in pairs], want)

        return calibration.worst(error_on, goal)

    def harm(self, lowered: Collection[Op]) -> dict[Op, float]:
        """From one forward and one backward pass, on the hardest sample."""
        attribution, generator = (
            _Attribution(self._view, lowered, *self._how),
            torch.Generator().manual_seed(0),
        )
        _, hardest, _ = next(iter(self._calibration))
        try:
            results = tensors_in(attribution.outputs(self._inputs(hardest), grad=True))
            outputs = [result for result in results if result.requires_grad]
            # A random direction stands for all of them.
            directions = [
                torch.randn(o.shape, generator=generator).to(o) / (o.detach().norm() or 1)
                for o in outputs
            ]
            torch.autograd.backward(outputs, directions)
            harm = {n: h + 1e-3 * attribution.local[n] for n, h in attribution.weighted.items()}
        except (AssertionError, RuntimeError):  # An op has no derivative, so local errors must do.
            harm = attribution.local
        return {self._view.op_at[node]: share for node, share in harm.items()}

    def _inputs(self, call: Call) -> Sequence[Any]:
        as_taken = tuple(self._interface.narrowed(self._program, call))
        return flat_inputs(self._program, *tree_map(widened, as_taken))

"""An ONNX model as the reference: the same graph in float32, on onnxruntime's kernels."""

import collections
import contextlib
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from ..errors import InputError
from ..metrics.error import error_of
from ..metrics.limits import BROKEN
from ..metrics.sketches import extremes, subsample
from ..onnx.files.float32_form import Float32Form
from ..onnx.graph.metadata import onnx_origin
from ..onnx.graph.nodes import (
    MOVES_VALUES,
    STEP_FUNCTIONS,
    TO_TORCH,
    bodies,
    is_op,
    tensor_view,
    values_read,
)
from ..onnx.graph.random_numbers import fixed_draws, other_draws
from ..rules.lattice import FLOATS, narrowest
from ..runtime.errors import RunError
from ..runtime.interpreter import NodeHook, OnnxInterpreter, is_float32
from ..runtime.rounding import rounded_by_chance
from ..runtime.single_nodes import Run
from ..samples.arrays import RANDOM, as_result, read_feeds
from .baseline import NOISY_RUNS, OUTLIER, Baseline, Checkpoint, History, perturbations
from .choices import Choices

# Half as many as a program gets. Each further run excuses more flips, with no eager to bound them.
_PERTURBED_RUNS = 16


class ModelReference:
    """Runs an ONNX model's float32 form, for all of its samples."""

    def __init__(self, form: Float32Form) -> None:
        self.form, self.model = form, form.model
        self._interpreter = OnnxInterpreter(form.model)
        self.stored = self._interpreter.stored

    def cases(self, samples: Iterable[tuple[str, Any]]) -> Iterator["ModelCase"]:
        for number, (name, given) in enumerate(samples):
            yield ModelCase(number, name, self, self.read(given, name))

    def read(self, given: Any, name: str) -> list[torch.Tensor]:
        """Reads a sample as the model takes it. The values of a half input are rounded."""
        pairs = zip(read_feeds(self.model, given, name), self.model.graph.inputs, strict=True)
        return [self.as_given(value, feed).to(feed.dtype) for feed, value in pairs]

    def as_given(self, value: ir.Value, tensor: torch.Tensor) -> torch.Tensor:
        """Converts a tensor to the dtype that the value has in the user's model."""
        return tensor.to(TO_TORCH[self.form.halves[value]]) if value in self.form.halves else tensor

    def run(self, feeds: Sequence[torch.Tensor], step: NodeHook) -> list[torch.Tensor]:
        results = self._interpreter((feed.numpy() for feed in feeds), step)
        return [tensor_view(np.asarray(result)) for result in results]

    def first_run(
        self, feeds: Sequence[torch.Tensor], step: NodeHook, name: str
    ) -> list[torch.Tensor]:
        """Runs a sample for the first time, when a failure is the fault of its inputs."""
        try:
            return self.run(feeds, step)
        except RunError as error:
            where = f" at {onnx_origin(error.node)}" if error.node else ""
            remedy = "real ones, with --samples" if name == RANDOM else "inputs that it accepts"
            raise InputError(
                f"The model itself fails on {name}{where}: {error.reason}. Give {remedy}."
            ) from error


@dataclass(frozen=True, eq=False)
class ModelCase:
    """The `Reference` of an ONNX model."""

    number: int
    name: str
    reference: ModelReference
    inputs: list[torch.Tensor]

    @property
    def has_half(self) -> bool:
        return bool(self.reference.form.halves)

    def baseline(self, choices: Choices) -> Baseline:
        return ModelBaseline(self)

    def misfit(self, problem: str) -> InputError:
        return InputError(f"The two graphs do not take the same inputs. {problem}")

    def feeds(self, inputs: Sequence[ir.Value], source: ExportedProgram | None) -> list[Any]:
        names = [value.name for value in self.reference.model.graph.inputs]
        feeds = list(self.inputs)
        if all(value.name in names for value in inputs):
            feeds = [feeds[names.index(value.name)] for value in inputs]
        for position, (value, feed) in enumerate(zip(inputs, feeds, strict=False)):
            if feed.dtype == torch.float32 and TO_TORCH.get(value.dtype) in FLOATS:
                feeds[position] = feed.to(TO_TORCH[value.dtype])
        return feeds


class ModelBaseline(Baseline):
    """The baseline of an ONNX model.

    With no eager model, the float32 run in the model's own output dtypes stands for it.
    """

    def __init__(self, case: ModelCase) -> None:
        self._reference, self._inputs = case.reference, case.inputs
        model, halves = case.reference.model, case.reference.form.halves
        self._half = narrowest(*(TO_TORCH[dtype] for dtype in set(halves.values())), torch.float32)
        self._latest: dict[ir.Value, tuple[Checkpoint, ...]] = {}
        self._noisy: dict[tuple[torch.dtype | None, int], list[Any]] = {}
        self.checkpoints = collections.defaultdict(list)
        self.reference = case.reference.first_run(case.inputs, self._record, case.name)
        self.eager = list(map(case.reference.as_given, model.graph.outputs, self.reference))
        self.structure = functools.partial(as_result, model)
        self.random = [onnx_origin(node) for node in (*fixed_draws(model), *other_draws(model))]
        self.uncaptured, self.fewest_drawn = set(), sys.maxsize
        by_chance = _after(other_draws(model), model)
        self.histories = [
            History(self._half, frozenset(self.random if value in by_chance else ()))
            for value in model.graph.outputs
        ]

    @property
    def paths(self) -> list[list[str]]:
        return [[str(value.name)] for value in self._reference.model.graph.outputs]

    def _record(self, node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
        results, origin = run(operands), onnx_origin(node)
        for value, result in zip(node.outputs, results, strict=True):
            if is_float32(result) and node.graph is self._reference.model.graph:
                exact = subsample(tensor := tensor_view(result))
                own = self._reference.as_given(value, exact)
                found = Checkpoint(origin, self._half, own, exact, extremes(tensor), False, ())
                for place in {(origin.module, origin.source), ("", "")}:
                    self.checkpoints[(*place, result.shape)].append(found)
        return results

    def with_noise(self, half: torch.dtype | None) -> Iterator[list[Any]]:
        """Yields runs with rounding noise.

        One that the noise ruins is replaced by the exact run, since no eager model shows that such
        an error is meant.
        """
        for seed in range(NOISY_RUNS):
            if (half, seed) not in self._noisy:
                dither = functools.partial(self._dither, half, torch.Generator().manual_seed(seed))
                self._noisy[half, seed] = self.reference
                with contextlib.suppress(RunError):
                    self._noisy[half, seed] = self._reference.run(self._inputs, dither)
            yield list(map(self._unless_ruined, self._noisy[half, seed], self.reference))

    def _unless_ruined(self, noisy: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        is_ruined = exact.is_floating_point() and error_of(noisy, exact, self._half) > BROKEN / 3
        return exact if is_ruined else noisy

    def _dither(
        self, half: Any, generator: torch.Generator, node: ir.Node, operands: list[Any], run: Run
    ) -> list[Any]:
        def noisy(value: ir.Value | None, array: Any) -> Any:
            dtype = half or TO_TORCH.get(self._reference.form.halves.get(value))  # type: ignore[arg-type]
            if dtype is None or not is_float32(array):
                return array
            return rounded_by_chance(tensor_view(array), dtype, generator).numpy()

        if bodies(node) or is_op(node, "Constant"):
            return run(operands)
        if half and not is_op(node, *MOVES_VALUES, "Resize", "Upsample"):
            pairs = zip(node.inputs, operands, strict=True)
            operands = [noisy(v, x) if v and v.producer() is None else x for v, x in pairs]
        return list(map(noisy, node.outputs, run(operands)))

    def perturbed_runs(self, error: float, half: torch.dtype | None) -> Iterator[list[Any]]:
        for sign, generator in perturbations(_PERTURBED_RUNS):
            push = functools.partial(_perturb_steps, OUTLIER * error * sign, generator)
            with contextlib.suppress(RunError):  # An index may now be out of range.
                yield self._reference.run(self._inputs, push)
        yield from self.with_noise(half)


def _perturb_steps(
    by: float, generator: torch.Generator | None, node: ir.Node, operands: list[Any], run: Run
) -> list[Any]:
    """Moves the floats that become steps: all one way, or each by chance."""
    dtype = node.outputs[0].dtype
    is_cut = is_op(node, "Cast") and dtype is not None and dtype.is_integer()
    if is_cut or is_op(node, *STEP_FUNCTIONS, "NonMaxSuppression"):
        operands = list(operands)
        for position, x in enumerate(operands[:2]):
            if is_float32(x) and (x := tensor_view(x)).frac().nan_to_num(0, 0, 0).any():
                usual = x.nan_to_num(0, 0, 0).abs().median()
                signs = 1 if generator is None else torch.randn(x.shape, generator=generator).sign()
                step = x.abs().clamp(min=usual) * signs * by * (-1) ** position
                operands[position] = (x + step.nan_to_num(0, 0, 0)).numpy()
    return run(operands)


def _after(nodes: Sequence[ir.Node], model: ir.Model) -> set[ir.Value]:
    """Returns the values of the main graph that depend on these nodes."""
    reached: set[ir.Value] = set()
    for node in model.graph if nodes else ():
        inner = itertools.chain([node], *(body.all_nodes() for body in bodies(node)))
        if any(each in nodes for each in inner) or not reached.isdisjoint(values_read(node)):
            reached.update(node.outputs)
    return reached

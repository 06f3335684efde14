"""Perturbed runs of the reference, which show what else rounding could have given."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ...compat.trees import tree_map
from ...fx.interpreter import own_random_numbers, tensors_in
from ...fx.nodes import mutates
from ...rules.lattice import FLOATS, narrowest
from ...runtime.rounding import rounded_by_chance
from ..baseline import NOISY_RUNS, OUTLIER, perturbations
from .runs import Operands, WidenedMode, run_program
from .step_functions import perturbed, scale_of, stepped_operands

_REDRAWN_RUNS = 12
_MODEL_REFUSES = (AssertionError, IndexError, RuntimeError)

_PERTURBED_RUNS = 32


class Reruns:
    """Makes perturbed runs of the reference, each of which gives the flattened outputs.

    The baseline's own run fills in the two tables.
    """

    def __init__(self, program: ExportedProgram, inputs: Sequence[Any], wide: WidenedMode) -> None:
        self._program, self._inputs, self._wide = program, inputs, wide
        self.dtypes: dict[fx.Node, list[torch.dtype]] = {}  # What eager rounds each result to.
        self.chosen: dict[fx.Node, Callable[[Any], Any]] = {}  # Puts in the graph's choice.
        self._noisy: dict[tuple[torch.dtype | None, int], list[Any]] = {}

    def with_noise(self, half: torch.dtype | None) -> Iterator[list[Any]]:
        """Runs that round where eager does, or else to ``half``, but by chance."""
        for seed in range(NOISY_RUNS):
            if (half, seed) not in self._noisy:
                dither = functools.partial(self._dither, half, torch.Generator().manual_seed(seed))
                self._noisy[half, seed] = self._run([self._wide], dither)
            yield self._noisy[half, seed]

    @functools.cached_property
    def nearby(self) -> list[list[Any]]:
        """Runs on inputs and weights that are like the real ones."""
        try:
            return [self._run([_NearbyMode(self._wide.dtype, seed)]) for seed in range(4)]
        except _MODEL_REFUSES:
            return []

    @functools.cached_property
    def redrawn(self) -> list[list[Any]]:
        """Runs with other numbers for the random ops that the graph's could not stand in for."""
        return [self._run([self._wide], seed=seed) for seed in range(_REDRAWN_RUNS)]

    def perturbed_runs(self, error: float, half: torch.dtype | None) -> Iterator[list[Any]]:
        """Runs in which each float that becomes a step is off by ``error``, or by its rounding."""
        sizes = {
            node: max(OUTLIER * error, 3 * rounding)
            for node, rounding in self._rounding_before_steps(half).items()
        }
        for sign, generator in perturbations(_PERTURBED_RUNS) if sizes else ():
            with contextlib.suppress(*_MODEL_REFUSES):  # An index may now be out of range.
                yield self._run([_PerturbedMode(self._wide.dtype, sizes, sign, generator)])
        yield from self.with_noise(half) if sizes else ()

    def _rounding_before_steps(self, half: torch.dtype | None) -> dict[fx.Node, float]:
        """Measures the most that rounding moves the operands of each step function."""
        found: dict[fx.Node, float] = {}
        generator = torch.Generator().manual_seed(0)

        def measure(node: fx.Node, operands: list[Operands], results: list[Any]) -> None:
            twins = dict(zip(*map(tensors_in, operands), strict=True))
            for exact in stepped_operands(node, operands[0]):
                noisy = twins[exact] if twins[exact].shape == exact.shape else exact
                moved = ((noisy - exact).abs() / scale_of(exact)).nan_to_num(0, 0, 0)
                found[node] = max(found.get(node, 0.0), moved.max().item())
            self._dither(half, generator, node, operands, results)

        with contextlib.suppress(*_MODEL_REFUSES):
            self._run([self._wide] * 2, measure)
        return found

    def _run(
        self,
        modes: Sequence[WidenedMode],
        after: Callable[[fx.Node, list[Operands], list[Any]], None] = lambda *_: None,
        seed: int | None = None,
    ) -> list[Any]:
        def step(node: fx.Node, operands: Any, run: Callable[[], list[Any]]) -> list[Any]:
            results = run()
            with contextlib.suppress(RuntimeError):  # A size that depends on data may have changed.
                results = list(map(self.chosen[node], results)) if node in self.chosen else results
            after(node, operands, results)
            return results

        with own_random_numbers(self._inputs, seed):
            return run_program(self._program, self._inputs, modes, step)[-1]

    def _dither(
        self,
        half: torch.dtype | None,
        generator: torch.Generator,
        node: fx.Node,
        operands: list[Operands],
        results: list[Any],
    ) -> None:
        for value, own in zip(tensors_in(results[-1]), self.dtypes.get(node, ()), strict=False):
            noisy = (
                rounded_by_chance(value, narrowest(own, half), generator)
                if own in FLOATS
                else value
            )
            if noisy is not value:
                value.copy_(noisy)


class _NearbyMode(WidenedMode):
    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        super().__init__(dtype)
        self._generator = torch.Generator().manual_seed(seed)

    def take(self, value: torch.Tensor, kind: InputKind) -> torch.Tensor:
        is_free = kind in (InputKind.PARAMETER, InputKind.USER_INPUT)
        if not is_free or value.dtype not in FLOATS or value.numel() < 2:
            return super().take(value, kind)
        noise = torch.randn(value.shape, generator=self._generator).to(value)
        return super().take(value + noise * value.float().std() / 2, kind)


class _PerturbedMode(WidenedMode):
    """Moves the operands of each step function by its relative error in ``sizes``."""

    def __init__(
        self,
        dtype: torch.dtype,
        sizes: dict[fx.Node, float],
        sign: int,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__(dtype)
        self._sizes, self._sign, self._generator = sizes, sign, generator

    def call(self, node: fx.Node, operands: Operands, autocast: Any) -> Any:
        if node not in self._sizes:
            return super().call(node, operands, autocast)
        operands, moved = tree_map(self.widened, operands), dict[int, torch.Tensor]()
        for value in stepped_operands(node, operands):
            # The sides of a comparison go opposite modes.
            by: Any = self._sizes[node] * self._sign * (-1) ** len(moved)
            if self._generator is not None:
                by *= torch.randn(value.shape, generator=self._generator).sign().to(value.device)
            new = perturbed(node, operands, value, by)
            is_written = mutates(node) and value is operands[0][0]
            moved[id(value)] = value.copy_(new) if is_written else new
        return super().call(node, tree_map(lambda v: moved.get(id(v), v), operands), autocast)

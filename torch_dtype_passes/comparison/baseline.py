"""The interfaces of an oracle: a sample's right answer, and how far rounding can move it."""

import abc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from ..errors import InputError
from ..origin import Origin
from .choices import Choices

NOISY_RUNS = 12
# An error of some L2 size has single elements that are this many times as far off.
OUTLIER = 4


def perturbations(runs: int) -> Iterator[tuple[int, torch.Generator | None]]:
    """Yields a sign for each perturbed run, and a generator for the signs of single elements.

    The first two runs move all elements up and down. Later pairs move them by chance, and back.
    """
    for number in range(runs):
        yield (-1) ** number, torch.Generator().manual_seed(number // 2) if number > 1 else None


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Samples of one op's result."""

    origin: Origin
    computed_in: torch.dtype
    eager: torch.Tensor
    reference: torch.Tensor
    value_range: tuple[float, float]  # Of the whole reference.
    only_eager_is_infinite: bool
    operands: tuple["Checkpoint", ...] = field(repr=False)


@dataclass(frozen=True)
class History:
    """The dtypes, random draws and checkpoints that a tensor was computed through."""

    computed_in: torch.dtype = torch.float64  # The narrowest float on the way.
    random: frozenset[Origin] = frozenset()  # The draws that the graph's could not stand in for.
    checkpoints: tuple[Checkpoint, ...] = ()  # The latest ones on the way.


class Baseline(abc.ABC):
    """The reference runs of one sample.

    ``eager``, ``reference`` and ``histories`` have an entry for each flattened output.

    Attributes:
        structure: Gives flattened outputs the form of the model's result.
        checkpoints: By module, source line and shape: all that an ONNX value can be matched on.
        fewest_drawn: By one of the ops that an output's history calls random.
        uncaptured: The outputs in which a module is not its capture.
        state: The arguments and buffers whose next values are the last outputs.
    """

    eager: list[Any]
    reference: list[Any]
    histories: list[History]
    structure: Callable[[list[Any]], Any]
    checkpoints: dict[tuple[str, str, tuple[int, ...]], list[Checkpoint]]
    random: list[Origin]
    fewest_drawn: int
    uncaptured: set[int]
    state: Sequence[str] = ()

    @property
    def has_choices(self) -> bool:
        """Whether it went on with what the graph chose among several right answers."""
        return False

    @property
    @abc.abstractmethod
    def paths(self) -> list[list[str]]:
        """Lists the keys and positions that lead to each output in the model's result."""

    @abc.abstractmethod
    def with_noise(self, half: torch.dtype | None) -> Iterator[list[Any]]:
        """Runs that round where the model does, or else to ``half``, but by chance."""

    @abc.abstractmethod
    def perturbed_runs(self, error: float, half: torch.dtype | None) -> Iterator[list[Any]]:
        """Runs in which each float that becomes a step is off by ``error``."""

    def nearby(self) -> Iterator[list[Any]]:
        """Runs on inputs and weights that are like the real ones."""
        return iter(())

    def redrawn(self) -> Iterator[list[Any]]:
        """Runs with other random numbers."""
        return iter(())


class Reference(Protocol):
    """A source of right answers, with one sample."""

    @property
    def number(self) -> int:
        """Returns the sample's position among all."""

    @property
    def name(self) -> str:
        """Returns what a message calls the sample."""

    @property
    def has_half(self) -> bool:
        """Whether it computes anything in half itself."""

    def feeds(self, inputs: Sequence[ir.Value], source: ExportedProgram | None) -> list[Any]:
        """Returns a value for each of the graph's ``inputs``.

        ``source`` is its own program, if known.
        """

    def baseline(self, choices: Choices) -> Baseline:
        """Runs the sample. Where an op has several right answers, the runs take ``choices``."""

    def misfit(self, problem: str) -> InputError:
        """Returns the error for a sample that the graph does not take."""

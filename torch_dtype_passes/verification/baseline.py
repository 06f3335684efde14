"""What a graph is judged by: eager, a reference of higher precision, and how far rounding goes."""

import abc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..origin import Origin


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
    """How a tensor came about."""

    computed_in: torch.dtype = torch.float64  # The narrowest float on the way.
    random: frozenset[Origin] = frozenset()  # The draws that the graph's could not stand in for.
    checkpoints: tuple[Checkpoint, ...] = ()  # The latest ones on the way.


class Baseline(abc.ABC):
    """One sample's runs. ``eager``, ``reference`` and ``histories`` go by flattened output.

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
        """For each output, the keys and positions that lead to it in the model's result."""

    @abc.abstractmethod
    def with_noise(self, half: torch.dtype | None) -> Iterator[list[Any]]:
        """Runs that round where the model does, or else to ``half``, but by chance."""

    @abc.abstractmethod
    def tipped(self, error: float, half: torch.dtype | None) -> Iterator[list[Any]]:
        """Runs in which each float that becomes a step is off by ``error``."""

    def nearby(self) -> Iterator[list[Any]]:
        """Runs on inputs and weights that are like the real ones."""
        return iter(())

    def redrawn(self) -> Iterator[list[Any]]:
        """Runs with other random numbers."""
        return iter(())

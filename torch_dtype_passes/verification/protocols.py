"""The two sides of a comparison: what gives the right answer, and what runs the graph."""

from collections.abc import Sequence
from typing import Any, Protocol

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from ..errors import InputError
from .baseline import Baseline
from .choices import Choices


class Reference(Protocol):
    """A source of right answers, with one sample."""

    @property
    def number(self) -> int:
        """The sample's position among all."""

    @property
    def name(self) -> str:
        """What a message calls the sample."""

    @property
    def has_half(self) -> bool:
        """Whether it computes anything in half itself."""

    def feeds(self, inputs: Sequence[ir.Value], source: ExportedProgram | None) -> list[Any]:
        """A value for each of the graph's ``inputs``. ``source`` is its own program, if known."""

    def baseline(self, choices: Choices) -> Baseline:
        """Its runs on the sample. Where an op has several right answers, they take ``choices``."""

    def misfit(self, problem: str) -> InputError:
        """The error for a sample that the graph does not take."""


class Runner(Protocol):
    """Runs one graph: the simulation of half rounding, or a real backend."""

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        """The graph's outputs, for tensors and numbers in the order of its inputs."""

"""What the user asked of `lower_precision`."""

import functools
from dataclasses import dataclass

import torch

from ..backends.target import backend_for
from ..exporter.programs_to_onnx import Exporter
from ..fx.passes.promote import Policy
from ..onnx.backend import Backend
from ..reports.progress import Progress
from ..rules.opmath import Selection
from ..verification.real_backend import RunFile
from .interface import Interface


@dataclass(frozen=True)
class Options:
    """The checked arguments.

    Attributes:
        pins: What ``keep_float32`` selects.
        interface: The dtypes of the result's inputs and outputs, which ``lower_io`` chose.
        is_repair: Whether the given model had half in it already.
        exporter: Makes the graph with which the result is checked.
        runner: The real backend on which that graph must meet the tolerance too.
    """

    half: torch.dtype
    tolerance: float
    pins: Selection
    lower_io: bool | tuple[str, ...]
    interface: Interface
    is_repair: bool
    policy: Policy
    exporter: Exporter
    progress: Progress
    runner: RunFile | None = None

    @functools.cached_property
    def backend(self) -> Backend:
        return backend_for(self.exporter.target, self.exporter.opset)

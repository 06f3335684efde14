"""What the user asked of `lower_precision`."""

import functools
from dataclasses import dataclass

import torch

from ..backends.target import Target, backend_for
from ..exporter.programs_to_onnx import Exporter
from ..fx.passes.promote import Policy
from ..onnx.backend import Backend
from ..reports.progress import Progress
from ..rules.opmath import Selection
from ..verification.measure import Metric
from ..verification.real_backend import RunFile
from .dynamic_axes import AxisNames
from .interface import Interface


@dataclass(frozen=True, kw_only=True)
class Options:
    """The checked arguments.

    Attributes:
        pins: What ``keep_float32`` selects.
        is_repair: Whether the given model had half in it already.
        has_half_ends: Whether an input or an output of the result is half.
        runner: The real backend on which the result must meet the tolerance too.
    """

    half: torch.dtype
    tolerance: float
    metric: Metric | None
    pins: Selection
    lower_io: bool | tuple[str, ...]
    target: Target
    opset: int
    is_repair: bool
    has_half_ends: bool
    progress: Progress
    runner: RunFile | None
    has_random_inputs: bool = False

    @functools.cached_property
    def backend(self) -> Backend:
        return backend_for(self.target, self.opset)


@dataclass(frozen=True, kw_only=True)
class ProgramOptions(Options):
    """And what only a program needs.

    Attributes:
        interface: The dtypes of the result's inputs and outputs, which ``lower_io`` chose.
        exporter: Makes the graph with which the result is checked.
    """

    interface: Interface
    policy: Policy
    exporter: Exporter
    axis_names: AxisNames
    has_caches: bool

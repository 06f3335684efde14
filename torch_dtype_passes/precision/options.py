"""What the user asked of `lower_precision`."""

from dataclasses import dataclass

import torch

from ..exporter.programs_to_onnx import Exporter
from ..fx.passes.promote import Policy
from ..reports.progress import Progress
from ..rules.opmath import Selection
from .interface import Interface


@dataclass(frozen=True)
class Options:
    """The checked arguments.

    Attributes:
        pins: What ``keep_float32`` selects.
        interface: The dtypes of the result's inputs and outputs, which ``lower_io`` chose.
        is_repair: Whether the given model had half in it already.
        exporter: Makes the graph with which the result is checked.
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

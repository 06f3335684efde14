"""What the user asked of `lower_precision`."""

from dataclasses import dataclass

import torch

from ..metrics.error import Metric
from ..reports.progress import Progress
from ..rules.opmath import Selection
from ..runtime.real.runner import RunFile
from ..targets.target import Target


@dataclass(frozen=True, kw_only=True)
class Options:
    """The checked arguments.

    Attributes:
        pins: What ``keep_float32`` selects.
        runner: The real backend on which the result must meet the tolerance too.
    """

    half: torch.dtype
    tolerance: float
    metric: Metric | None
    pins: Selection
    lower_io: bool | tuple[str, ...]
    target: Target
    progress: Progress
    runner: RunFile | None
    has_random_inputs: bool
    fuse: bool = False

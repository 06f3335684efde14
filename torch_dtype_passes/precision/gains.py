"""What a lowering gained and what it cost, for its report: kernels, time, and where error grows."""

import collections
import contextlib
import functools
import math
import re
import statistics
import timeit
from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ..metrics.error import relative_l2
from ..metrics.sketches import subsample
from ..onnx.graph.metadata import onnx_origin
from ..onnx.graph.nodes import tensor_view
from ..runtime.errors import RunError
from ..runtime.feeds import fed_inputs
from ..runtime.real.runner import RealRunner, RunFile, file_of
from ..runtime.single_nodes import Run
from .analysis import Analysis
from .calibration import Sample
from .simulation import Simulation
from .sources.source import Source
from .view.ops import Op

_WHOLE_KERNELS = re.compile("Attention|(?<!Batch)Norm|Gelu|Rotary")
_TIMED_RUNS = 5
_MOST_POINTS = 16


def whole_kernels(model: ir.Model) -> dict[str, int]:
    names = (node.op_type for node in model.graph.all_nodes())
    return dict(collections.Counter(filter(_WHOLE_KERNELS.search, names)).most_common())


def seconds_on(
    run_file: RunFile, graph: Callable[[], ir.Model], source: Source, sample: Sample
) -> float | None:
    """Returns the median of a few runs after a first, or None if the runner refuses the graph."""
    with contextlib.suppress(Exception), file_of(model := graph(), model) as path:
        feeds = source.case(sample.arguments, model).feeds(fed_inputs(model), None)
        run = functools.partial(RealRunner(run_file, path, model), *feeds)
        return statistics.median(timeit.repeat(run, number=1, repeat=1 + _TIMED_RUNS)[1:])
    return None


def error_growth(
    analysis: Analysis,
    simulation: Simulation,
    lowered: Collection[Op],
    feeds: Sequence[torch.Tensor],
) -> tuple[tuple[str, float], ...]:
    """Returns the worst module of each stretch of the model, with the error of its layer's result.

    ``feeds`` are those of the first sample, of which the measurements kept some elements.
    """
    halves, exact = analysis.groups.candidates_in(lowered), analysis.measurements.first_results
    errors: dict[ir.Node, float] = {}

    def step(node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
        results = simulation.step(halves, node, operands, run)
        if node in exact and (got := subsample(tensor_view(results[0]))).shape == exact[node].shape:
            errors[node] = min(relative_l2(got, exact[node], analysis.facts.half), 1.0)
        return results

    with contextlib.suppress(RunError):
        analysis.source.reference.run(feeds, step)
    nodes, length = list(errors), math.ceil(len(errors) / _MOST_POINTS) or 1
    worst = (
        max(nodes[i : i + length], key=errors.__getitem__) for i in range(0, len(nodes), length)
    )
    return tuple((onnx_origin(node).module, float(f"{errors[node]:.2g}")) for node in worst)

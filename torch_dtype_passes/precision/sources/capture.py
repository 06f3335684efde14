"""Captures a module for lowering, with the caches and the dynamic axes that its samples have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from ...exporter.capture.adapters import for_caches, has_plain_caches, with_named_keywords
from ...exporter.capture.program import capture
from ...fx.autocast import note_current_state
from ...samples.calls import read_sample
from ...samples.loop_calls import plain_call, wanted_by_samples
from .dynamic_axes import AxisNames, axes_that_differ, example_for, names_in
from .size_one import taking_single_sizes

Samples = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Captured:
    """A program, with the samples in the form that it takes."""

    program: ExportedProgram
    samples: Samples
    axis_names: AxisNames = field(default_factory=dict)
    has_caches: bool = False


def captured(
    module: torch.nn.Module, known: Sequence[tuple[str, Any]], samples: Samples, dynamic_shapes: Any
) -> Captured:
    """Captures the module.

    ``known`` are the samples that may be looked at beforehand: all of a list, or else the first.
    """
    function = module.forward
    calls = [read_sample(module, sample, what, copy=False) for what, sample in known]
    if (adapted := for_caches(module, *calls[0])) is not module:
        wanted = wanted_by_samples(function, calls)
        calls = [plain_call(function, call, wanted) for call in calls]
        samples = (
            (what, plain_call(function, read_sample(module, sample, what, copy=False), wanted))
            for what, sample in samples
        )
    if dynamic_shapes is not None:
        example, names = calls[0], names_in(function, calls[0], dynamic_shapes)
    elif names := axes_that_differ(function, calls):
        example, dynamic_shapes = example_for(function, calls, names)
    else:
        example = calls[0]
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        adapted = with_named_keywords(adapted, example.kwargs)
        dynamic_shapes = dynamic_shapes.dynamic_shapes(adapted, *example)
    example = read_sample(adapted, example, known[0][0])
    adapted, program = capture(adapted, *example, dynamic_shapes)
    program = taking_single_sizes(program)
    note_current_state(program.graph_module)
    return Captured(program, samples, names, has_plain_caches(adapted))

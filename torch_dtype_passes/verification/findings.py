"""Describes where a trial went wrong, in the terms of the report."""

import dataclasses
import functools
import math

import onnx_ir as ir
import torch

from ..backends.narrow_kernels import STANDS_FOR
from ..backends.strict_runner import Probe, RunError
from ..onnx.graphs import name_of as onnx_name_of
from ..onnx.metadata import origin_of
from ..origin import Origin
from ..reports.verdict import Divergence, Layer
from ..rules.lattice import FLOATS, HALVES, name_of
from .choices import Choices
from .divergence import locate, outgrows_its_dtype, overflows, where_eager_breaks
from .inspection import Rejection
from .judging import Judge, Trial
from .limits import Comparison
from .pairing import compare_with_eager
from .sketches import Sketch


class Findings:
    def __init__(self, judge: Judge, trial: Trial) -> None:
        self.judge, self.trial = judge, trial
        own = list(zip(judge.runner.output_probes, trial.outputs, strict=False))
        beyond = [(probe, o) for probe, o in own if o.is_off]
        if judge.metric and trial.outputs[-1].is_off:
            beyond = beyond or own
        self._failing = {probe: output for probe, output in beyond if probe in trial.sketches}
        self.graph_is_off = bool(beyond)

    @functools.cached_property
    def _comparisons(self) -> dict[Probe, Comparison]:
        half = self.judge.half_in_place_of_float32(self.trial.case)
        compare = functools.partial(self.judge.compare_inside, half)
        return compare_with_eager(self.trial.sketches, self.trial.baseline, compare)

    @functools.cached_property
    def _first(self) -> tuple[Probe, str] | None:
        for probe, output in self._failing.items():
            if probe is not None and output.mismatch:
                return probe, "mismatch"
        if not self._failing:
            return None
        # A flaw in an integer is as bad as can be, however few elements have it.
        error = max(max(o.error, bool(o.flaw)) for o in self._failing.values())
        return locate(filter(None, self._failing), self.trial.sketches, self._comparisons, error)

    @property
    def first(self) -> Divergence | None:
        if self._first is None:
            return self.eager_break
        probe, kind = self._first
        return _divergence(kind, probe, self.trial.sketches[probe])

    @functools.cached_property
    def eager_break(self) -> Divergence | None:
        baseline, outputs = self.trial.baseline, self.trial.outputs
        for position, output in zip(self.trial.positions, outputs, strict=False):
            latest = baseline.histories[position].checkpoints if output.eager_is_broken else ()
            if (found := where_eager_breaks(latest)) is not None:
                kind, origin = "overflow" if outgrows_its_dtype(found) else "drift", found.origin
                place = origin.op, "", origin.module, origin.source
                return Divergence(kind, *place, name_of(found.eager.dtype), found.value_range, "")
        return None

    @functools.cached_property
    def _unrounded(self) -> tuple[Judge, list[torch.Tensor], dict[Probe, Sketch]] | None:
        """A second run, in which no overflow can hide those after it."""
        judge = dataclasses.replace(self.judge, backend=None, rounds=lambda node: False)
        try:
            return judge, *judge.run(self.trial.case, Choices())
        except RunError:
            return None

    @functools.cached_property
    def overflows(self) -> list[Divergence]:
        has_one = any(sketch.overflowed for sketch in self.trial.sketches.values())
        if not (has_one and self._failing and self._unrounded):
            return []
        judge, _, sketches = self._unrounded
        pairs = zip(judge.runner.output_probes, self.judge.runner.output_probes, strict=True)
        failing = [probe for probe, twin in pairs if probe and twin in self._failing]
        return [_divergence("overflow", p, sketches[p]) for p in overflows(failing, sketches)]

    @property
    def rounding_is_the_cause(self) -> bool:
        """False if the graph is off even when nothing in it is rounded to half."""
        if not any(probe.dtype in HALVES for probe in self.trial.sketches) or not self._unrounded:
            return False
        judge, results, _ = self._unrounded
        outputs = judge.outputs(self.trial.case, results, self.trial.baseline)
        return not any(output.is_off for output in outputs)

    @property
    def layers(self) -> list[Layer]:
        first = self._first and self._first[0]
        return [
            _layer(probe, values, self._comparisons.get(probe), probe is first)
            for probe, values in self.trial.sketches.items()
            if probe.dtype in FLOATS
        ]


def _divergence(kind: str, probe: Probe, values: Sketch) -> Divergence:
    found = _at(kind, probe.node)
    return dataclasses.replace(
        found, dtype=name_of(probe.dtype), value_range=(values.low, values.high)
    )


def describe_rejection(rejection: Rejection) -> Divergence:
    return dataclasses.replace(_at(rejection.kind, rejection.node), reason=rejection.reason)


def _at(kind: str, node: ir.Node | None) -> Divergence:
    origin, unknown = Origin("the graph") if node is None else origin_of(node), (math.nan, math.nan)
    if node is None:
        return Divergence(kind, origin.op, "", "", "", "", unknown, "")
    onnx_op, dtype = node.meta.get(STANDS_FOR, node.op_type), onnx_name_of(node.outputs[0].dtype)
    place = origin.op, onnx_op, origin.module, origin.source
    return Divergence(kind, *place, dtype, unknown, "", node.name or node.outputs[0].name or "")


def _layer(probe: Probe, values: Sketch, comparison: Comparison | None, is_first: bool) -> Layer:
    origin = origin_of(probe.node)
    error, own = (comparison.error, comparison.eager_error) if comparison else (None, None)
    sizes = values.smallest, values.largest, values.is_finite
    return Layer(origin.op, origin.module, name_of(probe.dtype), *sizes, error, own, is_first)

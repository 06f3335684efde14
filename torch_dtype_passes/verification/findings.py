"""Describes where the graph went wrong on a sample, in the terms of the report."""

import dataclasses
import functools
import math

import onnx_ir as ir
import torch

from ..comparison.checker import Checker, SampleResult
from ..comparison.choices import Choices
from ..exporter.records import lowering_record_of
from ..metrics.limits import Comparison
from ..metrics.sketches import Sketch
from ..onnx.graph.metadata import onnx_origin
from ..onnx.graph.nodes import onnx_dtype_name
from ..origin import Origin
from ..reports.verdict import Divergence, Layer
from ..rules.lattice import FLOATS, HALVES, dtype_name
from ..runtime.errors import RunError
from ..runtime.rejection import Rejection
from ..runtime.strict_runner import Probe
from ..targets.rounding.steps import STANDS_FOR
from .divergence import locate, outgrows_its_dtype, overflows, where_eager_breaks
from .pairing import compare_with_eager


class Findings:
    """Where one sample's result goes wrong, and why. Each finding is worked out on first use."""

    def __init__(self, checker: Checker, result: SampleResult) -> None:
        self.checker, self.result = checker, result
        probes = [] if checker.only_runner else checker.runner.output_probes
        own = list(zip(probes, result.outputs, strict=False))
        beyond = [(probe, o) for probe, o in own if o.is_off]
        if checker.metric and result.outputs[-1].is_off:
            beyond = beyond or own
        self._failing = {probe: output for probe, output in beyond if probe in result.sketches}
        self.graph_is_off = bool(beyond)

    @functools.cached_property
    def _comparisons(self) -> dict[Probe, Comparison]:
        half = self.checker.half_in_place_of_float32(self.result.case)
        compare = functools.partial(self.checker.compare_inside, half)
        record = lowering_record_of(self.checker.model, self.checker.source)
        exponents = {scale.exponent for scale in record.scales} if record else set()
        return compare_with_eager(self.result.sketches, self.result.baseline, compare, exponents)

    @functools.cached_property
    def _first(self) -> tuple[Probe, str] | None:
        for probe, output in self._failing.items():
            if probe is not None and output.mismatch:
                return probe, "mismatch"
        if not self._failing:
            return None
        # A flaw in an integer is as bad as can be, however few elements have it.
        error = max(max(o.error, bool(o.flaw)) for o in self._failing.values())
        failing, sketches = filter(None, self._failing), self.result.sketches
        return locate(failing, sketches, self._comparisons, error, self._is_from_rounding)

    def _is_from_rounding(self) -> bool:
        """Whether rounding explains the error.

        Half weights alone may break a tight tolerance, so the default limit decides.
        """
        checker = dataclasses.replace(self.checker, tolerance=None, is_lowered=True)
        is_default = self.checker.tolerance is None or self.checker.metric
        return self.rounding_is_the_cause or (not is_default and checker.check(self.result.case).ok)

    @property
    def first(self) -> Divergence | None:
        if self._first is None:
            return self.eager_break
        probe, kind = self._first
        return _divergence(kind, probe, self.result.sketches[probe])

    @functools.cached_property
    def eager_break(self) -> Divergence | None:
        baseline, outputs = self.result.baseline, self.result.outputs
        for position, output in zip(self.result.positions, outputs, strict=False):
            latest = baseline.histories[position].checkpoints if output.eager_is_broken else ()
            if (found := where_eager_breaks(latest)) is not None:
                kind, origin = "overflow" if outgrows_its_dtype(found) else "drift", found.origin
                place = origin.op, "", origin.module, origin.source
                return Divergence(
                    kind, *place, dtype_name(found.eager.dtype), found.value_range, ""
                )
        return None

    @functools.cached_property
    def _unrounded(self) -> tuple[Checker, list[torch.Tensor], dict[Probe, Sketch]] | None:
        """Runs the graph again without rounding, so that no overflow can hide those after it."""
        checker = dataclasses.replace(self.checker, backend=None, rounds=lambda node: False)
        try:
            return checker, *checker.run(self.result.case, Choices())
        except RunError:
            return None

    @functools.cached_property
    def overflows(self) -> list[Divergence]:
        has_one = any(sketch.overflowed for sketch in self.result.sketches.values())
        if not (has_one and self._failing and self._unrounded):
            return []
        checker, _, sketches = self._unrounded
        pairs = zip(checker.runner.output_probes, self.checker.runner.output_probes, strict=True)
        failing = [probe for probe, twin in pairs if probe and twin in self._failing]
        return [_divergence("overflow", p, sketches[p]) for p in overflows(failing, sketches)]

    @property
    def rounding_is_the_cause(self) -> bool:
        """Whether the graph is right when nothing in it is rounded to half."""
        if not any(probe.dtype in HALVES for probe in self.result.sketches) or not self._unrounded:
            return False
        checker, results, _ = self._unrounded
        own = self.result
        outputs = checker.outputs(own.case, results, own.baseline, own.positions)
        return not any(output.is_off for output in outputs)

    @property
    def layers(self) -> list[Layer]:
        first = self._first and self._first[0]
        return [
            _layer(probe, values, self._comparisons.get(probe), probe is first)
            for probe, values in self.result.sketches.items()
            if probe.dtype in FLOATS
        ]


def _divergence(kind: str, probe: Probe, values: Sketch) -> Divergence:
    found = _at(kind, probe.node)
    return dataclasses.replace(
        found, dtype=dtype_name(probe.dtype), value_range=(values.low, values.high)
    )


def describe_rejection(rejection: Rejection) -> Divergence:
    return dataclasses.replace(_at(rejection.kind, rejection.node), reason=rejection.reason)


def _at(kind: str, node: ir.Node | None) -> Divergence:
    origin, unknown = (
        Origin("the graph") if node is None else onnx_origin(node),
        (math.nan, math.nan),
    )
    if node is None:
        return Divergence(kind, origin.op, "", "", "", "", unknown, "")
    onnx_op, dtype = node.meta.get(STANDS_FOR, node.op_type), onnx_dtype_name(node.outputs[0].dtype)
    place = origin.op, onnx_op, origin.module, origin.source
    return Divergence(kind, *place, dtype, unknown, "", node.name or node.outputs[0].name or "")


def _layer(probe: Probe, values: Sketch, comparison: Comparison | None, is_first: bool) -> Layer:
    origin = onnx_origin(probe.node)
    error, own = (comparison.error, comparison.eager_error) if comparison else (None, None)
    sizes = values.smallest, values.largest, values.is_finite
    return Layer(origin.op, origin.module, dtype_name(probe.dtype), *sizes, error, own, is_first)

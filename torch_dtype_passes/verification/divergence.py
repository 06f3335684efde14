"""Finds the first op at which a failing graph goes wrong."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from ..backends.strict_runner import Probe
from ..onnx.graphs import PICKS_VALUES
from ..onnx.metadata import origin_of
from ..reasons import OP_KEY
from ..rules.lattice import FLOATS, HALVES
from .baseline import Baseline
from .sketches import MASK_LEVEL, ROUNDING, Sketch, relative_error

# How many times eager's own error a sound graph may have, on top of one rounding.
ERROR_FACTOR = 3.0
# Beyond this error, two values on one source line are taken to be different values.
_UNRELATED = 0.5


@dataclass(frozen=True)
class Comparison:
    error: float
    eager_error: float
    limit: float

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


def compare(
    got: torch.Tensor,
    eager: torch.Tensor,
    reference: torch.Tensor,
    narrowest: torch.dtype,
    tolerance: float | None,
) -> Comparison:
    own = relative_error(eager, reference, eager)
    if tolerance is None:
        tolerance = ERROR_FACTOR * (own if math.isfinite(own) else 0.0) + ROUNDING[narrowest]
    return Comparison(relative_error(got, reference, eager), own, tolerance)


def compare_with_eager(
    sketches: Mapping[Probe, Sketch], baseline: Baseline, tolerance: float | None
) -> dict[Probe, Comparison]:
    """Pairs ONNX values with eager's, as far as the exporter's metadata allows."""
    comparisons = {}
    for probe, sketch in sketches.items():
        origin = origin_of(probe.node)
        candidates = baseline.checkpoints.get((origin.module, origin.source, sketch.shape), ())
        if probe.dtype not in FLOATS or not candidates:
            continue
        errors = [relative_error(sketch.values, c.reference, c.eager) for c in candidates]
        # An op translates to several nodes. The last one has the name of the op's FX node.
        is_inserted = probe.node.op_type == "Cast" or OP_KEY in probe.node.metadata_props
        is_result = not is_inserted and not str(probe.name).startswith("val_")
        same_op = [c.origin.op == origin.op and is_result for c in candidates]
        best = min(range(len(errors)), key=lambda i: (errors[i], not same_op[i]))
        found = compare(
            sketch.values,
            candidates[best].eager,
            candidates[best].reference,
            baseline.narrowest,
            tolerance,
        )
        if found.ok or any(same_op) or (is_result and found.error < _UNRELATED):
            comparisons[probe] = found
    return comparisons


def locate(
    failing: Iterable[Probe],
    sketches: Mapping[Probe, Sketch],
    comparisons: Mapping[Probe, Comparison],
    output_error: float,
) -> tuple[Probe, str] | None:
    """The first bad op among those that the ``failing`` outputs depend on, and what happened."""
    suspects = _suspects(failing, sketches, comparisons)
    for probe in suspects:
        kind = _accident(probe, sketches)
        # A NaN that no output shows may belong to a branch that a Where discards.
        if kind and (sketches[probe].overflowed or math.isinf(output_error)):
            source = None if sketches[probe].overflowed else _flushed_operand(probe, sketches)
            return (source, "underflow") if source else (probe, kind)

    bad = [probe for probe in suspects if probe in comparisons and not comparisons[probe].ok]
    # Noise can put an early value just over its limit, without being what ruins the output.
    serious = [probe for probe in bad if comparisons[probe].error >= min(output_error, 1.0) / 10]
    first = next(iter(serious or bad or suspects[-1:]), None)
    for probe in suspects:
        sketch = sketches[probe]
        if (
            probe.dtype in HALVES
            and sketch.flushed
            and sketch.largest < torch.finfo(probe.dtype).tiny
        ):
            return probe, "underflow"
        if probe is first:
            return probe, "underflow" if sketch.largest == 0 and probe in comparisons else "drift"
    return None


def _suspects(
    failing: Iterable[Probe],
    sketches: Mapping[Probe, Sketch],
    comparisons: Mapping[Probe, Comparison],
) -> list[Probe]:
    """In graph order, what lies between the failing outputs and the last values that were right."""
    reached = set(failing)
    for probe in reversed(list(sketches)):
        if probe in reached:
            # A sample can miss a few bad elements, so a value counts as right only if it is finite.
            reached.update(
                operand
                for operand in probe.operands
                if operand not in comparisons
                or not comparisons[operand].ok
                or _is_ruined(sketches.get(operand))
            )
    return [probe for probe in sketches if probe in reached]


def _is_ruined(sketch: Sketch | None) -> bool:
    return sketch is None or sketch.has_nan or sketch.has_positive_inf or sketch.flushed > 0


def _accident(probe: Probe, sketches: Mapping[Probe, Sketch]) -> str | None:
    """What went wrong in this very op, as opposed to in one before it."""
    sketch = sketches[probe]
    operands = [sketches[operand] for operand in probe.operands if operand in sketches]
    if sketch.has_nan and not any(operand.has_nan for operand in operands):
        return "nan"
    if (
        sketch.is_finite
        or probe.node.op_type in PICKS_VALUES
        or not all(o.is_finite for o in operands)
    ):
        return None
    is_masking = probe.node.op_type in ("Add", "Cast") and any(
        o.low <= MASK_LEVEL for o in operands
    )
    return "overflow" if sketch.has_positive_inf or not is_masking else None


def _flushed_operand(probe: Probe, sketches: Mapping[Probe, Sketch]) -> Probe | None:
    """Where the zero came from, if the op divided by one that rounding made."""
    pending, seen, found = list(probe.operands), set(), None
    while pending:
        operand = pending.pop()
        if operand not in seen and operand in sketches and sketches[operand].has_zero:
            seen.add(operand)
            found = operand if sketches[operand].flushed else found
            pending.extend(operand.operands)
    return found

"""Finds the ops at which a failing graph, or eager itself, goes wrong."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

from ..comparison.baseline import Checkpoint
from ..metrics.error import error_of
from ..metrics.limits import BROKEN, Comparison
from ..metrics.sketches import Sketch
from ..onnx.graph.nodes import PICKS_VALUES
from ..rules.lattice import HALVES
from ..rules.mask_values import LARGEST_REAL, is_mask_value
from ..runtime.strict_runner import Probe


def locate(
    failing: Iterable[Probe],
    sketches: Mapping[Probe, Sketch],
    comparisons: Mapping[Probe, Comparison],
    output_error: float,
    is_from_rounding: Callable[[], bool],
) -> tuple[Probe, str] | None:
    """Finds the op to blame for the ``failing`` outputs, and what happened there.

    A wrong op is the first that is off. Of many that round, it is the one that adds the most.
    """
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
    if len(serious) > 1 and math.isfinite(output_error) and is_from_rounding():
        first = max(serious, key=_added_errors(sketches, comparisons).__getitem__)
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


def _added_errors(
    probes: Iterable[Probe], comparisons: Mapping[Probe, Comparison]
) -> dict[Probe, float]:
    """Returns by how much each result is further off than the worst that came into it."""
    carried: dict[Probe, float] = {}
    added = {}
    for probe in probes:
        before = max((carried.get(operand, 0.0) for operand in probe.operands), default=0.0)
        carried[probe] = min(comparisons[probe].error, 1.0) if probe in comparisons else before
        added[probe] = carried[probe] - before
    return added


def _suspects(
    failing: Iterable[Probe],
    sketches: Mapping[Probe, Sketch],
    comparisons: Mapping[Probe, Comparison],
) -> list[Probe]:
    """Lists, in order, the results between the last right values and the failing outputs."""
    reached, overflowed = set(failing), set[Probe]()
    for probe, sketch in sketches.items():  # Any other -inf is a mask's.
        if (sketch.overflowed and not _adds_a_mask(probe, sketches)) or (
            sketch.has_negative_inf and not overflowed.isdisjoint(probe.operands)
        ):
            overflowed.add(probe)
    for probe in reversed(list(sketches)):
        if probe in reached:
            # A sample can miss a few bad elements, so a value counts as right only if it is finite.
            reached.update(
                operand
                for operand in probe.operands
                if operand not in comparisons
                or not comparisons[operand].ok
                or operand in overflowed
                or _is_ruined(sketches.get(operand))
            )
    return [probe for probe in sketches if probe in reached]


def _is_ruined(sketch: Sketch | None) -> bool:
    return sketch is None or sketch.has_nan or sketch.has_positive_inf or sketch.flushed > 0


def _accident(probe: Probe, sketches: Mapping[Probe, Sketch]) -> str | None:
    """Returns what went wrong in this very op, as opposed to in one before it."""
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
    return None if _adds_a_mask(probe, sketches) else "overflow"


def _adds_a_mask(probe: Probe, sketches: Mapping[Probe, Sketch]) -> bool:
    """Whether its -inf comes from an operand that holds a dtype's lowest number, or far less."""
    lows = (sketches[operand].low for operand in probe.operands if operand in sketches)
    # A constant has no sketch, but the result shows it.
    lows_or_own = [*lows, sketches[probe].low]
    is_mask = any(map(_is_as_low_as_a_mask, lows_or_own))
    return (
        probe.node.op_type in ("Add", "Cast") and is_mask and not sketches[probe].has_positive_inf
    )


def overflows(failing: Iterable[Probe], unrounded: Mapping[Probe, Sketch]) -> Iterator[Probe]:
    """Finds each op where values first outgrow their dtype, in a run with no infinity."""
    reached = set(failing)
    for probe in reversed(list(unrounded)):
        reached.update(probe.operands if probe in reached else ())
    for probe, sketch in unrounded.items():
        before = (unrounded[operand] for operand in probe.operands if operand in unrounded)
        is_first = sketch.overflowed and not any(operand.overflowed for operand in before)
        if is_first and probe in reached and not _adds_a_mask(probe, unrounded):
            yield probe


def where_eager_breaks(latest: Iterable[Checkpoint]) -> Checkpoint | None:
    """Walks back from a broken output, for as long as an operand is broken too."""
    found = None
    while broken := next(filter(_is_broken, latest), None):
        found, latest = broken, broken.operands
    return found


def outgrows_its_dtype(checkpoint: Checkpoint) -> bool:
    low, high = checkpoint.value_range
    largest = torch.finfo(checkpoint.eager.dtype).max
    return high > largest or (low < -largest and not _is_as_low_as_a_mask(low))


def _is_as_low_as_a_mask(low: float) -> bool:
    """Whether the value is a mask.

    A fill such as ``-2 ** 32 + 1`` is no round number, and still no overflow to report.
    """
    return low <= -LARGEST_REAL or bool(is_mask_value(low))


def _is_broken(checkpoint: Checkpoint) -> bool:
    # A sample can miss an outlier, and its error is only near the whole tensor's.
    if checkpoint.only_eager_is_infinite and not _is_as_low_as_a_mask(checkpoint.value_range[0]):
        return True
    return error_of(checkpoint.eager, checkpoint.reference, checkpoint.computed_in) > BROKEN / 2


def _flushed_operand(probe: Probe, sketches: Mapping[Probe, Sketch]) -> Probe | None:
    """Returns where the zero came from, if the op divided by one that rounding made."""
    pending, seen, found = list(probe.operands), set(), None
    while pending:
        operand = pending.pop()
        if operand not in seen and operand in sketches and sketches[operand].has_zero:
            seen.add(operand)
            found = operand if sketches[operand].flushed else found
            pending.extend(operand.operands)
    return found

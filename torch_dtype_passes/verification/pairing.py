"""Pairs each ONNX value with eager's, as far as the exporter's metadata allows.

A loop puts thousands of values on one source line. Each is compared with a few candidates only:
those after the last match, since both graphs keep one order, and those that look most alike.
"""

import bisect
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from ..comparison.baseline import Baseline, Checkpoint
from ..formats.keys import OP_KEY
from ..metrics.error import relative_l2
from ..metrics.limits import Comparison
from ..metrics.sketches import Sketch
from ..onnx.graph.metadata import onnx_origin
from ..rules.lattice import FLOATS
from ..rules.mask_values import FILL_SIZE, is_mask_value
from ..runtime.strict_runner import Probe

# Beyond this error, two values on one source line are taken to be different values.
_UNRELATED = 0.5
_BEHIND, _AHEAD, _ALIKE = 2, 6, 2


class _Line:
    """The checkpoints of one module, source line and shape."""

    def __init__(self, checkpoints: Sequence[Checkpoint]) -> None:
        self.checkpoints, self.last_match = checkpoints, -1
        self._by_look = sorted((_look_of(c.reference), i) for i, c in enumerate(checkpoints))

    def candidates(self, values: torch.Tensor) -> list[int]:
        """Returns the checkpoints' positions, the likeliest first."""
        last, place = self.last_match, bisect.bisect(self._by_look, (_look_of(values), 0))
        alike = (position for _, position in self._by_look[max(place - _ALIKE, 0) : place + _ALIKE])
        near = *range(last + 1, last + 1 + _AHEAD), *range(last, last - _BEHIND - 1, -1)
        return [i for i in dict.fromkeys([*near, *alike]) if 0 <= i < len(self.checkpoints)]


def _look_of(values: torch.Tensor) -> float:
    """Reduces a tensor to one number that close tensors have in common."""
    return values.double().nan_to_num(0, 0, 0).abs().sum().item()


def _with_masks_of(checkpoint: Checkpoint, values: torch.Tensor) -> torch.Tensor:
    """Lowering raises a mask to a floor that half holds, which is no error before a softmax."""
    want = checkpoint.reference
    if values.shape != want.shape or not checkpoint.value_range[0] < -FILL_SIZE:
        return values
    is_masked = (values < -FILL_SIZE) & torch.from_numpy(is_mask_value(want.double().numpy()))
    return torch.where(is_masked, want, values.to(want.dtype))


def compare_with_eager(
    sketches: Mapping[Probe, Sketch],
    baseline: Baseline,
    compare: Callable[[torch.Tensor, Checkpoint], Comparison],
    exponents: Collection[int] = (),
) -> dict[Probe, Comparison]:
    """Compares each value with eager's.

    ``exponents`` are those of the powers of two that lowering scaled regions by.
    """
    # A norm that is written out also holds the square of such a value, and its inverse.
    factors = {2.0 ** (exponent * power) for exponent in exponents for power in (-1, -2, 1)}
    lines = {key: _Line(checkpoints) for key, checkpoints in baseline.checkpoints.items()}
    comparisons = {}
    for probe, sketch in sketches.items():
        origin = onnx_origin(probe.node)
        line = lines.get((origin.module, origin.source, sketch.shape))
        line = line or lines.get(("", "", sketch.shape))  # Two files may not share their names.
        if probe.dtype not in FLOATS or line is None:
            continue
        # An op translates to several nodes. The last one has the name of the op's FX node.
        is_inserted = probe.node.op_type == "Cast" or OP_KEY in probe.node.metadata_props
        is_result = not is_inserted and not str(probe.name).startswith("val_")
        forms = {1.0: sketch.values} | {
            factor: sketch.values.double() * factor for factor in factors
        }
        ranks = {
            (position, factor): (
                relative_l2(values, checkpoint.reference, checkpoint.computed_in),
                not (is_result and checkpoint.origin.op == origin.op),
            )
            for factor, values in forms.items()
            for position in line.candidates(values)
            for checkpoint in [line.checkpoints[position]]
        }
        best, factor = min(ranks, key=ranks.__getitem__)
        found = compare(
            _with_masks_of(line.checkpoints[best], forms[factor]), line.checkpoints[best]
        )
        has_its_op = not all(is_other_op for _, is_other_op in ranks.values())
        if found.ok or has_its_op or (is_result and found.error < _UNRELATED):
            comparisons[probe], line.last_match = found, best
    return comparisons

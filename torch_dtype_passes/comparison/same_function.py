"""Whether a graph is plainly another function than a module, judged by one call."""

from collections.abc import Sequence

import onnx_ir as ir
import torch

from ..compat.tracing_lock import graph_work
from ..errors import DtypeError
from ..metrics.error import as_real, relative_l2, share_of
from ..onnx.files.float32_form import float32_form
from ..onnx.graph.metadata import every_node
from ..onnx.graph.random_numbers import fixed_draws, other_draws
from ..onnx.legalization.widening import is_quantized
from ..rules.lattice import HALVES
from ..runtime.interpreter import run_unchanged
from .file import ModelReference

# The relative errors that no rounding explains: of float32, and of half or of quantization.
_BEYOND_FLOAT32, _BEYOND_HALF = 0.03, 0.4
_OUTPUT_NEAR_ZERO = 1e-3  # Times the limit, it is the difference that counts as none.


def find_other_output(
    model: ir.Model,
    feeds: Sequence[torch.Tensor],
    got: Sequence[torch.Tensor],
    want: Sequence[torch.Tensor],
    is_half_module: bool,
) -> str | None:
    """Describes an output that is too far from the module's for rounding to be the cause.

    What half does to a graph is for the user to see, even if that is an overflow. So a graph
    that is far off gets a second run, in float32.
    """
    if fixed_draws(model) or other_draws(model):
        return None
    is_coarse = is_half_module or any(map(is_quantized, every_node(model)))
    if (found := _first_difference(model, got, want, is_coarse)) is None:
        return None
    try:
        with graph_work():
            reference = ModelReference(float32_form(model))
        wide = [as_real(feed.float() if feed.dtype in HALVES else feed) for feed in feeds]
        return _first_difference(model, reference.run(wide, run_unchanged), want, is_coarse)
    except (DtypeError, ImportError):  # Only the runner can run it.
        return found and _first_difference(model, got, want, is_coarse=True)


def _first_difference(
    model: ir.Model, got: Sequence[torch.Tensor], want: Sequence[torch.Tensor], is_coarse: bool
) -> str | None:
    limit = _BEYOND_HALF if is_coarse else _BEYOND_FLOAT32
    for value, ours, theirs in zip(model.graph.outputs, got, map(as_real, want), strict=False):
        if ours.squeeze().shape != theirs.squeeze().shape:
            # Rounding can change how many elements pass a threshold.
            if not is_coarse or value.shape is None or value.shape.is_static():
                return f"{value.name!r} has the shape {[*ours.shape]} for {[*theirs.shape]}"
        elif theirs.is_floating_point():
            is_finite = theirs.isfinite()
            ours, theirs = ours.reshape(theirs.shape)[is_finite].double(), theirs[is_finite]
            is_near = ((ours - theirs).abs() <= limit * _OUTPUT_NEAR_ZERO).all()
            if not is_near and (error := relative_l2(ours, theirs, torch.float16)) > limit:
                return f"{value.name!r} is off by {error:.2g} of its size"
        elif not is_coarse and (share := share_of(ours.reshape(theirs.shape) != theirs)) > 0.5:
            return f"{value.name!r} differs in {share:.0%} of its elements"
    return None

"""`lower_precision`: the precision passes, composed."""

import importlib.util
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ..compat.operators import autocast_disabled
from ..compat.programs import flat_inputs
from ..compat.tracing_lock import graph_work
from ..errors import InputError
from ..fx.execution import tensors_in
from ..fx.nodes import (
    ancestor_ops,
    annotate,
    dtype_of,
    label_of,
    module_stack,
    op_of,
    require_program,
)
from ..fx.passes.promote import Policy, promote
from ..fx.passes.simplify_casts import simplify_casts
from ..fx.program_draft import ProgramDraft
from ..fx.promoting import promoted_draft
from ..reasons import REASON_KEY, TOLERANCE_KEY
from ..reports.progress import Progress
from ..rules.lattice import HALVES
from ..rules.opmath import Opmath, Selection
from ..rules.table import RULES
from ..verification.measure import worst_error
from ..verification.samples import numbered, read_sample
from .candidates import Candidate, find_candidates
from .conversion import lower_interface, open_up, run_in_half, store_weights_in_half
from .hazards import find_hazards
from .ranges import Ranges, measure
from .search import Sample, Search

# The simulation rounds where the ONNX graph does, but not bit for bit. The search aims this far
# below the tolerance, and beyond the second share the real graph is exported and run.
_AIM = 0.85
_TRUST_SIMULATION_BELOW = 0.6


def lower_precision(
    exported: ExportedProgram,
    dtype: torch.dtype,
    samples: Iterable[Any],
    tolerance: float = 1e-2,
    *,
    keep_float32: Opmath | None = None,
    lower_io: bool = False,
    progress: bool = True,
) -> ExportedProgram:
    """A new program that runs as much as it can of a float32 one in half.

    Args:
        exported: The float32 program. It and its weights are left untouched.
        dtype: ``torch.float16`` or ``torch.bfloat16``.
        samples: Realistic inputs, each a tensor, a tuple of arguments, a mapping of their names
            or an ``(args, kwargs)`` pair.
        tolerance: The largest relative error against float32 of any output, on any sample.
        keep_float32: Selects ops and modules that must stay in float32.
        lower_io: Whether float32 inputs and outputs become half too.
        progress: Whether to print each step on stderr, once the run has taken two seconds.

    Raises:
        DtypeError: If the tolerance cannot be met, or the model is not finite in float32.
    """
    _check_arguments(exported, dtype, tolerance)
    pins = Selection(keep_float32 or False, "keep_float32")
    steps = Progress(progress, delay=2.0)
    with graph_work():
        program = _prepared(exported)
    draft = ProgramDraft(program)

    ranges, measured = Ranges(), []
    for what, sample in numbered(samples):
        steps.step(f"Measuring value ranges on {what}")
        inputs = flat_inputs(program, *read_sample(program, sample, what))
        measured.append(Sample(inputs, measure(draft, inputs, ranges, what)))
    if not measured:
        raise InputError("lower_precision got no samples. Give at least one tuple of real inputs.")

    candidates = find_candidates(draft, dtype)
    pinned = [
        node for node in draft.root.graph.nodes if _is_pinned(node, pins) and node in candidates
    ]
    pins.warn_about_unmatched()
    kept = find_hazards(draft, candidates, ranges, dtype) | dict.fromkeys(
        pinned, "keep_float32 selects it"
    )
    search = Search(draft, candidates, kept, measured, dtype, lower_io, steps)
    goal = _AIM * tolerance
    while True:
        search.reach(goal, tolerance)
        with graph_work():
            lowered = _lowered(program, candidates, search, dtype, lower_io, tolerance)
        if search.error <= _TRUST_SIMULATION_BELOW * tolerance or not importlib.util.find_spec(
            "onnxruntime"
        ):
            return lowered
        steps.step("Checking the exported ONNX graph")
        error = _onnx_error(lowered, measured, dtype)
        if error <= tolerance:
            return lowered
        if search.is_exhausted:
            raise search.failure(error, tolerance)
        goal = _AIM * search.error * max(tolerance / error, 0.5)


def _check_arguments(exported: ExportedProgram, dtype: torch.dtype, tolerance: float) -> None:
    require_program(exported, "lower_precision")
    if dtype not in HALVES:
        raise InputError(
            f"lower_precision lowers to torch.float16 or torch.bfloat16, not {dtype!r}."
        )
    if not isinstance(tolerance, int | float) or not 0 < tolerance < math.inf:
        raise InputError(
            f"tolerance must be a relative error above 0, such as 1e-2, not {tolerance!r}."
        )
    if not any(dtype_of(node) == torch.float32 for node in exported.graph.nodes):
        raise InputError("The program has no float32 value to lower. Export the model in float32.")


def _promotion_only() -> Policy:
    return Policy(Selection(False), RULES, decompositions={})


def _prepared(exported: ExportedProgram) -> ExportedProgram:
    """Promoted, functional and flat."""
    draft = promoted_draft(exported, _promotion_only())
    if draft.has_mutation:
        with autocast_disabled():
            draft = promoted_draft(draft.finish().run_decompositions({}), _promotion_only())
    open_up(draft)
    simplify_casts(draft)
    return draft.finish()


def _is_pinned(node: torch.fx.Node, pins: Selection) -> bool:
    op = op_of(node)
    return pins.covers(module_stack(node)) | (
        op is not None and pins.names_op(op, ancestor_ops(node))
    )


def _lowered(
    program: ExportedProgram,
    candidates: dict[torch.fx.Node, Candidate],
    search: Search,
    half: torch.dtype,
    lower_io: bool,
    tolerance: float,
) -> ExportedProgram:
    draft = ProgramDraft(program)
    plans = {node.name: candidates[node].plan for node in search.lowered}
    run_in_half(draft, plans, {node.name: why for node, why in search.kept.items()})
    if lower_io:
        lower_interface(draft, half)
    before = set(draft.root.graph.nodes)
    promote(draft, _promotion_only())  # Brings attention masks and scalars into half.
    for node in draft.root.graph.nodes:
        if node not in before and label_of(node):
            annotate(node, REASON_KEY, "precision")
    simplify_casts(draft)
    store_weights_in_half(draft, half)
    for node in draft.root.graph.nodes:
        if op_of(node) and dtype_of(node) == half:
            annotate(node, TOLERANCE_KEY, repr(float(tolerance)))
    return draft.finish()


def _onnx_error(lowered: ExportedProgram, samples: Sequence[Sample], half: torch.dtype) -> float:
    from ..backends.strict_runner import StrictRunner
    from ..exporter.exporting import export

    runner = StrictRunner(export(lowered).model)
    placeholders = zip(
        lowered.graph.find_nodes(op="placeholder"), lowered.graph_signature.input_specs, strict=True
    )
    dtypes = {
        i: dtype_of(node)
        for i, (node, spec) in enumerate(placeholders)
        if spec.kind == InputKind.USER_INPUT
    }
    errors = []
    for sample in samples:
        given = [
            sample.inputs[i].to(dtype) if dtype else sample.inputs[i] for i, dtype in dtypes.items()
        ]
        outputs = runner(*(given if len(given) == len(runner.inputs) else tensors_in(given)))
        results = zip(outputs, _tensor_outputs(lowered), strict=True)
        tensors = [output for output, is_tensor in results if is_tensor]
        errors.append(worst_error(tensors, sample.outputs, half))
    return max(errors)


def _tensor_outputs(program: ExportedProgram) -> list[bool]:
    """For each output of the ONNX graph, whether it is a tensor in PyTorch and not a size."""
    names = set(program.graph_signature.user_outputs)
    outputs = zip(
        program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True
    )
    return [
        dtype_of(node) is not None
        for node, spec in outputs
        if isinstance(node, torch.fx.Node) and spec.target is None and node.name in names
    ]

"""`lower_precision`: checks its arguments, opens the model as a source, and runs the engine."""

import itertools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from ..backend_names import DEFAULT_TARGET, target_of_runner
from ..comparison.file import ModelReference
from ..compat.operators import OpOverload
from ..compat.tracing_lock import graph_work
from ..errors import InputError, warn
from ..exporter.capture.adapters import as_module
from ..exporter.exporter import Exporter
from ..formats.plan import PrecisionPlan
from ..fusion.fuse import fused, require_fusing_target
from ..fx.nodes import all_nodes, dtype_of, require_distinct_inputs
from ..fx.passes.drop_error_checks import without_error_checks
from ..metrics.error import Metric
from ..metrics.named import as_metric, cosine, is_same_measure
from ..onnx.files.clamped_weights import clamped_weights, describe_clamping
from ..onnx.files.float32_form import float32_form
from ..onnx.files.load import AnyModel, as_model, is_a_model
from ..onnx.files.parts import Parts
from ..onnx.graph.custom_ops import CustomOps
from ..onnx.graph.nodes import opset_of
from ..onnx.passes.convert_opset import with_newer_opset
from ..reports.lowering import RANDOM_INPUTS
from ..reports.progress import Progress
from ..rules.lattice import HALVES, dtype_name
from ..rules.opmath import Opmath, Selection
from ..rules.rule import Rule
from ..runtime.interpreter import run_unchanged
from ..runtime.real.runner import RunFile, check_runner, started
from ..samples.arrays import are_random
from ..samples.calls import numbered
from ..samples.file_samples import parts_with_samples
from ..targets.onnxruntime_cpu.session import require_onnxruntime
from ..targets.target import Target, as_target
from .apply.program_interface import Interface
from .engine import Engine
from .options import Options
from .planning import lower_by_search, lower_only_the_weights
from .saved_plans import lower_by_plan, require_same_model
from .sources.capture import Captured, Samples, captured
from .sources.file import FileSource
from .sources.float32_program import prepared, promotion_only
from .sources.program import ProgramContext, ProgramSource
from .sources.source import Source
from .view.onnx_kinds import kind_of

_DEFAULT_TOLERANCE = 1e-2
_LOST = "No repair brings a larger value back: lower the float32 original, if you have it."


def lower_precision(
    exported: ExportedProgram | torch.nn.Module | AnyModel | Callable[..., Any],
    dtype: torch.dtype,
    samples: Iterable[Any] | None,
    tolerance: float | None = None,
    *,
    metric: Metric | str | None = None,
    rescale: bool = False,
    keep_float32: Opmath | Iterable[str] | None = None,
    lower_io: bool | str | Iterable[str] | None = None,
    dynamic_shapes: Any = None,
    target: str | Target | None = None,
    opset_version: int | None = None,
    rules: Mapping[OpOverload, Rule] | None = None,
    decompositions: Mapping[OpOverload, Callable[..., Any]] | None = None,
    custom_translation_table: Mapping[Any, Callable[..., Any]] | None = None,
    progress: bool = True,
    plan: PrecisionPlan | str | os.PathLike[str] | None = None,
    runner: str | RunFile | None = None,
    fuse: bool = False,
    weights_only: bool = False,
    custom_ops: CustomOps | None = None,
) -> Any:
    """Returns a new program that runs as much as it can in half, within a tolerance of float32.

    Args:
        exported: A module, a bound method of one, a program, or an ONNX model in any form that
            `legalize` takes. It is left untouched.
            If it is half or uses autocast, the reference is the same graph in
            float32, and the interface keeps its dtypes.
        dtype: ``torch.float16`` or ``torch.bfloat16``.
        samples: Realistic inputs, each a tensor, a tuple of arguments, a mapping of their names
            or an ``(args, kwargs)`` pair. They are read once. For an ONNX model, each maps the
            names of its inputs to arrays, or is a file's or a folder's path. None stands for
            random ones.
        tolerance: The largest error of any output, on any sample. The default is 1e-2, and
            its square for ``"cosine"``, which grows with the square of the error.
        metric: ``metric(got, want)`` gives the error, from two results shaped like the model's.
            Or ``"cosine"``, ``"psnr"`` or ``"top1"``.
        rescale: Whether to scale regions that outgrow float16 by a power of two, which is exact.
        keep_float32: Selects ops and modules that must stay in float32. For an ONNX model, a
            list of op types and patterns for node names will do.
        lower_io: The float inputs and outputs that become half: all, or names and patterns.
            By default none, or those of the plan.
        dynamic_shapes: For a module, as in ``torch.export.export``. By default, the axes that
            differ within a list of samples.
        progress: Whether to print each step on stderr, once the run has taken two seconds.
        plan: ``explain(lowered).plan``, or the file that it was saved to. It is applied with no
            search and checked on the samples. Its tolerance and ``lower_io`` are the defaults.
        runner: A real backend, as in `verify`, on which the tolerance must be met too. If it is a
            target as well, it is the default ``target``.
        opset_version: As in `export`. An ONNX model is raised to it first, so that it gets that
            opset's whole ops, such as LayerNormalization from 17.
        fuse: Whether the graph gets the fused kernels of an onnxruntime target, as in `export`.
        weights_only: Whether only the weights are stored in half, and every op stays in float32.
        custom_ops: For an ONNX model, a function for each op that onnxruntime lacks, by a name
            such as ``"acme.Shift"``. It takes arrays by position, and attributes by name.

    The other arguments are those of `export`, with which the result is checked.

    Returns:
        An ExportedProgram, or for an ONNX model an ONNXProgram that is legalized for the target.

    Raises:
        DtypeError: If the tolerance cannot be met, the plan no longer holds, or the model is not
            finite in float32.
        ImportError: If onnxruntime is not installed.
    """
    exported, metric = as_module(exported), as_metric(metric)
    _check_arguments(exported, dtype, tolerance, metric, dynamic_shapes)
    is_program = isinstance(exported, torch.nn.Module | ExportedProgram)
    for_export = {
        "opset_version": opset_version,
        "rules": rules,
        "decompositions": decompositions,
        "custom_translation_table": custom_translation_table,
    }
    idle = [name for name, value in for_export.items() if value and name != "opset_version"]
    if not is_program and idle:
        raise InputError(
            f"{idle[0]}= is for a PyTorch model. An ONNX model has its ops: leave it out."
        )
    if is_program and custom_ops:
        raise InputError("custom_ops= is for an ONNX model. PyTorch runs its own: leave it out.")
    if weights_only and (lower_io or rescale or plan is not None):
        raise InputError(
            "weights_only=True runs every op in float32, so lower_io=, rescale= and plan= have no "
            "part in it. Leave them out. A plan that was made this way applies by itself."
        )
    check_runner(runner)
    require_onnxruntime("lower_precision")
    plan = None if plan is None else _read_plan(plan, dtype)

    with started(runner) as run_file, tempfile.TemporaryDirectory() as folder:
        options = Options(
            half=dtype,
            tolerance=_tolerance(tolerance, metric, plan),
            metric=metric,
            pins=_as_selection(keep_float32, is_program),
            lower_io=plan.lower_io if plan and lower_io is None else _as_choice(lower_io),
            target=as_target(target or target_of_runner(runner) or DEFAULT_TARGET),
            progress=Progress(progress, delay=2.0),
            runner=run_file,
            fuse=fuse,
            has_random_inputs=not is_program and are_random(samples),
        )
        if fuse:
            require_fusing_target(options.target)
        if isinstance(exported, torch.nn.Module | ExportedProgram):
            source, given = _open_program(exported, samples, dynamic_shapes, for_export, options)
        else:
            source, given = _open_file(exported, samples, options, opset_version, custom_ops)
        if plan is not None:
            require_same_model(source, plan)
        engine = Engine(source, options, folder)
        for what, sample in given:
            options.progress.step(f"Measuring value ranges on {what}")
            engine.add_sample(sample, what)
        if not engine.calibration.has_elements:
            raise InputError(
                "Every output is empty on the samples, so they prove nothing about half. Give "
                "samples on which the model returns something."
            )
        if weights_only:
            return lower_only_the_weights(engine)
        return lower_by_search(engine, rescale) if plan is None else lower_by_plan(engine, plan)


def _open_program(
    exported: ExportedProgram | torch.nn.Module,
    samples: Any,
    dynamic_shapes: Any,
    for_export: dict[str, Any],
    options: Options,
) -> tuple[Source, Samples]:
    opset, rules, decompositions, translations = for_export.values()
    exporter = Exporter(options.target, opset, False, rules, decompositions, translations)
    policy, (first, given) = promotion_only(rules), _at_least_one(numbered(samples))
    with graph_work():
        if isinstance(exported, torch.nn.Module):
            known = list(numbered(samples)) if isinstance(samples, list | tuple) else [first]
            found = captured(exported, known, given, dynamic_shapes)
        else:
            require_distinct_inputs(exported)
            found = Captured(without_error_checks(exported), given)
        interface = Interface.of(found.program, options.half, options.lower_io)
        program, is_repair, tags = prepared(found.program, policy, decompositions)
    if not any(dtype_of(node) == torch.float32 for node in all_nodes(program.graph_module)):
        raise InputError("The program has no float32 or half value, so nothing can be lowered.")
    context = ProgramContext(found, interface, policy, exporter, options, is_repair, tags)
    return ProgramSource(program, context), found.samples


def _open_file(
    model: AnyModel,
    samples: Any,
    options: Options,
    opset: int | None = None,
    custom_ops: CustomOps | None = None,
) -> tuple[Source, Samples]:
    parts, given = parts_with_samples(as_model(model, "lower_precision"), samples, custom_ops)
    with graph_work():
        form = float32_form(core := parts.core)
        (what, first), given = _at_least_one(given)
        if options.has_random_inputs:
            warn(RANDOM_INPUTS)
        if clamped := clamped_weights(core):
            warn(f"{describe_clamping(clamped)}. {_LOST}")
        if opset in (None, opset_of(core)) and not options.fuse:
            return FileSource(form, parts, options), given
        original = ModelReference(form)
        if opset is not None:
            core = with_newer_opset(core, opset)
            ends = (part and with_newer_opset(part, opset) for part in (parts.before, parts.after))
            parts = Parts(parts.whole, parts.core, *ends)
        if options.fuse:
            options.progress.step("Fusing")
            original.first_run(feeds := original.read(first, what), run_unchanged, what)
            core = fused(core, feeds, options.target)
        return FileSource(float32_form(core), parts, options, original), given


def _tolerance(given: float | None, metric: Metric | None, plan: PrecisionPlan | None) -> float:
    if given is not None or plan is None:
        default = _DEFAULT_TOLERANCE**2 if metric is cosine else _DEFAULT_TOLERANCE
        return default if given is None else float(given)
    if not is_same_measure(plan.metric, metric):
        raise InputError(
            f"The plan's tolerance is in {plan.metric or 'the default error'}. Give the same "
            "metric=, or a tolerance of your own."
        )
    return float(plan.tolerance)


def _at_least_one(given: Samples) -> tuple[tuple[str, Any], Samples]:
    """Returns the first sample, and all of them."""
    if (first := next(given, None)) is None:
        raise InputError("lower_precision got no samples. Give at least one tuple of real inputs.")
    return first, itertools.chain([first], given)


def _as_selection(keep_float32: Any, is_program: bool) -> Selection:
    if not is_program and isinstance(keep_float32, str | list | tuple | set):
        names = [keep_float32] if isinstance(keep_float32, str) else list(keep_float32)
        ops = [name for name in names if isinstance(name, str) and kind_of("", name)]
        keep_float32 = Opmath(ops, [name for name in names if name not in ops])
    return Selection(keep_float32 or False, "keep_float32")


def _as_choice(lower_io: bool | str | Iterable[str] | None) -> bool | tuple[str, ...]:
    if isinstance(lower_io, bool | int | None):
        return bool(lower_io)
    return (lower_io,) if isinstance(lower_io, str) else tuple(lower_io)


def _read_plan(plan: PrecisionPlan | str | os.PathLike[str], dtype: torch.dtype) -> PrecisionPlan:
    if not isinstance(plan, PrecisionPlan | str | os.PathLike):
        raise TypeError(f"plan= takes explain(lowered).plan or a file's path, not {plan!r:.60}.")
    plan = plan if isinstance(plan, PrecisionPlan) else PrecisionPlan.load(plan)
    if plan.dtype != dtype_name(dtype):
        raise InputError(
            f"The plan is for {plan.dtype}, not {dtype_name(dtype)}. Lower to that dtype, or make "
            "a new plan by lowering without plan=."
        )
    return plan


def _check_arguments(
    model: Any, dtype: torch.dtype, tolerance: float | None, metric: Any, dynamic_shapes: Any
) -> None:
    if not isinstance(model, torch.nn.Module | ExportedProgram) and not is_a_model(model):
        raise TypeError(
            "lower_precision takes an nn.Module or an ExportedProgram, or an ONNX model or its "
            f"path, not {type(model).__name__}."
        )
    if not isinstance(model, torch.nn.Module) and dynamic_shapes is not None:
        raise InputError("dynamic_shapes is for a module. A program has its shapes: leave it out.")
    if isinstance(model, torch.nn.Module) and model.training:
        warn("Lowering a model in training mode. Call model.eval() first.")
    if dtype not in HALVES:
        raise InputError(
            f"lower_precision lowers to torch.float16 or torch.bfloat16, not {dtype!r}."
        )
    is_number = isinstance(tolerance, int | float) and 0 <= tolerance < math.inf
    if tolerance is not None and (not is_number or (tolerance == 0 and metric is None)):
        raise InputError(
            f"tolerance must be a relative error above 0, such as 1e-2, not {tolerance!r}."
        )

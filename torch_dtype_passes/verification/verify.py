"""`verify`: an ONNX graph under true half rounding, against eager."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from ..backend_names import DEFAULT_TARGET, TARGETS, target_of_runner
from ..comparison.baseline import Reference
from ..comparison.checker import Checker
from ..comparison.file import ModelReference
from ..comparison.output_order import name_of_leaf
from ..comparison.program.cases import read_cases
from ..compat.tracing_lock import graph_work
from ..errors import InputError
from ..exporter.capture.adapters import as_module
from ..formats.keys import TARGET_KEY
from ..fx.interpreter import tensors_in
from ..fx.passes.drop_error_checks import without_error_checks
from ..metrics.error import Metric
from ..metrics.named import as_metric, is_same_measure
from ..onnx.files.float32_form import float32_form
from ..onnx.files.load import AnyModel, as_model, is_a_model
from ..onnx.files.parts import split_into_parts
from ..onnx.files.weights import require_weights
from ..onnx.graph.custom_ops import CustomOps
from ..onnx.graph.metadata import note_names
from ..onnx.graph.nodes import opset_of
from ..onnx.graph.random_numbers import fix_draws, fixed_draws
from ..onnx.passes.inline_functions import InlineFunctions
from ..onnx.passes.make_names_unique import MakeNamesUnique
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..reports.explanation import Explanation, explain_model
from ..reports.progress import Progress
from ..reports.verdict import Output, Remedy, Verdict
from ..rules.lattice import FLOATS, dtype_name
from ..runtime.feeds import checked_feeds, fed_inputs
from ..runtime.file_parts import has_untyped_results, type_custom_results, with_custom_ops
from ..runtime.real.runner import (
    RealRunner,
    RunFile,
    check_runner,
    file_of,
    name_of_runner,
    ops_left_to_the_cpu,
    started,
)
from ..runtime.rejection import Rejection, find_broken_fusion, find_rejection
from ..samples.arrays import are_random
from ..samples.calls import Call, numbered
from ..samples.file_samples import parts_with_samples
from ..targets.onnxruntime_arm64.backend import OnnxruntimeArm64
from ..targets.onnxruntime_cpu.backend import OnnxruntimeCpu
from ..targets.portable.fusion_guards import lacks_a_guard
from ..targets.target import Target, as_target, backend_for
from .findings import Findings, describe_rejection
from .remedies import find_remedy, remedy_for_rejection
from .tally import Tally

_OTHER_SAMPLES = Remedy("Give real samples, on which the model returns finite numbers.")


def verify(
    model: torch.nn.Module | ExportedProgram | AnyModel | Callable[..., Any],
    onnx_program: AnyModel,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    samples: Iterable[Any] | None = None,
    tolerance: float | None = None,
    metric: Metric | str | None = None,
    target: str | Target | None = None,
    runner: str | RunFile | None = None,
    progress: bool = False,
    custom_ops: CustomOps | None = None,
) -> Verdict:
    """Runs an ONNX graph with true half rounding after every op, and compares it with eager.

    Args:
        model: The module or ExportedProgram that the graph was exported from, or its float32 form.
            Or an ONNX model, whose answer is that of its graph in float32. So a half file can be
            given twice, and judged alone.
        onnx_program: An ONNXProgram or an ONNX file, from any exporter.
        args: The inputs. For an ExportedProgram they default to its example inputs, and for an
            ONNX model to random ones.
        kwargs: The keyword inputs.
        samples: Many inputs, in place of ``args``. Each is a tensor, a tuple of arguments, a
            mapping of their names or an ``(args, kwargs)`` pair. The verdict is of the worst.
        tolerance: The largest error against a high-precision reference. By default it is the one
            that a lowered graph records, or else three times what rounding does to eager.
        metric: ``metric(got, want)`` gives the error, from two results shaped like the model's.
            Or ``"cosine"``, ``"psnr"`` or ``"top1"``.
        target: The backend that must load the graph. Its narrow kernels are simulated.
        runner: A real backend whose outputs must pass too: ``"onnxruntime-cpu"``,
            ``"onnxruntime-cuda"``, ``"onnxruntime-webgpu"`` or ``"openvino"``. The first three are
            also the default ``target``. Or ``runner(path, feeds)``, which runs the file with an
            array for each input's name, and returns the outputs.
        progress: Whether to print each step on stderr.
        custom_ops: A function for each op that onnxruntime lacks, as in `lower_precision`.
    """
    model, metric = as_module(model), as_metric(metric)
    _check_arguments(model, tolerance, runner)
    is_file = not isinstance(model, torch.nn.Module | ExportedProgram)
    if samples is not None and (args is not None or kwargs is not None):
        raise InputError("verify takes either samples, or args and kwargs. Leave one out.")
    is_named, target = target is not None, target or target_of_runner(runner)
    target = None if target is None else as_target(target)
    graph, source = (
        as_model(onnx_program, "verify"),
        getattr(onnx_program, "exported_program", None),
    )
    require_weights(graph)
    whole, graph = graph, with_custom_ops(graph, custom_ops)
    sample = args if args is not None else kwargs
    samples_of_a_file = samples if sample is None else [sample]
    backend = backend_for(target, opset_of(graph)) if target else None
    if (
        runner is None
        and isinstance(backend, OnnxruntimeCpu | OnnxruntimeArm64)
        and lacks_a_guard(graph)
    ):
        runner = backend.name  # The simulation fuses nothing, so only a real session can tell.
    with started(runner) as run_file:
        # A runner knows better than a table whether it loads the graph.
        rejection = find_rejection(graph, backend if is_named else None)
        if rejection is None and runner is None:
            written_for = graph.metadata_props.get(TARGET_KEY, DEFAULT_TARGET)
            rejection = find_broken_fusion(graph, target.base if target else written_for)
        if rejection:
            return _rejected(rejection, graph, target)

        casts = explain_model(whole, source)
        recorded = casts.lowering
        is_lowered = recorded is not None or "precision" in casts.by_reason
        if tolerance is None and recorded and is_same_measure(recorded.metric, metric):
            tolerance = recorded.tolerance
        cases: Iterator[Reference]
        if isinstance(model, torch.nn.Module | ExportedProgram):
            model = without_error_checks(model) if isinstance(model, ExportedProgram) else model
            given = _given_samples(model, args, kwargs, samples)
            cases = read_cases(model, given, is_lowered, graph)
        else:
            original = whole if _is_same(model, onnx_program) else as_model(model, "verify")
            parts, given = parts_with_samples(original, samples_of_a_file, custom_ops)
            with graph_work():
                reference = ModelReference(float32_form(parts.core))
                core = split_into_parts(graph).core
            is_edited = core is not graph or bool(fixed_draws(reference.model))
            cases, graph = reference.cases(given), _comparable(core)
            onnx_program = graph if is_edited else onnx_program
        cases = _typing_custom_results(cases, graph, source)
        checker = Checker(graph, source, backend, tolerance, metric, is_lowered)
        steps = Progress(progress)
        with file_of(onnx_program, graph) if run_file else contextlib.nullcontext("") as path:
            tally = Tally(checker, run_file and RealRunner(run_file, path, graph))
            for case in cases:
                how = "in float32" if is_file else "in eager, in high precision"
                steps.step(f"Running {case.name} {how} and with true half rounding")
                if crash := tally.add(case):
                    return _rejected(crash, graph, target)
    if not tally.worst:
        raise InputError("verify got no samples. Give at least one, or a fresh iterator.")
    if tally.failed:
        steps.step("Finding the cause, and trying remedies")
    verdict = _verdict([Findings(tally.checker, result) for result in tally.worst], casts, target)
    names = [str(value.name) for value in graph.graph.outputs]
    uncompared = tuple(name for index, name in enumerate(names) if index not in tally.compared)
    if proves_nothing := verdict.ok and not tally.compared:
        verdict = dataclasses.replace(verdict, ok=False, remedy=_OTHER_SAMPLES)
    return dataclasses.replace(
        verdict,
        uncompared=uncompared,
        proves_nothing=proves_nothing,
        samples=tally.count,
        failed_samples=tally.failed,
        runner=name_of_runner(run_file),
        runner_on_cpu=ops_left_to_the_cpu(run_file),
        not_simulated=tally.not_simulated,
        unsimulated_target=None if target else _target_that_rounds_more(graph),
        reference="file" if is_file else "eager",
        random_inputs=is_file and are_random(samples_of_a_file),
        missing_metric=recorded.metric if recorded and metric is None else None,
    )


def _is_same(first: object, second: object) -> bool:
    return first is second or (isinstance(first, str | os.PathLike) and first == second)


def _typing_custom_results(
    cases: Iterator[Reference], graph: ir.Model, source: ExportedProgram | None
) -> Iterator[Reference]:
    for case in cases:
        if has_untyped_results(graph):
            inputs = fed_inputs(graph)
            type_custom_results(graph, checked_feeds(inputs, case.feeds(inputs, source)))
        yield case


@graph_work()
def _comparable(graph: ir.Model) -> ir.Model:
    """Copies the graph with the reference's random numbers, and with modules from its names."""
    graph = graph.clone()
    InlineFunctions()(graph)
    note_names(graph)
    if fixed_draws(graph):
        SettleDtypes()(graph)
        fix_draws(graph)
        MakeNamesUnique()(graph)
    return graph


def _target_that_rounds_more(graph: ir.Model) -> str | None:
    """Returns the graph's own target, if that accumulates some of its sums in half."""
    if (name := graph.metadata_props.get(TARGET_KEY)) not in TARGETS:
        return None
    backend = backend_for(Target(name), opset_of(graph))
    return name if any(map(backend.terms_per_rounding, graph.graph.all_nodes())) else None


def _check_arguments(model: Any, tolerance: float | None, runner: Any) -> None:
    if not isinstance(model, torch.nn.Module | ExportedProgram) and not is_a_model(model):
        raise TypeError(
            "verify takes an nn.Module or an ExportedProgram first, or an ONNX model or its path, "
            f"not {type(model).__name__}."
        )
    if tolerance is not None and not tolerance >= 0:
        raise InputError(f"tolerance must be a relative error of 0 or more, not {tolerance!r}.")
    check_runner(runner)


def _given_samples(model: Any, args: Any, kwargs: Any, samples: Any) -> Iterator[tuple[str, Any]]:
    if samples is not None:
        return numbered(samples)
    if args is None and kwargs is None:
        if not isinstance(model, ExportedProgram) or model.example_inputs is None:
            raise InputError(
                "verify has no inputs to run. Pass args (--inputs on the command line)."
            )
        args, kwargs = model.example_inputs
    if isinstance(args, Mapping) and not kwargs:
        return numbered([args])
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    return numbered([Call(args, dict(kwargs or {}))])


def _rejected(rejection: Rejection, graph: ir.Model, target: Target | None) -> Verdict:
    remedy = remedy_for_rejection(rejection, graph, target)
    found = dataclasses.replace(describe_rejection(rejection), remedy=remedy.text)
    outputs = tuple(Output(str(v.name), False, math.inf, 0.0, 0.0) for v in graph.graph.outputs)
    casts = Explanation((), {}) if rejection.kind == "invalid" else explain_model(graph, None)
    return Verdict(False, True, found, outputs, (), casts, remedy)


def _verdict(findings: Sequence[Findings], casts: Explanation, target: Target | None) -> Verdict:
    found, result = findings[0], findings[0].result
    remedy = None if result.ok else find_remedy(findings, casts, target)
    first = found.first if remedy else None
    sites = {(s.node, s.module): s for each in reversed(findings) for s in each.overflows}
    floats = (t for t in tensors_in(result.baseline.eager) if t.dtype in FLOATS)
    is_finite = not any((t.isnan() | t.isposinf()).any() for t in floats)
    half = found.checker.half_in_place_of_float32(result.case)
    names = [name_of_leaf(path) for path in result.baseline.paths]
    given = (i for i, value in enumerate(result.baseline.eager) if value is not None)
    return Verdict(
        result.ok,
        is_finite and not any(math.isinf(output.eager_error) for output in result.outputs),
        dataclasses.replace(first, remedy=str(remedy)) if first else None,
        tuple(result.outputs),
        tuple(found.layers),
        casts,
        remedy,
        overflows=tuple(sites.values()),
        eager_break=found.eager_break,
        random_ops=tuple(dict.fromkeys(map(str, result.baseline.random))),
        runner_failure=result.runner_failure,
        in_place_of_float32=dtype_name(half) if half else None,
        worst_sample=result.case.number,
        left_out=tuple(names[i] for i in given if i not in result.positions),
        uncaptured=tuple(names[i] for i in sorted(result.baseline.uncaptured)),
    )

"""One function for each command. Each returns the exit code."""

import contextlib
import functools
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.onnx import ONNXProgram

from ..api.export import default_target_of, export, legalize
from ..atomic import data_paths
from ..backend_names import DEFAULT_TARGET, target_of_runner
from ..compat.operators import OpOverload, OpOverloadPacket
from ..errors import InputError
from ..formats.plan import PrecisionPlan
from ..onnx.files.load import as_model
from ..precision.lower_precision import lower_precision
from ..reports.base import Report, wrapped
from ..reports.explanation import explain
from ..reports.progress import Progress
from ..rules.opmath import Opmath
from ..samples.arrays import RandomSamples
from ..samples.files import sample_paths
from ..targets.target import Target, as_target
from ..verification.verify import verify
from .files import (
    check_destinations,
    data_files,
    is_archive,
    load_inputs,
    load_program,
)


def run_export(options: Namespace) -> int:
    check_destinations(
        [options.output, *data_paths(options.output), options.html, options.save_plan],
        [options.program, options.plan, *_sample_files(options)],
    )
    opmath, program = _opmath(options), load_program(options.program)
    base = options.target or target_of_runner(options.runner) or default_target_of(program)
    target = as_target(Target(base, allow_narrowing=options.allow_narrowing))
    program = _lowered(program, options, target)
    progress = Progress(True)
    progress.step("Exporting")
    onnx_program = export(
        program,
        opmath=opmath,
        target=target,
        opset_version=options.opset,
        output_names=options.output_names,
        readable_names=options.readable_names,
        fuse=options.fuse,
    )
    progress.step("Saving")
    return _write(onnx_program, options, options.external_data)


def run_lower(options: Namespace) -> int:
    model = as_model(options.onnx, "lower")
    check_destinations(
        [options.output, *data_paths(options.output), options.html, options.save_plan],
        [options.onnx, options.plan, *_sample_files(options), *data_files(model)],
    )
    base = options.target or target_of_runner(options.runner) or DEFAULT_TARGET
    dtype = options.dtype or (PrecisionPlan.load(options.plan).dtype if options.plan else "float16")
    lowered = lower_precision(
        model,
        torch.bfloat16 if dtype == "bfloat16" else torch.float16,
        _arrays_or_random(options.samples, options),
        keep_float32=Opmath([*map(_op_of_a_file, options.keep_op)], options.keep_module),
        target=Target(base, allow_narrowing=options.allow_narrowing),
        custom_ops=options.custom_ops,
        **_lowering_arguments(options),
    )
    return _write(lowered, options, options.external_data or bool(data_files(model)))


def _sample_files(options: Namespace) -> list[Path]:
    inputs = getattr(options, "inputs", None)
    return list(sample_paths([inputs] if inputs else options.samples or ()))


def _arrays_or_random(paths: list[Path] | None, options: Namespace) -> Any:
    return paths or RandomSamples(dict(options.axis))


def _lowering_arguments(options: Namespace) -> dict[str, Any]:
    """Returns the arguments of `lower_precision` that a program and a file share."""
    names = "tolerance", "rescale", "runner", "plan", "metric", "weights_only"
    lower_io = options.lower_io or options.lower_io_name or options.lower_io
    others = {"lower_io": lower_io, "opset_version": options.opset, "fuse": bool(options.fuse)}
    return {name: getattr(options, name) for name in names} | others


def run_legalize(options: Namespace) -> int:
    model = as_model(options.onnx, "legalize")
    check_destinations(
        [options.output, *data_paths(options.output), options.html],
        [options.onnx, *data_files(model)],
    )
    target = Target(options.target or DEFAULT_TARGET, allow_narrowing=options.allow_narrowing)
    is_external = options.external_data or bool(data_files(model))
    return _write(legalize(model, target), options, is_external)


def _write(onnx_program: ONNXProgram, options: Namespace, external_data: bool) -> int:
    report = explain(onnx_program)
    onnx_program.save(options.output, external_data=external_data)
    if options.html:
        report.to_html(options.html)
    if getattr(options, "save_plan", None) and report.plan:
        report.plan.save(options.save_plan)
    wrote = f"Wrote {options.output}: {report.totals}"
    print(_as_json(report, options) or "\n".join([*wrapped(report.lowering_summary), wrote]))
    return 0


def run_explain(options: Namespace) -> int:
    is_program = is_archive(options.file)
    program = load_program(options.file) if is_program else as_model(options.file, "explain")
    check_destinations([options.html], [options.file, *data_files(program)])
    report = explain(program)
    _show(report, options)
    forbidden = [
        f"{count} {why}" for why, count in report.by_reason.items() if why in options.fail_on
    ]
    if forbidden:
        print(f"torch-dtype-passes: forbidden casts: {', '.join(forbidden)}", file=sys.stderr)
    return 1 if forbidden else 0


def run_verify(options: Namespace) -> int:
    paths, judged = _sample_files(options), options.onnx or options.program
    reference: Any
    if is_archive(options.program) or options.program.suffix == ".pt2":
        if options.onnx is None or options.axis:
            raise InputError("Give the .onnx file after the .pt2 file, and no --axis with them.")
        reference = load_program(options.program)
        samples = (load_inputs(path, reference) for path in paths) if paths else None
    else:
        reference, samples = as_model(options.program, "verify"), _arrays_or_random(paths, options)
    is_alone = judged == options.program and not isinstance(reference, ExportedProgram)
    model = reference if is_alone else as_model(judged, "verify")
    read = [options.program, judged, *paths, *data_files(reference), *data_files(model)]
    check_destinations([options.html], read)
    verdict = verify(
        reference,
        judged if options.runner else model,  # A runner opens the file itself.
        samples=samples,
        tolerance=options.tolerance,
        metric=options.metric,
        target=options.target,
        runner=options.runner,
        custom_ops=options.custom_ops,
        progress=True,
    )
    _show(verdict, options)
    return 0 if verdict.ok else 1


def _show(report: Report, options: Namespace) -> None:
    if options.html:
        report.to_html(options.html)
    print(_as_json(report, options) or report)


def _as_json(report: Report, options: Namespace) -> str | None:
    return report.to_json(summary=options.summary) if options.json or options.summary else None


def _op(name: str) -> OpOverload | OpOverloadPacket:
    path = name.removeprefix("torch.ops.").split(".")
    with contextlib.suppress(AttributeError):
        op = functools.reduce(getattr, path if len(path) > 1 else ["aten", *path], torch.ops)
        if isinstance(op, OpOverload | OpOverloadPacket):
            return op
    raise InputError(f"There is no op {name!r}. Give a name such as aten.tanh.")


def _op_of_a_file(name: str) -> Any:
    return name if name.isidentifier() and name[0].isupper() else _op(name)


def _opmath(options: Namespace) -> bool | Opmath:
    if options.opmath:
        return True
    return Opmath(
        [*map(_op, options.opmath_op)], options.opmath_module, safety=not options.no_safety
    )


def _lowered(program: ExportedProgram, options: Namespace, target: Target) -> ExportedProgram:
    if not options.lower_precision:
        flags = """samples tolerance keep_op keep_module lower_io lower_io_name rescale runner
        metric plan save_plan weights_only""".split()
        if given := [f"--{flag.replace('_', '-')}" for flag in flags if getattr(options, flag)]:
            raise InputError(f"{' and '.join(given)} would need --lower-precision. Add that.")
        return program
    loaded = (load_inputs(path, program) for path in _sample_files(options))
    calls = loaded if options.samples else filter(None, [program.example_inputs])
    return lower_precision(
        program,
        getattr(torch, options.lower_precision),
        calls,
        keep_float32=Opmath([*map(_op, options.keep_op)], options.keep_module),
        target=target,
        **_lowering_arguments(options),
    )

"""One function for each command. Each returns the exit code."""

import functools
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ..atomic import require_writable
from ..backends.target import Target, as_target
from ..exporter import exporting
from ..exporter.saving import save
from ..precision import lowering
from ..reports import explanation
from ..reports.base import Report
from ..reports.progress import Progress
from ..rules.opmath import Opmath
from ..verification import verifying
from .files import is_archive, load_inputs, load_program


def export(options: Namespace) -> int:
    _check_destinations([options.output, options.html], [options.program, *(options.samples or ())])
    target = as_target(Target(options.target, allow_narrowing=options.allow_narrowing))
    opmath = _opmath(options)
    program = _lowered(load_program(options.program), options)
    steps = Progress(True)
    steps.step("Exporting")
    onnx_program = exporting.export(
        program, opmath=opmath, target=target, opset_version=options.opset
    )
    report = explanation.explain(onnx_program)
    if options.html:
        report.to_html(options.html)
    steps.step("Saving")
    save(onnx_program, options.output, external_data=options.external_data)
    totals = ", ".join(f"{count} {reason}" for reason, count in report.by_reason.items())
    summary = f"Wrote {options.output}: {report.headline}" + f" ({totals})" * bool(totals)
    print(report.to_json() if options.json else summary)
    return 0


def explain(options: Namespace) -> int:
    _check_destinations([options.html], [options.file])
    _show(
        explanation.explain(
            load_program(options.file) if is_archive(options.file) else options.file
        ),
        options,
    )
    return 0


def verify(options: Namespace) -> int:
    _check_destinations([options.html], [options.program, options.onnx, options.inputs])
    program = load_program(options.program)
    args, kwargs = load_inputs(options.inputs, program) if options.inputs else (None, None)
    verdict = verifying.verify(
        program, options.onnx, args, kwargs, tolerance=options.tolerance, progress=True
    )
    _show(verdict, options)
    return 0 if verdict.ok else 1


def _show(report: Report, options: Namespace) -> None:
    if options.html:
        report.to_html(options.html)
    print(report.to_json() if options.json else report)


def _check_destinations(destinations: list[Path | None], sources: list[Path | None]) -> None:
    taken = {path.resolve() for path in sources if path}
    for path in filter(None, destinations):
        require_writable(path)
        if path.resolve() in taken:
            raise ValueError(
                f"Writing {path} would overwrite another file of this command. Choose another name."
            )
        taken.add(path.resolve())


def _ops(names: list[str]) -> list[Any]:
    ops = []
    for name in names:
        path = name.removeprefix("torch.ops.").split(".")
        try:
            ops.append(
                functools.reduce(getattr, path if len(path) > 1 else ["aten", *path], torch.ops)
            )
        except AttributeError:
            raise ValueError(f"There is no op {name!r}. Give a name such as aten.tanh.") from None
    return ops


def _opmath(options: Namespace) -> bool | Opmath:
    if options.opmath:
        return True
    return Opmath(_ops(options.opmath_op), options.opmath_module, safety=not options.no_safety)


def _lowered(program: ExportedProgram, options: Namespace) -> ExportedProgram:
    if not options.lower_precision:
        if (
            options.samples
            or options.tolerance
            or options.keep_op
            or options.keep_module
            or options.lower_io
        ):
            raise ValueError(
                "--samples, --tolerance, --keep-* and --lower-io need --lower-precision."
            )
        return program
    calls = [load_inputs(path, program) for path in options.samples or ()]
    calls = calls or list(filter(None, [program.example_inputs]))
    return lowering.lower_precision(
        program,
        getattr(torch, options.lower_precision),
        [(args, kwargs) if kwargs else args for args, kwargs in calls],
        1e-2 if options.tolerance is None else options.tolerance,
        keep_float32=Opmath(_ops(options.keep_op), options.keep_module),
        lower_io=options.lower_io,
    )

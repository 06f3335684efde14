"""`verify`: an ONNX graph under true half rounding, against eager."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ..backends.strict_runner import Probe, StrictRunner
from ..compat.onnx_exporter import capture
from ..compat.tracing_lock import graph_work
from ..errors import InputError
from ..fx.execution import checked_inputs, tensors_in
from ..onnx.loading import AnyModel, as_model, require_weights
from ..onnx.metadata import origin_of
from ..reports.explanation import Explanation, explain_model
from ..reports.progress import Progress
from ..reports.verdict import Divergence, Layer, Output, Verdict
from ..rules.lattice import FLOATS, HALVES, name_of
from .baseline import Baseline, run_baseline, run_module
from .divergence import ERROR_FACTOR, Comparison, compare, compare_with_eager, locate
from .sketches import Sketch, sketch


def verify(
    model: torch.nn.Module | ExportedProgram,
    onnx_program: AnyModel,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    progress: bool = False,
) -> Verdict:
    """Runs an ONNX graph with true half rounding after every op, and compares it with eager.

    Args:
        model: The module or ExportedProgram that the graph was exported from.
        onnx_program: An ONNXProgram or an ONNX file, from any exporter.
        args: The inputs. For an ExportedProgram they default to its example inputs.
        kwargs: The keyword inputs.
        tolerance: The largest relative L2 error against a high-precision reference. By default it
            is three times eager's own error, plus one rounding.
        progress: Whether to print each step on stderr.
    """
    if tolerance is not None and not tolerance >= 0:
        raise InputError(f"tolerance must be a relative error of 0 or more, not {tolerance!r}.")
    args, kwargs = _the_call(model, args, kwargs)
    onnx_model = as_model(onnx_program, "verify")
    require_weights(onnx_model)
    with graph_work():
        exported = (
            model
            if isinstance(model, ExportedProgram)
            else capture(model, args, kwargs, None, False)
        )
    inputs = checked_inputs(exported, args, kwargs, "The inputs")
    runner = StrictRunner(onnx_model)
    source = getattr(onnx_program, "exported_program", None)
    feeds = _feeds(runner, exported, inputs, source, args, kwargs)
    runner.check_inputs(feeds)

    steps = Progress(progress)
    steps.step("Running eager, and a high-precision reference")
    baseline = run_baseline(exported, inputs)
    if not isinstance(model, ExportedProgram):
        own = run_module(model, args, kwargs)
        if len(own) == len(baseline.eager):
            baseline = dataclasses.replace(baseline, eager=own)

    steps.step("Running the ONNX graph with true half rounding")
    seen: dict[Probe, Sketch] = {}
    results = runner.watch(
        feeds, lambda probe, value: seen.__setitem__(probe, sketch(value, probe.dtype))
    )
    sketches = {probe: seen[probe] for probe in runner.probes if probe in seen}
    names = [str(value.name) for value in onnx_model.graph.outputs]
    outputs = _judge_outputs(names, results, baseline, tolerance)
    comparisons = compare_with_eager(sketches, baseline, tolerance)
    explanation = explain_model(onnx_model, source)
    return _verdict(outputs, runner.output_probes, sketches, comparisons, baseline, explanation)


def _the_call(model: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise TypeError(
            f"verify takes an nn.Module or an ExportedProgram first, not {type(model).__name__}."
        )
    if args is None and kwargs is None:
        if not isinstance(model, ExportedProgram) or model.example_inputs is None:
            raise InputError(
                "verify has no inputs to run. Pass args (--inputs on the command line)."
            )
        args, kwargs = model.example_inputs
    return (args,) if isinstance(args, torch.Tensor) else tuple(args or ()), dict(kwargs or {})


def _feeds(
    runner: StrictRunner,
    exported: ExportedProgram,
    inputs: list[Any],
    source: ExportedProgram | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> list[Any]:
    """The user's inputs in the ONNX graph's order, which follows the kwargs that it was given."""
    if source is not None and list(kwargs) != list((source.example_inputs or ((), kwargs))[1]):
        exported, inputs = source, checked_inputs(source, args, kwargs, "The inputs")
    specs = zip(exported.graph_signature.input_specs, inputs, strict=True)
    given = {spec.arg.name: value for spec, value in specs if spec.kind == InputKind.USER_INPUT}
    names = [str(value.name) for value in runner.inputs]
    if kwargs and all(name in given for name in names):
        return [given[name] for name in names]
    return _as_in_onnx(list(given.values()), len(names))


def _as_in_onnx(values: list[Any], count: int) -> list[Any]:
    """ONNX leaves out None, and the numbers that export took for constants."""
    numbers = [value for value in values if isinstance(value, torch.Tensor | int | float)]
    return numbers if len(numbers) == count else tensors_in(values)


def _judge_outputs(
    names: list[str], results: list[torch.Tensor], baseline: Baseline, tolerance: float | None
) -> list[Output]:
    eagers, references = (
        _as_in_onnx(run, len(results)) for run in (baseline.eager, baseline.reference)
    )
    if len(eagers) != len(results):
        raise InputError(
            f"The model returns {len(eagers)} tensors and the ONNX graph {len(results)}. "
            "Give the graph that was exported from this model."
        )
    outputs = []
    for name, got, *wanted in zip(names, results, eagers, references, strict=True):
        eager, reference = (_real(value, got) for value in wanted)
        reference = reference if reference.shape == eager.shape else eager
        if got.dtype != eager.dtype or got.shape != eager.shape:
            mismatch = f"is {_describe(got)}, but eager returns {_describe(eager)}"
            outputs.append(Output(name, False, math.inf, 0.0, tolerance or 0.0, mismatch))
            continue
        if got.dtype in FLOATS:
            found = compare(got, eager, reference, baseline.narrowest, tolerance)
        else:  # Rounding may tip an argmax or a comparison, as it does in eager.
            reference = reference.to(eager.dtype)
            own, wrong = _share(eager != reference), _share((got != reference) & (got != eager))
            found = Comparison(wrong, own, ERROR_FACTOR * own if tolerance is None else tolerance)
        outputs.append(Output(name, found.ok, found.error, found.eager_error, found.limit))
    return outputs


def _real(value: Any, like: torch.Tensor) -> torch.Tensor:
    tensor = (
        value.cpu() if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=like.dtype)
    )
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _describe(tensor: torch.Tensor) -> str:
    return f"{name_of(tensor.dtype)}{list(tensor.shape)}"


def _share(mask: torch.Tensor) -> float:
    return mask.sum().item() / max(mask.numel(), 1)


def _verdict(
    outputs: list[Output],
    output_probes: Sequence[Probe | None],
    sketches: Mapping[Probe, Sketch],
    comparisons: Mapping[Probe, Comparison],
    baseline: Baseline,
    explanation: Explanation,
) -> Verdict:
    eager_overflows = any(math.isinf(output.eager_error) for output in outputs)
    floats = (t for t in tensors_in(baseline.eager) if t.dtype in FLOATS)
    eager_is_finite = not eager_overflows and not any(
        (t.isnan() | t.isposinf()).any() for t in floats
    )
    failing = {
        p: o for p, o in zip(output_probes, outputs, strict=True) if p is not None and not o.ok
    }
    found = next(
        ((probe, "mismatch") for probe, output in failing.items() if output.mismatch), None
    )
    if failing and found is None:
        found = locate(failing, sketches, comparisons, max(o.error for o in failing.values()))

    divergence = None
    if found is not None:
        probe, kind = found
        origin, values = origin_of(probe.node), sketches[probe]
        divergence = Divergence(
            kind,
            origin.op,
            probe.node.op_type,
            origin.module,
            origin.source,
            name_of(probe.dtype),
            (values.low, values.high),
            _remedy(probe, kind, origin.module, eager_overflows, explanation),
        )
    layers = [
        _layer(probe, values, comparisons.get(probe), found is not None and probe is found[0])
        for probe, values in sketches.items()
        if probe.dtype in FLOATS
    ]
    ok = all(output.ok for output in outputs)
    return Verdict(ok, eager_is_finite, divergence, tuple(outputs), tuple(layers), explanation)


def _remedy(probe: Probe, kind: str, module: str, eager_overflows: bool, casts: Explanation) -> str:
    selector = f"Opmath(modules=[{module!r}])"
    if kind != "mismatch" and "precision" in casts.by_reason:
        return (
            f"keep_float32={selector}"
            if module
            else "Give lower_precision these inputs as a sample."
        )
    if eager_overflows:
        return (
            "Keep this module in float32, or start from the float32 model and use lower_precision."
        )
    if kind == "mismatch" or probe.dtype not in HALVES:
        return "Export this same model, with these weights, through torch_dtype_passes.export."
    return f"opmath={selector}" if module else "opmath=True"


def _layer(probe: Probe, values: Sketch, comparison: Comparison | None, is_first: bool) -> Layer:
    origin = origin_of(probe.node)
    error, own = (comparison.error, comparison.eager_error) if comparison else (None, None)
    return Layer(
        origin.op,
        origin.module,
        name_of(probe.dtype),
        values.smallest,
        values.largest,
        values.is_finite,
        error,
        own,
        is_first,
    )

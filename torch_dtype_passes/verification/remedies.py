"""What to do about a failing graph. An option is offered only after it was tried, and cured it."""

import dataclasses
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from ..comparison.checker import Checker
from ..comparison.file import ModelCase
from ..comparison.program.cases import Case
from ..compat.tracing_lock import graph_work
from ..errors import DtypeError
from ..exporter.exporter import Exporter
from ..exporter.pipeline import legalized_copy
from ..formats.keys import TARGET_KEY
from ..onnx.files.clamped_weights import clamped_weights, describe_clamping
from ..onnx.files.float32_form import has_halves
from ..onnx.graph.metadata import every_node, has_eager_source, onnx_origin
from ..onnx.graph.nodes import opset_of
from ..onnx.legalization.widening import is_quantized
from ..onnx.passes.check_validity import find_invalid
from ..onnx.passes.settle_dtypes import FOR_MIXED_HALVES
from ..origin import is_in_modules
from ..reports.explanation import Explanation
from ..reports.verdict import Remedy
from ..rules.opmath import Opmath
from ..runtime.rejection import Rejection
from ..targets.portable.fusion_guards import lacks_a_guard
from ..targets.target import Target, backend_for
from .findings import Findings

_ROUNDS = 4  # An underflow or a drift can hide the next one.
_LOWER = Remedy("Opmath cannot cure this: use lower_precision, with these inputs as samples.")
_UNCAPTURED = Remedy(
    "Make the module compute the same while it is exported. Look for a branch on is_exporting() "
    "or is_in_onnx_export(), and for state or random numbers that it keeps outside tensors."
)
_OTHER_FILE = Remedy(
    "Rounding is not the cause. Check that the two files are of one model, with the same weights."
)
_REPORT = "please report it as a bug"


def remedy_for_rejection(rejection: Rejection, model: ir.Model, target: Target | None) -> Remedy:
    if rejection.remedy:
        return Remedy(rejection.remedy)
    if rejection.kind == "unloadable":
        assert target is not None
        return _name_the_target(target)
    if rejection.kind == "crash":
        return Remedy("Check that dynamic_shapes covers these inputs, and export the model again.")
    if TARGET_KEY in model.metadata_props:
        return Remedy("The graph was valid when it was exported. Leave out what changed it since.")
    is_converted = has_halves(model) and not has_eager_source(model)
    if is_converted and find_invalid(model, types=False) is None:
        return Remedy(f"{FOR_MIXED_HALVES}.")
    return Remedy("Export the model through torch_dtype_passes.export.")


def find_remedy(failures: Sequence[Findings], casts: Explanation, target: Target | None) -> Remedy:
    """Returns one remedy for all the failing samples, of which the first is the worst."""
    worst, first = failures[0], failures[0].first
    checker = worst.checker
    pairs = zip(worst.result.positions, worst.result.outputs, strict=False)
    uncaptured = worst.result.baseline.uncaptured
    if any(position in uncaptured and (checker.metric or o.is_off) for position, o in pairs):
        return _UNCAPTURED
    if any(output.eager_is_broken for output in worst.result.outputs) and not checker.is_lowered:
        return _for_a_broken_model(worst)
    is_file = not isinstance(worst.result.case, Case)
    if checker.only_runner:
        return Remedy(
            "No op can be blamed, since only the runner could run the graph. Try opmath=True, or "
            "lower_precision with this runner."
        )
    if not worst.graph_is_off and (remedy := _for_a_missing_guard(checker.model, target)):
        return remedy
    if not worst.graph_is_off:
        return Remedy(
            "The graph is right as ONNX defines it, and the backend departs from that. Check "
            "its precision settings, or describe what it lacks in a Target."
        )
    if remedy := _for_lossy_weights(worst):
        return remedy
    if target and (remedy := _by_legalizing(failures, target)):
        return remedy
    if first is None or first.kind == "mismatch":
        return _OTHER_FILE if is_file else _for_another_function(checker.model)
    if first.kind == "drift" and not (worst.rounding_is_the_cause or _fails_by_request(worst)):
        return _OTHER_FILE if is_file else _for_another_function(checker.model)
    if checker.is_lowered:
        return _for_a_lowered_graph(failures, casts)
    if is_file:
        return _for_a_half_file(worst, target)
    if remedy := _by_exporting_again(failures, casts, target):
        return remedy
    if target and checker.backend and checker.backend.half_sums:
        return Remedy(f"{_LOWER.text[:-1]} and target={target.base!r}.")
    return _LOWER


def _for_lossy_weights(found: Findings) -> Remedy | None:
    """Names quantization or clamping, if only one side has it and rounding explains nothing."""
    model, case = found.checker.model, found.result.case
    if found.first is None or found.first.kind == "mismatch" or found.rounding_is_the_cause:
        return None
    own = case.reference.model if isinstance(case, ModelCase) else None
    ours, theirs = (sum(map(is_quantized, every_node(m))) if m else 0 for m in (model, own))
    if ours != theirs:
        return Remedy(
            f"Quantization is the difference: the {'graph' if ours > theirs else 'reference'} has "
            f"{abs(ours - theirs)} quantized ops that the other lacks. Give a tolerance that "
            "allows for it, or leave the first op that is off out of the quantization."
        )
    if not case.has_half and (clamped := clamped_weights(model)):
        return Remedy(f"{describe_clamping(clamped)}. Make the half file with lower_precision.")
    return None


def _for_a_half_file(found: Findings, target: Target | None) -> Remedy:
    case = found.result.case
    what = "Repair the file" if case.has_half else "Make the half file from the float32 one"
    flags = f" --target {target.base}" if target else ""
    return Remedy(
        f"{what} with lower_precision, or from the shell: "
        f"torch-dtype-passes lower FILE -o NEW.onnx{flags} --samples INPUTS.npz"
    )


def _name_the_target(target: Target) -> Remedy:
    argument = f"target={target.base!r}" if target == Target(target.base) else "this Target"
    return Remedy(f"Pass {argument} to export or legalize.")


def _for_a_missing_guard(model: ir.Model, target: Target | None) -> Remedy | None:
    if target is None or not target.base.startswith("onnxruntime") or not lacks_a_guard(model):
        return None
    return Remedy(f"It has ops that onnxruntime can fuse wrongly. {_name_the_target(target)}")


def _by_legalizing(failures: Sequence[Findings], target: Target) -> Remedy | None:
    """Tries `legalize`, for a graph that meets a fault of a target it was not written for."""
    old = failures[0].checker
    if target.base in ("onnx", old.model.metadata_props.get(TARGET_KEY)):
        return None
    try:
        with graph_work():
            checker = dataclasses.replace(old, model=legalized_copy(old.model, old.source, target))
        is_cured = all(checker.check(found.result.case).ok for found in failures)
    except DtypeError:
        return None
    return _name_the_target(target) if is_cured else None


def _fails_by_request(found: Findings) -> bool:
    """Whether it fails only the user's own tolerance, and would pass the default limit."""
    if found.checker.tolerance is None and found.checker.metric is None:
        return False
    checker = dataclasses.replace(found.checker, tolerance=None, metric=None, is_lowered=True)
    return checker.check(found.result.case).ok


def _for_a_broken_model(found: Findings) -> Remedy:
    is_wide = found.eager_break and found.eager_break.dtype in ("float32", "float64")
    if is_wide and not any(layer.dtype.endswith("16") for layer in found.layers):
        return Remedy(
            "Rewrite that op in a form that keeps its digits: rounding ruins it in eager too."
        )
    return _LOWER


def _for_another_function(model: ir.Model) -> Remedy:
    advice = "Rounding is not the cause. Check that the graph is of this model, with these weights"
    if TARGET_KEY in model.metadata_props:
        return Remedy(f"{advice}, and unchanged since its export. If it is, {_REPORT}.")
    return Remedy(f"{advice}. If it is, export it through torch_dtype_passes.export.")


def _for_a_lowered_graph(failures: Sequence[Findings], casts: Explanation) -> Remedy:
    pinned = [m for m, why in casts.kept_float32.items() if any("keep_float32" in w for w in why)]
    sites = _modules_of(failures)
    if sites and "" not in sites:
        modules = _outermost([*pinned, *sites])
        checker = dataclasses.replace(
            failures[0].checker,
            rounds=lambda node: not is_in_modules(onnx_origin(node).module, modules),
        )
        if not set(sites) <= set(pinned) and all(checker.check(f.result.case).ok for f in failures):
            return Remedy(
                f"keep_float32=Opmath(modules={modules})", keep_float32=Opmath(modules=modules)
            )
    tolerance = failures[0].checker.tolerance
    terms = "" if tolerance is None else f", and tolerance={tolerance:g}"
    return Remedy(f"Run lower_precision again, with these inputs among its samples{terms}.")


def _by_exporting_again(
    failures: Sequence[Findings], casts: Explanation, target: Target | None
) -> Remedy | None:
    made_for = failures[0].checker.model.metadata_props.get(TARGET_KEY)
    aim = target or Target(made_for or "onnx")
    is_new = made_for != aim.base
    # The new selection replaces the user's, so it must hold what that one widened.
    modules = [cast.module for cast in casts if cast.reason == "opmath"]
    if is_new and not modules and _failures_of_export(failures, False, aim) == []:
        with_target = f", with target={aim.base!r}" if aim.base != "onnx" else ""
        how = "again" if made_for else "through torch_dtype_passes.export"
        return Remedy(f"Export the model {how}{with_target}.")

    remaining: Sequence[Findings] | None = failures
    for attempt in range(_ROUNDS):
        more = _outermost([*modules, *_modules_of(remaining or ())])
        if not remaining or (attempt and more == modules):
            break
        modules = more
        opmath = True if "" in modules else Opmath(modules=modules)
        if (remaining := _failures_of_export(failures, opmath, aim)) == []:
            text = "opmath=True" if opmath is True else f"opmath=Opmath(modules={modules})"
            return Remedy(text + f", target={aim.base!r}" * (is_new and aim.base != "onnx"), opmath)
    return None


def _failures_of_export(
    failures: Sequence[Findings], opmath: bool | Opmath, target: Target
) -> list[Findings] | None:
    """Returns what still fails after an export with these options.

    None if there can be no such export.
    """
    old = failures[0].checker
    opset, checkers = max(opset_of(old.model), 18), dict[int, Checker]()
    remaining = []
    for case in (found.result.case for found in failures):
        assert isinstance(case, Case)
        try:
            if id(case.program) not in checkers:
                new = Exporter(target, opset, opmath)(case.program)
                backend = old.backend and backend_for(target, opset)
                checkers[id(case.program)] = dataclasses.replace(
                    old, model=new.model, source=new.exported_program, backend=backend
                )
            result = checkers[id(case.program)].check(case)
        except Exception:  # It needs rules or translations that only the user has.
            return None
        remaining += [] if result.ok else [Findings(checkers[id(case.program)], result)]
    return remaining


def _modules_of(failures: Iterable[Findings]) -> list[str]:
    sites = (site for found in failures for site in (found.first, *found.overflows) if site)
    return list(dict.fromkeys(site.module for site in sites))


def _outermost(modules: Sequence[str]) -> list[str]:
    unique = list(dict.fromkeys(modules))
    return [m for m in unique if not is_in_modules(m, [other for other in unique if other != m])]

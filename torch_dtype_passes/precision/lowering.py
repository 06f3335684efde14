"""`lower_precision`: the precision passes, composed."""

import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from ..backend_names import DEFAULT_TARGET, target_of_runner
from ..backends.target import Target
from ..compat.onnx_exporter import capture
from ..compat.operators import OpOverload
from ..compat.tracing_lock import graph_work
from ..compat.trees import tree_map
from ..errors import InputError
from ..exporter.programs_to_onnx import Exporter
from ..fx.autocast import note_current_state
from ..fx.nodes import all_nodes, dtype_of
from ..precision_plan import PrecisionPlan
from ..reports.progress import Progress
from ..rules.lattice import HALVES, name_of
from ..rules.opmath import Opmath, Selection
from ..rules.rule import Rule
from ..verification.measure import Metric
from ..verification.real_backend import RunFile, check_runner, started
from ..verification.samples import Call, numbered, read_sample
from .calibration import calibration_for
from .interface import Interface
from .options import Options
from .planning import lower_by_search
from .preparing import prepared, promotion_only, widened
from .reusing import lower_by_plan, require_same_model
from .workspace import Workspace


class _Default(float):
    """A number that the user did not give."""


_DEFAULT_TOLERANCE = _Default(1e-2)


def lower_precision(
    exported: ExportedProgram | torch.nn.Module,
    dtype: torch.dtype,
    samples: Iterable[Any],
    tolerance: float = _DEFAULT_TOLERANCE,
    *,
    metric: Metric | None = None,
    rescale: bool = False,
    keep_float32: Opmath | None = None,
    lower_io: bool | str | Iterable[str] = False,
    dynamic_shapes: Any = None,
    target: str | Target = DEFAULT_TARGET,
    opset_version: int | None = None,
    rules: Mapping[OpOverload, Rule] | None = None,
    decompositions: Mapping[OpOverload, Callable[..., Any]] | None = None,
    custom_translation_table: Mapping[Any, Callable[..., Any]] | None = None,
    progress: bool = True,
    plan: PrecisionPlan | str | os.PathLike[str] | None = None,
    runner: str | RunFile | None = None,
) -> ExportedProgram:
    """A new program that runs as much as it can in half, within a tolerance of float32.

    Args:
        exported: A module or a program, which is left untouched. If it is half or uses autocast,
            the reference is the same program in float32, and the interface keeps its dtypes.
        dtype: ``torch.float16`` or ``torch.bfloat16``.
        samples: Realistic inputs, each a tensor, a tuple of arguments, a mapping of their names
            or an ``(args, kwargs)`` pair. They are read once.
        tolerance: The largest error of any output, on any sample.
        metric: ``metric(got, want)`` gives the error, from two results shaped like the model's.
        rescale: Whether to scale regions that outgrow float16 by a power of two, which is exact.
        keep_float32: Selects ops and modules that must stay in float32.
        lower_io: The float inputs and outputs that become half: all, or names and patterns.
        dynamic_shapes: For a module, as in ``torch.export.export``.
        progress: Whether to print each step on stderr, once the run has taken two seconds.
        plan: ``explain(lowered).plan``, or the file that it was saved to. It is applied with no
            search and checked on the samples. Its tolerance and ``lower_io`` are the defaults.
        runner: A real backend, as in `verify`, on which the tolerance must be met too. If it is a
            target as well, it is the default ``target``.

    The other arguments are those of `export`, with which the result is checked.

    Raises:
        DtypeError: If the tolerance cannot be met, the plan no longer holds, or the model is not
            finite in float32.
    """
    _check_arguments(exported, dtype, tolerance, metric, dynamic_shapes)
    check_runner(runner)
    if target is DEFAULT_TARGET:
        target = target_of_runner(runner) or target
    ends = _as_choice(lower_io)
    if plan is not None:
        plan = _read_plan(plan, dtype)
        ends = ends or plan.lower_io
        if tolerance is _DEFAULT_TOLERANCE and (plan.metric is None) == (metric is None):
            tolerance = plan.tolerance
        elif tolerance is _DEFAULT_TOLERANCE:
            raise InputError(
                f"The plan's tolerance is in {plan.metric or 'the default error'}. Give the same "
                "metric=, or a tolerance of your own."
            )
    pins, policy = Selection(keep_float32 or False, "keep_float32"), promotion_only(rules)
    steps, given = Progress(progress, delay=2.0), numbered(samples)
    exporter = Exporter(
        target, opset_version, False, rules, decompositions, custom_translation_table
    )

    first = next(given, None)
    if first is None:
        raise InputError("lower_precision got no samples. Give at least one tuple of real inputs.")
    given = itertools.chain([first], given)
    with graph_work():
        if isinstance(exported, torch.nn.Module):
            call = read_sample(exported, first[1], first[0])
            exported = capture(exported, call.args, call.kwargs, dynamic_shapes, False)
            note_current_state(exported.graph_module)
        interface = Interface.of(exported, dtype, ends)
        program, is_repair = prepared(exported, policy, decompositions)
    del first
    if not any(dtype_of(node) == torch.float32 for node in all_nodes(program.graph_module)):
        raise InputError("The program has no float32 or half value, so nothing can be lowered.")

    with started(runner) as run_file, calibration_for(program, dtype, metric) as calibration:
        options = Options(
            dtype,
            float(tolerance),
            pins,
            ends,
            interface,
            is_repair,
            policy,
            exporter,
            steps,
            run_file,
        )
        space = Workspace(program, calibration, options)
        if plan is not None:
            require_same_model(space, plan)
        for what, sample in given:
            steps.step(f"Measuring value ranges on {what}")
            call = read_sample(exported, sample, what)
            space.add_sample(Call(*tree_map(widened, tuple(call))), what)
        return lower_by_search(space, rescale) if plan is None else lower_by_plan(space, plan)


def _as_choice(lower_io: bool | str | Iterable[str]) -> bool | tuple[str, ...]:
    if isinstance(lower_io, bool | int | None):
        return bool(lower_io)
    return (lower_io,) if isinstance(lower_io, str) else tuple(lower_io)


def _read_plan(plan: PrecisionPlan | str | os.PathLike[str], dtype: torch.dtype) -> PrecisionPlan:
    if not isinstance(plan, PrecisionPlan | str | os.PathLike):
        raise TypeError(f"plan= takes explain(lowered).plan or a file's path, not {plan!r:.60}.")
    plan = plan if isinstance(plan, PrecisionPlan) else PrecisionPlan.load(plan)
    if plan.dtype != name_of(dtype):
        raise InputError(
            f"The plan is for {plan.dtype}, not {name_of(dtype)}. Lower to that dtype, or make a "
            "new plan by lowering without plan=."
        )
    return plan


def _check_arguments(
    model: Any, dtype: torch.dtype, tolerance: float, metric: Any, dynamic_shapes: Any
) -> None:
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise TypeError(
            f"lower_precision takes an nn.Module or an ExportedProgram, not {type(model).__name__}."
        )
    if isinstance(model, ExportedProgram) and dynamic_shapes is not None:
        raise InputError("dynamic_shapes is for a module. A program has its shapes: leave it out.")
    if isinstance(model, torch.nn.Module) and model.training:
        warnings.warn("Lowering a model in training mode. Call model.eval() first.", stacklevel=3)
    if dtype not in HALVES:
        raise InputError(
            f"lower_precision lowers to torch.float16 or torch.bfloat16, not {dtype!r}."
        )
    if metric is not None and not callable(metric):
        raise TypeError(f"metric= takes a function of (got, want), not {metric!r}.")
    is_number = isinstance(tolerance, int | float) and 0 <= tolerance < math.inf
    if not is_number or (tolerance == 0 and metric is None):
        raise InputError(
            f"tolerance must be a relative error above 0, such as 1e-2, not {tolerance!r}."
        )

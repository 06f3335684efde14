"""From a module to a program that says at which sizes it holds."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from ...compat import onnx_exporter
from ...compat.programs import set_example_inputs, shape_env_of
from ...compat.size_assumptions import noting_size_assumptions
from ...decompositions.spatial.adaptive_pooling import adaptive_max_pool
from ...errors import DtypeError
from ...fx.program_draft import ProgramDraft
from ...fx.sizes.axes import Axes
from ...fx.sizes.guards import SizeRecord, record_of_capture
from ...fx.sizes.trials import Outcome, Trials, inputs_at
from ..state import recording_assigned_buffers, require_recorded_updates
from .adapters import PlainCaches, has_plain_caches
from .interception import original_methods
from .module_runs import run_module


def capture(
    module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any, verbose: bool = False
) -> tuple[torch.nn.Module, ExportedProgram]:
    """Returns the module that was captured, and its program.

    Only a capture shows a cache in a result.
    """
    if isinstance(shapes, torch.export.ShapesCollection):  # It goes by tensor identity.
        shapes = shapes.dynamic_shapes(module, args, kwargs)
    try:
        program = _captured(module, args, kwargs, shapes, verbose)
    except Exception as error:
        _explain_packed_sequences(error)
        if has_plain_caches(module) or "Cache" not in str(error):
            raise
    else:
        return module, _without_shortcuts_for_one(module, program, shapes)
    return capture(PlainCaches(module, {}), args, kwargs, shapes, verbose)


def _explain_packed_sequences(error: Exception) -> None:
    frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
    is_packed = (
        frame.f_code.co_name in ("pack_padded_sequence", "pad_packed_sequence")
        or any(isinstance(value, PackedSequence) for value in frame.f_locals.values())
        for frame, _ in frames
        if frame.f_globals.get("__name__") in ("torch.nn.utils.rnn", "torch.nn.modules.rnn")
    )
    if any(is_packed):
        raise DtypeError(
            f"torch {torch.__version__} cannot capture what pack_padded_sequence returns. For a "
            "layer of one direction, run it on the padded batch and take each sequence's outputs "
            "up to its length. Or leave out the packing, export with a dynamic length, and run "
            "one sequence at a time."
        ) from error


class _PoolingToDynamicSizes(TorchFunctionMode):
    """Keeps the sizes of adaptive max pooling dynamic.

    Its schema takes plain numbers, which would fix them.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.startswith("adaptive_max_pool") and len(args) == 2:
            x, rank = args[0], int(name.removeprefix("adaptive_max_pool")[0])
            given = args[1] if isinstance(args[1], Sequence) else [args[1]] * rank
            sizes = [x.shape[i - rank] if size is None else size for i, size in enumerate(given)]
            if "return_indices" in kwargs and any(type(size) is not int for size in sizes):
                results = adaptive_max_pool(x, sizes)
                return results if name.endswith("indices") else results[0]
        return func(*args, **kwargs)


def _captured(
    module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any, verbose: bool = False
) -> ExportedProgram:
    with (
        original_methods(),
        noting_size_assumptions(bool(shapes)) as noted,
        recording_assigned_buffers(module) as (assigned, writing_back),
    ):
        contexts = [writing_back, _PoolingToDynamicSizes()] if shapes else [writing_back]
        program = onnx_exporter.stock_capture(module, args, kwargs, shapes, verbose, contexts)
    require_recorded_updates(program, assigned)

    if axes := Axes(program):
        assumptions = noted.get(shape_env_of(program), ())  # Each attempt has its own environment.
        record_of_capture(program, axes, assumptions, _flat(module, program)).store_in(program)
    return program


def _flat(module: torch.nn.Module, program: ExportedProgram) -> Callable[[list[Any]], Any]:
    return lambda inputs: run_module(module, program.call_spec.in_spec.unflatten(inputs))


def _without_shortcuts_for_one(
    module: torch.nn.Module, program: ExportedProgram, shapes: Any
) -> ExportedProgram:
    """Captures again at size 2 if an example size is 0, or the trace needs one to be 1.

    That trace may hold at every size.
    """
    if not (record := SizeRecord.stored_in(program)):
        return program
    axes = Axes(program)
    grown = axes.at({symbol: max(size, 2) for symbol, size in axes.example.symbols.items()})
    if all(axes.example.values()) and all(
        condition.holds(grown) for condition in (*record.guards, *record.of_ops)
    ):
        return program
    try:
        args, kwargs = program.call_spec.in_spec.unflatten(inputs_at(program, axes, grown))
        other = _captured(module, args, kwargs, shapes)
    except Exception:  # The model may take that one size only.
        return program
    record, new_axes = SizeRecord.stored_in(other), Axes(other)
    if not record or new_axes.example != grown:
        return program
    trials = Trials(other, new_axes, ProgramDraft(other), _flat(module, other))
    is_stopped = not all(guard.holds(axes.example) for guard in record.guards)
    if is_stopped or trials.outcome(axes.example, new_axes.example) is Outcome.DIFFERENT:
        return program
    set_example_inputs(other, program.example_inputs)
    return other

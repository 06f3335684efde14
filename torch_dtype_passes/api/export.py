"""`export` and `legalize`: the stock exporter's steps, with our passes between them."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.onnx import ONNXProgram

from ..atomic import require_writable
from ..backend_names import DEFAULT_TARGET
from ..compat.operators import OpOverload
from ..compat.tracing_lock import graph_work
from ..errors import InputError, warn
from ..exporter.capture.adapters import as_module, for_caches, has_plain_caches, with_plain_caches
from ..exporter.capture.program import capture
from ..exporter.exporter import Exporter
from ..exporter.pipeline import legalized_copy
from ..exporter.records import lowering_record_of, record_example_sizes
from ..fusion.exports import fused_export
from ..fusion.fuse import require_fusing_target
from ..fx.autocast import note_current_state
from ..fx.nodes import require_distinct_inputs
from ..onnx.files.load import AnyModel, as_model
from ..onnx.files.save import AtomicProgram
from ..onnx.files.weights import require_weights
from ..onnx.graph.nodes import opset_of
from ..onnx.legalization.advice import log_long_half_sums
from ..onnx.passes.make_names_unique import MakeNamesUnique
from ..rules.opmath import Opmath
from ..rules.rule import Rule
from ..targets.target import Target, as_target, backend_for
from .diagnostics import Diagnostics
from .example_call import ExampleCall

# torch.onnx.export accepts these too, for the TorchScript exporter alone.
_LEGACY_OPTIONS = frozenset(
    """training operator_export_type do_constant_folding custom_opsets
    export_modules_as_functions autograd_inlining fallback legacy_export_kwargs""".split()
)


def export(
    model: torch.nn.Module | ExportedProgram | Callable[..., Any],
    args: Any = (),
    f: str | os.PathLike[str] | None = None,
    *,
    opmath: bool | Opmath = False,
    target: str | Target | None = None,
    rules: Mapping[OpOverload, Rule] | None = None,
    decompositions: Mapping[OpOverload, Callable[..., Any]] | None = None,
    readable_names: bool | None = None,
    fuse: bool | None = None,
    kwargs: dict[str, Any] | None = None,
    verbose: bool | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamo: bool = True,
    external_data: bool = True,
    dynamic_shapes: Any = None,
    custom_translation_table: Mapping[Any, Callable[..., Any]] | None = None,
    report: bool = False,
    optimize: bool = True,
    verify: bool = False,
    profile: bool = False,
    dump_exported_program: bool = False,
    artifacts_dir: str | os.PathLike[str] = ".",
    export_params: bool = True,
    keep_initializers_as_inputs: bool = False,
    dynamic_axes: Mapping[str, Any] | None = None,
    **legacy_options: Any,
) -> ONNXProgram:
    """Exports as ``torch.onnx.export`` does, with eager's dtypes and a reason on every cast.

    Args:
        opmath: Which half ops compute in float32: none, all, or those that an `Opmath` selects.
        target: The backend that must run the graph: ``"onnx"``, ``"onnxruntime-cpu"``,
            ``"onnxruntime-arm64"``, ``"onnxruntime-cuda"``, ``"onnxruntime-webgpu"``,
            ``"tensorrt"``, ``"tensorrt-rtx"`` or a `Target`. The default is ``"onnx"``, except for
            a program that was lowered for ARM64 or WebGPU, on a runner or with ``fuse``.
        rules: A `Rule` for each custom op that promotes.
        decompositions: A function for each custom op that should be replaced by other ops.
        readable_names: Whether inputs and outputs are named by their place in the call and the
            result, such as ``past_key_values.0.key`` and ``logits``. By default, only if the model
            takes or returns a KV cache.
        fuse: Whether to write onnxruntime's fused kernels, where the target has them and they keep
            the answer on the example. By default, only if the program was lowered with it.

    The other arguments are those of ``torch.onnx.export``. Progress is printed only if ``verbose``.

    Raises:
        DtypeError: If the graph cannot give eager's answer on the target.
    """
    model = as_module(model)
    _check_arguments(model, dynamo, legacy_options)
    if target is None:
        target = default_target_of(model) if isinstance(model, ExportedProgram) else DEFAULT_TARGET
    exporter = Exporter(
        target, opset_version, opmath, rules, decompositions, custom_translation_table
    )
    record = lowering_record_of(model) if isinstance(model, ExportedProgram) else None
    if fuse is None:
        fuse = bool(record and record.fused and record.target == exporter.target.base)
    if fuse:
        require_fusing_target(exporter.target)
    if isinstance(f, str | os.PathLike):
        require_writable(f)

    given, call = model, ExampleCall(args, kwargs, dynamic_shapes, input_names, output_names)
    with (
        graph_work(),
        Diagnostics(artifacts_dir, bool(verbose), report, profile) as diagnostics,
    ):
        is_readable = False
        if isinstance(model, ExportedProgram):
            require_distinct_inputs(model)
            is_readable = bool(record and record.readable_names)
        else:
            assert isinstance(model, torch.nn.Module)
            call = call.completed(model, dynamic_axes)
            module = for_caches(model, call.args, call.kwargs)
            plain = (
                with_plain_caches((call.args, call.kwargs))
                if module is not model
                else (call.args, call.kwargs)
            )
            module, model = capture(module, plain[0], plain[1], call.shapes, bool(verbose))
            note_current_state(model.graph_module)
            is_readable = has_plain_caches(module)
        if is_readable if readable_names is None else readable_names:
            call = call.with_readable_names(model)
        diagnostics.captured(model, dump_exported_program)
        names_all = len(call.output_names or ()) >= len(model.graph_signature.user_outputs)
        program = exporter(model, optimize=optimize, keeps_names=not names_all)
        if fuse:
            example = _example_for(args, kwargs) if model is given else None
            program.model = fused_export(program.model, model, example, exporter.target)
        call.name_interface(program, model)
        MakeNamesUnique()(program.model)
        record_example_sizes(program.model, model)
        diagnostics.translated(program)
        if f is not None:
            program.save(
                f,
                include_initializers=export_params,
                keep_initializers_as_inputs=keep_initializers_as_inputs,
                external_data=external_data,
            )
        if verify:
            diagnostics.verify(given, program, call, exporter.target)
    log_long_half_sums(program.model, backend_for(exporter.target, opset_of(program.model)))
    exporter.policy.selection.warn_about_unmatched()
    return program


def _example_for(args: Any, kwargs: dict[str, Any] | None) -> Any:
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    return (args, kwargs or {}) if args or kwargs else None


def default_target_of(program: ExportedProgram) -> str:
    """Returns the target that the program was lowered for, if its tolerance depends on one."""
    record = lowering_record_of(program)
    return (record and record.target) or DEFAULT_TARGET


def legalize(onnx_program: AnyModel, target: str | Target = "onnx") -> ONNXProgram:
    """Returns a new ONNXProgram that ``target`` can run, with a reason on every cast.

    It takes an ONNXProgram, an ``ir.Model``, a ModelProto or the path of a file, from any exporter,
    and shares its weights. External data of more than 1.5 GB stays in its file.

    Raises:
        DtypeError: If the target has no exact way to run an op.
    """
    target, model = as_target(target), as_model(onnx_program, "legalize")
    require_weights(model)
    exported = getattr(onnx_program, "exported_program", None)
    with graph_work():
        model = legalized_copy(model, exported, target)
    log_long_half_sums(model, backend_for(target, opset_of(model)))
    return AtomicProgram(model, exported)


def _check_arguments(model: Any, dynamo: bool, options: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - _LEGACY_OPTIONS):
        raise TypeError(f"export() got unexpected keyword arguments {unknown}.")
    if not dynamo:
        raise InputError("export works on torch.export's graphs only. Leave out dynamo=False.")
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise TypeError(
            f"export takes an nn.Module or an ExportedProgram, not {type(model).__name__}."
        )
    if isinstance(model, torch.nn.Module) and model.training:
        warn("Exporting a model in training mode. Call model.eval() first.")

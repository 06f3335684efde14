"""Every private torch API that the library uses. No other module may reach for one."""

import contextlib
import functools
import importlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.export import ExportedProgram

TESTED_VERSIONS = "2.13 to 2.16"
_EXPORTER = "torch.onnx._internal.exporter"

# Tracing keeps state in process-wide variables, and while one thread computes with fake tensors,
# they tell every other thread that their device is "meta".
TRACING_LOCK = threading.RLock()


def _private(module: str, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"torch_dtype_passes needs {module}.{path}, which torch {torch.__version__} does not "
            f"provide. Install a tested torch version ({TESTED_VERSIONS})."
        ) from error


if TYPE_CHECKING:
    from torch._ops import OpOverload, OpOverloadPacket
else:
    OpOverload = _private("torch._ops", "OpOverload")
    OpOverloadPacket = _private("torch._ops", "OpOverloadPacket")

tree_leaves = _private("torch.utils._pytree", "tree_leaves")
tree_map = _private("torch.utils._pytree", "tree_map")
_FakeTensor = _private("torch._subclasses.fake_tensor", "FakeTensor")

ASSERT_METADATA = _private("torch", "ops.aten._assert_tensor_metadata.default")
TO_COPY = _private("torch", "ops.aten._to_copy.default")
ITEM = _private("torch", "ops.aten._local_scalar_dense.default")


# Operators


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def aten_ops() -> list[OpOverload]:
    """Every aten overload that the dispatcher knows."""
    names = _private("torch._C", "_dispatch_get_all_op_names")()
    split = (name[6:].partition(".") for name in sorted(names) if name.startswith("aten::"))
    return [getattr(getattr(torch.ops.aten, name), kind or "default") for name, _, kind in split]


def _has_kernel(op: OpOverload, key: str) -> bool:
    return bool(_private("torch._C", "_dispatch_has_kernel_for_dispatch_key")(op.name(), key))


@functools.cache
def is_dispatched(op: OpOverload) -> bool:
    """False for TorchScript's own overloads, such as ``aten.add.int``."""
    return bool(_private("torch._C", "_dispatch_has_kernel")(op.name()))


@functools.cache
def is_composite(op: OpOverload) -> bool:
    return is_dispatched(op) and _has_kernel(op, "CompositeImplicitAutograd")


@functools.cache
def has_autocast_kernel(op: OpOverload) -> bool:
    keys = ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS")
    return is_dispatched(op) and any(_has_kernel(op, key) for key in keys)


def autocast_disabled() -> contextlib.AbstractContextManager[None]:
    """Turns autocast off on every device."""
    return _private("torch._C", "_DisableAutocast")()


# Fake tensors and symbolic numbers


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, _FakeTensor)


@contextlib.contextmanager
def _faking(values: Any) -> Iterator[None]:
    """Enters the fake mode of ``values``, and adds no guard to its shared shape environment."""
    with TRACING_LOCK, contextlib.ExitStack() as stack:
        mode = next((v.fake_mode for v in tree_leaves(values) if is_fake(v)), None)
        if mode is not None:
            stack.enter_context(mode)
            if mode.shape_env is not None:
                stack.enter_context(mode.shape_env.suppress_guards())
                stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        stack.enter_context(autocast_disabled())
        yield


def fake_like(like: Any, dtype: torch.dtype, *, zero_dim: bool = False) -> torch.Tensor:
    """A fake tensor with the layout of ``like`` (or no dimensions) and another dtype."""
    size, stride = ((), ()) if zero_dim else (like.size(), like.stride())
    if not is_fake(like):
        return torch.empty_strided(size, stride, dtype=dtype, device="meta")
    if all(type(n) is int for n in (*size, *stride)):
        # Ten times faster than dispatching through the fake mode.
        with TRACING_LOCK, _private("torch.utils._mode_utils", "no_dispatch")():
            meta = torch.empty_strided(size, stride, dtype=dtype, device="meta")
            return _FakeTensor(like.fake_mode, meta, like.device)
    with _faking(like):
        return torch.empty_strided(size, stride, dtype=dtype, device=like.device)


def run_fake(op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with _faking((args, kwargs)):
        return op(*args, **kwargs)


def trace(function: Callable[..., Any], inputs: Sequence[Any], like: Any) -> fx.Graph:
    """The aten ops that ``function`` calls, with composite ones whole, in ``like``'s fake mode."""
    make_fx = _private("torch.fx.experimental.proxy_tensor", "make_fx")
    with _faking(like), torch.no_grad():
        return make_fx(function, pre_dispatch=True)(*inputs).graph


def expression(number: Any) -> Any:
    """A hashable stand-in for a number that may be symbolic."""
    symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return number.node.expr if symbolic else number


def example_size(size: Any) -> int | None:
    """A size at the example inputs, or None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def bounds(number: Any) -> tuple[float, float]:
    """The range that export proved for a symbolic number."""
    try:
        with TRACING_LOCK:
            proved = number.node.shape_env.bound_sympy(number.node.expr)
        return float(proved.lower), float(proved.upper)
    except (AssertionError, KeyError, NotImplementedError, TypeError, ValueError):
        return -math.inf, math.inf


# Exported programs


def copy_guards(source: ExportedProgram, destination: ExportedProgram) -> None:
    """Keeps the input checks of a loaded program, which its shape environment no longer has."""
    destination._guards_code = list(source._guards_code)


def flat_inputs(
    program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """A value for each placeholder, weights included. Raises if the inputs do not fit."""
    return list(program._graph_module_flat_inputs(tuple(args), dict(kwargs)))


# The ONNX exporter


def default_opset() -> int:
    return int(_private("torch.onnx._constants", "ONNX_DEFAULT_OPSET"))


@functools.lru_cache(maxsize=16)
def _stock_registry(opset: int, _known_ops: int) -> Any:
    """Slow to build. It holds only ops that exist, so a later import of more ops outdates it."""
    oldest = _private(f"{_EXPORTER}._constants", "TORCHLIB_OPSET")
    registry = _private(f"{_EXPORTER}._registration", "ONNXRegistry")
    return registry.from_torchlib(opset_version=max(opset, oldest))


def onnx_registry(opset: int, translations: Mapping[Any, Callable[..., Any]]) -> Any:
    """The exporter's op registry, with ``translations`` ahead of its own."""
    stock = _stock_registry(opset, len(_private("torch._C", "_dispatch_get_all_op_names")()))
    registry = type(stock)()
    registry._opset_version = stock.opset_version
    registry.functions = {op: list(functions) for op, functions in stock.functions.items()}
    for op, function in translations.items():
        registry.register_op(op, function, is_complex=False)
    return registry


def onnx_dtypes() -> Mapping[torch.dtype, Any]:
    return _private(f"{_EXPORTER}._core", "_TORCH_DTYPE_TO_ONNX")


def has_own_examples(model: Any) -> bool:
    """Whether ``model`` carries its own example inputs, names and dynamic shapes."""
    return isinstance(model, _private(f"{_EXPORTER}._exportable_module", "ExportableModule"))


def dynamic_axes_to_shapes(model: Any, args: Any, kwargs: Any, **names: Any) -> Any:
    convert = _private(f"{_EXPORTER}._dynamic_shapes", "from_dynamic_axes_to_dynamic_shapes")
    return convert(model, args, kwargs, **names)


def capture(
    model: Any, args: Any, kwargs: Any, dynamic_shapes: Any, verbose: bool
) -> ExportedProgram:
    """``torch.export.export``, with the settings and fallbacks of the stock exporter."""
    name_dims = _private(f"{_EXPORTER}._dynamic_shapes", "convert_str_to_export_dim")
    shapes, _ = name_dims(dynamic_shapes)
    # Models may ask `torch.onnx.is_in_onnx_export()`.
    flagged = _private(f"{_EXPORTER}._flags", "set_onnx_exporting_flag")
    errors = []
    for strategy in _private(f"{_EXPORTER}._capture_strategies", "CAPTURE_STRATEGIES"):
        result = flagged(strategy(verbose=verbose))(model, args, kwargs, dynamic_shapes=shapes)
        if result.success:
            return result.exported_program
        errors.append(result.exception)
    failure = _private(f"{_EXPORTER}._errors", "TorchExportError")
    raise failure(f"torch.export could not capture the model: {errors[0]}") from errors[0]


def decompose_for_onnx(program: ExportedProgram, registry: Any, keep: set[Any]) -> ExportedProgram:
    """The exporter's retrace, which leaves ops in ``registry`` or ``keep`` whole."""
    lowered = _private(f"{_EXPORTER}._decomp", "get_onnx_implemented_overloads")(registry)
    make_table = _private(f"{_EXPORTER}._decomp", "create_onnx_friendly_decomposition_table")
    config = _private("torch.fx.experimental._config", "patch")
    with config(backed_size_oblivious=True):
        return program.run_decompositions(make_table({*lowered, *keep}))


def translate_to_onnx(program: ExportedProgram, registry: Any) -> Any:
    """Lowers a decomposed program, minus the stock promotion pass. Erases its assertions."""
    _private(f"{_EXPORTER}._fx_passes", "remove_assertion_nodes")(program.graph_module)
    translate = _private(f"{_EXPORTER}._core", "_exported_program_to_onnx_program")
    # It means to leave constant outputs out of the ONNX graph, but gets past None only.
    output = program.graph.output_node()
    (results,) = output.args
    output.args = (tuple(result for result in results if isinstance(result, fx.Node)),)
    onnx_program = translate(program, registry=registry)
    output.args = (results,)
    return onnx_program


def rename_onnx_interface(
    onnx_program: Any,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_shapes: Any,
) -> None:
    _private(f"{_EXPORTER}._ir_passes", "rename_inputs")(onnx_program.model, input_names or ())
    _private(f"{_EXPORTER}._ir_passes", "rename_outputs")(onnx_program.model, output_names or ())
    name_dims = _private(f"{_EXPORTER}._dynamic_shapes", "convert_str_to_export_dim")
    if dynamic_shapes and name_dims(dynamic_shapes)[1]:
        onnx_program._rename_dynamic_axes(dynamic_shapes)


def write_export_report(
    path: Path, program: ExportedProgram, model: Any, result: str, profile: str | None
) -> None:
    """The Markdown report of ``torch.onnx.export(report=True)``."""
    status = _private(f"{_EXPORTER}._reporting", "ExportStatus")(
        torch_export_non_strict=True, onnx_translation=model is not None
    )
    _private(f"{_EXPORTER}._reporting", "create_onnx_export_report")(
        path, result, program, export_status=status, profile_result=profile, model=model
    )

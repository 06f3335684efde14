"""The steps of the stock ONNX exporter, one by one."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from .fake_kernels import shapes_for_every_size
from .graph_modules import abbreviating_long_calls
from .lookup import private
from .operators import known_op_count
from .programs import run_decompositions
from .trees import tree_leaves, tree_map

_EXPORTER = "torch.onnx._internal.exporter"


def conversion_error() -> type[Exception]:
    """Returns what the exporter raises for an op that it cannot translate."""
    return private(f"{_EXPORTER}._errors", "ConversionError")


def default_opset() -> int:
    return int(private("torch.onnx._constants", "ONNX_DEFAULT_OPSET"))


@functools.lru_cache(maxsize=16)
def _stock_registry(opset: int, _known_ops: int) -> Any:
    """Builds the exporter's registry, which is slow.

    It holds only ops that exist, so a later import of more ops outdates it.
    """
    oldest = private(f"{_EXPORTER}._constants", "TORCHLIB_OPSET")
    registry = private(f"{_EXPORTER}._registration", "ONNXRegistry")
    return registry.from_torchlib(opset_version=max(opset, oldest))


def onnx_registry(
    opset: int,
    translations: Mapping[Any, Callable[..., Any]],
    for_complex: Mapping[Any, Callable[..., Any]],
) -> Any:
    """Returns the exporter's op registry, with ``translations`` in place of its own."""
    stock = _stock_registry(opset, known_op_count())
    registry = type(stock)()
    registry._opset_version = stock.opset_version
    registry.functions = {op: list(functions) for op, functions in stock.functions.items()}
    for op, function in translations.items():
        registry.register_op(op, function, is_complex=False)
    for functions in registry.functions.values():
        if functions[0].is_custom:  # torch 2.9 would choose among them all by their annotations.
            functions[1:] = [other for other in functions[1:] if other.is_complex]
    for op, function in for_complex.items():
        registry.register_op(op, function, is_complex=True)
    return registry


def dynamo_entry_point() -> tuple[Any, str]:
    """Returns the module and name of the function that ``torch.onnx.export(dynamo=True)`` calls."""
    private(f"{_EXPORTER}._compat", "export_compat")
    return importlib.import_module(f"{_EXPORTER}._compat"), "export_compat"


def has_own_examples(model: Any) -> bool:
    """Whether ``model`` carries its own example inputs, names and dynamic shapes."""
    try:
        return isinstance(model, private(f"{_EXPORTER}._exportable_module", "ExportableModule"))
    except ImportError:  # An older torch has no such modules.
        return False


def dynamic_axes_to_shapes(
    model: Any,
    args: Any,
    kwargs: Any,
    dynamic_axes: Mapping[str, Any],
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> Any:
    """Returns ``dynamic_shapes``, and the args and kwargs in its order."""
    module = f"{_EXPORTER}._dynamic_shapes"
    # The exporter pairs these with the inputs by position, whatever their names.
    in_order = {**dict.fromkeys(input_names or ()), **dynamic_axes}
    axes = {name: given for name, given in in_order.items() if name not in (output_names or ())}
    _, args, kwargs = private(module, "from_dynamic_axes_to_dynamic_shapes")(
        model, args, kwargs, dynamic_axes=axes, input_names=input_names, output_names=set()
    )
    # On torch 2.9, the shapes that it returns have lost their axes' names.
    named = {
        name: dict.fromkeys(given, torch.export.Dim.DYNAMIC) if isinstance(given, list) else given
        for name, given in axes.items()
    }
    return (
        private(module, "_unflatten_dynamic_shapes_with_inputs_tree")(list(args), named),
        args,
        kwargs,
    )


def stock_capture(
    model: Any,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    verbose: bool,
    contexts: Sequence[Any] = (),
) -> ExportedProgram:
    """Calls ``torch.export.export`` with the settings and fallbacks of the stock exporter.

    The ``contexts`` are entered for the capture that is not strict.
    """
    name_dims = private(f"{_EXPORTER}._dynamic_shapes", "convert_str_to_export_dim")
    shapes, _ = name_dims(dynamic_shapes)
    args, kwargs = _all_distinct((args, kwargs))
    # Models may ask `torch.onnx.is_in_onnx_export()`.
    flagged = private(f"{_EXPORTER}._flags", "set_onnx_exporting_flag")
    errors = []
    for strategy in private(f"{_EXPORTER}._capture_strategies", "CAPTURE_STRATEGIES"):
        with shapes_for_every_size(bool(shapes)), contextlib.ExitStack() as stack:
            for context in contexts if "NonStrict" in strategy.__name__ else ():
                stack.enter_context(context)
            result = flagged(strategy(verbose=verbose))(model, args, kwargs, dynamic_shapes=shapes)
        if result.success:
            return result.exported_program
        errors.append(result.exception)
    failure = private(f"{_EXPORTER}._errors", "TorchExportError")
    raise failure(f"torch.export could not capture the model: {errors[0]}") from errors[0]


def _all_distinct(inputs: Any) -> Any:
    """Clones each tensor that is given twice, which would be traced as one input."""
    seen: set[int] = set()

    def distinct(leaf: Any) -> Any:
        is_repeated = isinstance(leaf, torch.Tensor) and id(leaf) in seen
        seen.add(id(leaf))
        return leaf.detach().clone() if is_repeated else leaf

    tensors = [id(leaf) for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    return inputs if len(set(tensors)) == len(tensors) else tree_map(distinct, inputs)


def translated_ops(registry: Any) -> set[Any]:
    return set(private(f"{_EXPORTER}._decomp", "get_onnx_implemented_overloads")(registry))


def onnx_decompositions(whole: Collection[Any]) -> dict[Any, Callable[..., Any]]:
    """Returns the exporter's decomposition of every op but these."""
    registered = tuple(private("torch._decomp", "decomposition_table").items())
    table = _stock_decompositions(registered, known_op_count())
    return {op: function for op, function in table.items() if op not in whole}


@functools.lru_cache(maxsize=1)
def _stock_decompositions(_registered: Any, _known_ops: int) -> dict[Any, Callable[..., Any]]:
    """Builds the exporter's table, which lists every op of torch.

    The arguments tell when it is out of date.
    """
    return dict(private(f"{_EXPORTER}._decomp", "create_onnx_friendly_decomposition_table")(set()))


def retrace(program: ExportedProgram, table: dict[Any, Callable[..., Any]]) -> ExportedProgram:
    """Runs the whole program on fake tensors, to decompose it and make it functional."""
    examples = program.example_inputs
    # With examples, torch 2.9 runs the input checks too, and a guard then loses its source line.
    if torch.__version__ < "2.10":
        program._example_inputs = None
    decomposed = run_decompositions(program, table)
    program._example_inputs = decomposed._example_inputs = examples
    return decomposed


class _NegativeZero(float):
    """Hashes unlike 0.0. The exporter keeps its constants in a dict, where -0.0 would find 0.0."""

    def __hash__(self) -> int:
        return 1


@contextlib.contextmanager
def _keeping_zeros_apart(module: torch.nn.Module) -> Iterator[None]:
    def marked(value: Any) -> Any:
        return _NegativeZero(value) if type(value) is float and str(value) == "-0.0" else value

    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    calls = ((node, (node.args, node.kwargs)) for graph in graphs for node in graph.nodes)
    changed = {
        n: (a, k) for n, (a, k) in calls if any(marked(v) is not v for v in (*a, *k.values()))
    }
    for node, arguments in changed.items():
        node.args, node.kwargs = fx.node.map_aggregate(arguments, marked)
    yield
    for node, arguments in changed.items():
        node.args, node.kwargs = arguments


def translate_to_onnx(program: ExportedProgram, registry: Any) -> Any:
    """Translates a decomposed program, minus the stock promotion pass. Erases its assertions."""
    private(f"{_EXPORTER}._fx_passes", "remove_assertion_nodes")(program.graph_module)
    translate = private(f"{_EXPORTER}._core", "_exported_program_to_onnx_program")
    # It means to leave constant outputs out of the ONNX graph, but gets past None only.
    output = program.graph.output_node()
    (results,) = output.args
    output.args = (tuple(result for result in results if isinstance(result, fx.Node)),)
    with abbreviating_long_calls(program.graph_module), _keeping_zeros_apart(program.graph_module):
        onnx_program = translate(program, registry=registry)
    output.args = (results,)
    return onnx_program


def rename_onnx_interface(
    onnx_program: Any,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_shapes: Any,
) -> None:
    private(f"{_EXPORTER}._ir_passes", "rename_inputs")(onnx_program.model, input_names or ())
    private(f"{_EXPORTER}._ir_passes", "rename_outputs")(onnx_program.model, output_names or ())
    name_dims = private(f"{_EXPORTER}._dynamic_shapes", "convert_str_to_export_dim")
    if dynamic_shapes and name_dims(dynamic_shapes)[1]:
        onnx_program._rename_dynamic_axes(dynamic_shapes)


def rename_axes(model: Any, names: Mapping[str, str]) -> None:
    """Renames dynamic axes, also inside the sizes that are expressions of them."""
    private(f"{_EXPORTER}._ir_passes", "rename_axis")(model, dict(names))


def write_export_report(
    path: Path, program: ExportedProgram | None, model: Any, result: str, profile: str | None
) -> None:
    """Writes the Markdown report of ``torch.onnx.export(report=True)``.

    ``program`` is None if the capture failed.
    """
    module = f"{_EXPORTER}._reporting"
    status = private(module, "ExportStatus")(torch_export_non_strict=program is not None)
    options = {"export_status": status, "profile_result": profile}
    if program is None:
        private(module, "create_torch_export_error_report")(path, result, **options)
    else:
        status.onnx_translation = model is not None
        private(module, "create_onnx_export_report")(path, result, program, model=model, **options)


def emit_node(node: Any) -> None:
    """Adds an ONNX node of any domain to the graph, from inside a translation function."""
    private(f"{_EXPORTER}._core", "current_tracer").nodes.append(node)

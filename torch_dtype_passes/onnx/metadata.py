"""What a graph records beside its ops: each node's origin, and the example sizes."""

import ast
import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ..compat.symbols import example_size
from ..fx.nodes import SYMBOLIC
from ..origin import Origin, source_line
from ..reasons import FLOAT32_KEY, ON_CPU_KEY, OP_KEY, REASON_KEY

_SIZES_KEY = "pkg.torch_dtype_passes.example_sizes"
_NODE_KEY = "pkg.torch_dtype_passes.given_node"  # Never stored.
_SCOPE_KEY = "pkg.torch_dtype_passes.scope"  # For a node that names no module of its own.


def every_node(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


@contextlib.contextmanager
def keeping_metadata(model: ir.Model) -> Iterator[None]:
    """For steps that go through ONNX's C++ tools, which drop every node's metadata."""
    saved = {node.outputs[0].name: dict(node.metadata_props) for node in model.graph.all_nodes()}
    yield
    for node in model.graph.all_nodes():
        if not node.metadata_props:
            node.metadata_props.update(saved.get(node.outputs[0].name, {}))


def has_eager_source(model: ir.Model) -> bool:
    """Whether it says which PyTorch ops it was translated from."""
    return any("pkg.torch.onnx.fx_node" in node.metadata_props for node in every_node(model))


def describe_node(node: ir.Node) -> str:
    """So that the user finds it in the file, where a node need not have a name."""
    if node.name or not node.outputs:
        return f"node {node.name!r}"
    return f"the node that makes {node.outputs[0].name!r}"


def note_names(model: ir.Model, *, as_modules: bool = True) -> None:
    """From here on, an error names the given node, even once others have replaced it.

    With no PyTorch source, ``/encoder/layer.0/MatMul`` is in the module ``encoder.layer.0``, and a
    node whose name is no path is a module by itself.
    """
    as_modules &= not has_eager_source(model)
    for node in every_node(model):
        node.metadata_props[_NODE_KEY] = describe_node(node)
        if as_modules and node.name:
            folder, slash, name = node.name.rpartition("/")
            scope = folder.strip("/").replace("/", ".") if slash else name
            node.metadata_props.setdefault(_SCOPE_KEY, scope)


def forget_names(model: ir.Model) -> None:
    """Only the nodes that `explain` lists keep their module."""
    for node in every_node(model):
        notes = node.metadata_props
        notes.pop(_NODE_KEY, None)
        if notes.keys().isdisjoint((FLOAT32_KEY, ON_CPU_KEY, REASON_KEY)):
            notes.pop(_SCOPE_KEY, None)


def record_example_sizes(model: ir.Model, exported: ExportedProgram) -> None:
    """Stores what each dynamic size was at the example inputs, so that bytes can be counted."""
    specs = exported.graph_signature.input_specs
    placeholders = zip(exported.graph.find_nodes(op="placeholder"), specs, strict=True)
    values = [node.meta["val"] for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    tensors = [value for value in values if isinstance(value, (torch.Tensor, *SYMBOLIC))]
    pairs = (
        (dim, example_size(size))
        for value, tensor in zip(model.graph.inputs, tensors, strict=False)
        for dim, size in zip(value.shape or (), getattr(tensor, "shape", ()), strict=False)
    )
    store_example_sizes(model, pairs)


def store_example_sizes(model: ir.Model, pairs: Iterable[tuple[Any, int | None]]) -> None:
    """Each pair is an axis of an input, and its size."""
    if sizes := {str(dim.value): size for dim, size in pairs if not isinstance(dim, int)}:
        model.metadata_props[_SIZES_KEY] = json.dumps(sizes)


def example_sizes(model: ir.Model) -> dict[str, int]:
    return dict(json.loads(model.metadata_props.get(_SIZES_KEY, "{}")))


def size_at(dim: int | ir.SymbolicDim, sizes: Mapping[str, int]) -> int | None:
    """The length of an axis, given those of the named ones."""
    if isinstance(dim, int) or dim.value is None or dim.value in sizes:
        return dim if isinstance(dim, int) else sizes.get(str(dim.value))
    try:
        size = dim.evaluate(sizes)
    except ValueError:  # A name that is no expression.
        return None
    return size if isinstance(size, int) else None


def _names(node: ir.Node, key: str) -> list[str]:
    if key not in node.metadata_props:
        return []
    try:
        return [str(name) for name in ast.literal_eval(node.metadata_props[key])]
    except (SyntaxError, TypeError, ValueError):
        return []


def module_stack(node: ir.Node) -> list[tuple[str, str]]:
    """The path and the class name of each module that it is in."""
    paths, classes = (
        _names(node, f"pkg.torch.onnx.{k}") for k in ("name_scopes", "class_hierarchy")
    )
    return list(zip(paths[:-1], classes, strict=False)) or [(origin_of(node).module, "")]


def origin_of(node: ir.Node) -> Origin:
    """The aten op, module and source line that the exporter recorded, as far as it did."""
    scopes = _names(node, "pkg.torch.onnx.name_scopes")[:-1]
    classes = _names(node, "pkg.torch.onnx.class_hierarchy")
    return Origin(
        node.metadata_props.get(OP_KEY) or (classes[-1] if classes else node.op_type),
        scopes[-1] if scopes else node.metadata_props.get(_SCOPE_KEY, ""),
        source_line(node.metadata_props.get("pkg.torch.onnx.stack_trace")),
        node.metadata_props.get(_NODE_KEY, ""),
    )

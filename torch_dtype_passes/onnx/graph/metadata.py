"""What a graph records beside its ops: each node's origin, and the example sizes."""

import ast
import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir

from ...formats.keys import FLOAT32_KEY, ON_CPU_KEY, OP_KEY, REASON_KEY
from ...origin import Origin, source_line

_SIZES_KEY = "pkg.torch_dtype_passes.example_sizes"
_NODE_KEY = "pkg.torch_dtype_passes.given_node"  # Never stored.
_SCOPE_KEY = "pkg.torch_dtype_passes.scope"  # For a node that names no module of its own.


def every_node(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


@contextlib.contextmanager
def keeping_metadata(model: ir.Model) -> Iterator[None]:
    """Restores each node's metadata after a step through ONNX's C++ tools, which drop it."""
    saved = {node.outputs[0].name: dict(node.metadata_props) for node in model.graph.all_nodes()}
    yield
    for node in model.graph.all_nodes():
        if not node.metadata_props:
            node.metadata_props.update(saved.get(node.outputs[0].name, {}))


def has_eager_source(model: ir.Model) -> bool:
    """Whether it says which PyTorch ops it was translated from."""
    return any("pkg.torch.onnx.fx_node" in node.metadata_props for node in every_node(model))


def describe_node(node: ir.Node) -> str:
    """Describes a node so that the user finds it in the file, where it need not have a name."""
    if node.name or not node.outputs:
        return f"node {node.name!r}"
    return f"the node that makes {node.outputs[0].name!r}"


def note_names(model: ir.Model, *, as_modules: bool = True) -> None:
    """Notes each node's name, so that an error can give it after the node was replaced.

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
    """Removes those notes. Only the nodes that `explain` lists keep their module."""
    for node in every_node(model):
        notes = node.metadata_props
        notes.pop(_NODE_KEY, None)
        if notes.keys().isdisjoint((FLOAT32_KEY, ON_CPU_KEY, REASON_KEY)):
            notes.pop(_SCOPE_KEY, None)


def store_example_sizes(model: ir.Model, pairs: Iterable[tuple[Any, int | None]]) -> None:
    """Stores the example size of each dynamic axis.

    Each pair is an axis of an input, and its size.
    """
    if sizes := {str(dim.value): size for dim, size in pairs if not isinstance(dim, int)}:
        model.metadata_props[_SIZES_KEY] = json.dumps(sizes)


def example_sizes(model: ir.Model) -> dict[str, int]:
    return dict(json.loads(model.metadata_props.get(_SIZES_KEY, "{}")))


def size_at(dim: int | ir.SymbolicDim, sizes: Mapping[str, int]) -> int | None:
    """Returns the length of an axis, given those of the named ones."""
    if isinstance(dim, int) or dim.value is None or dim.value in sizes:
        return dim if isinstance(dim, int) else sizes.get(str(dim.value))
    try:
        size = dim.evaluate(sizes)
    except ValueError:  # A name that is no expression.
        return None
    return size if isinstance(size, int) else None


def _names(node: ir.Node, key: str) -> list[str]:
    return list(_parsed_names(node.metadata_props.get(key, "[]")))


@functools.lru_cache(maxsize=4096)
def _parsed_names(text: str) -> tuple[str, ...]:
    try:
        return tuple(str(name) for name in ast.literal_eval(text))
    except (SyntaxError, TypeError, ValueError):
        return ()


def onnx_module_stack(node: ir.Node) -> list[tuple[str, str]]:
    """Returns the path and the class name of each module that it is in."""
    paths, classes = (
        _names(node, f"pkg.torch.onnx.{k}") for k in ("name_scopes", "class_hierarchy")
    )
    return list(zip(paths[:-1], classes, strict=False)) or [(onnx_origin(node).module, "")]


def onnx_origin(node: ir.Node) -> Origin:
    """Returns the aten op, module and source line that the exporter recorded, as far as it did."""
    scopes = _names(node, "pkg.torch.onnx.name_scopes")[:-1]
    classes = _names(node, "pkg.torch.onnx.class_hierarchy")
    return Origin(
        node.metadata_props.get(OP_KEY) or (classes[-1] if classes else node.op_type),
        scopes[-1] if scopes else node.metadata_props.get(_SCOPE_KEY, ""),
        source_line(node.metadata_props.get("pkg.torch.onnx.stack_trace")),
        node.metadata_props.get(_NODE_KEY, ""),
    )

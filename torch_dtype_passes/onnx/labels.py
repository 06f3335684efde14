"""Carries cast reasons from FX nodes to ONNX nodes, and reads a node's origin back."""

import ast
import contextlib
import json
from collections.abc import Iterator

import onnx_ir as ir
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ..lattice import HALVES
from ..nodes import SYMBOLIC, dtype_of, label_of, reason_of
from ..ops import CASTS, aten
from ..origin import Origin, source_line
from ..reasons import FLOAT32_KEY, OP_KEY, REASON_KEY, Reason
from ..torch_internals import example_size
from .graphs import is_op

_SIZES_KEY = "pkg.torch_dtype_passes.example_sizes"
_STOCK_CAST = torch.ops.prims.convert_element_type.default


def every_node(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def label_casts(model: ir.Model, exported: ExportedProgram | None = None) -> None:
    """Gives a reason to each cast that has none."""
    # The optimizer rebuilds some nodes, which then have only their value's name to go by.
    by_name = {node.name: node for node in exported.graph.nodes} if exported else {}
    for node in every_node(model):
        source = node.meta.get("node") or by_name.get(node.outputs[0].name)
        notes = {} if source is None else source.meta.get("custom", {})
        node.metadata_props.update({k: notes[k] for k in (FLOAT32_KEY, OP_KEY) if k in notes})
        if is_op(node, "Cast", "CastLike") and REASON_KEY not in node.metadata_props:
            node.metadata_props[REASON_KEY] = "lowering" if source is None else _reason(source)


def _reason(source: fx.Node) -> Reason:
    if source.target is aten.scalar_tensor.default:
        return label_of(source) or "promotion"
    if source.target not in CASTS:
        return "lowering"
    if source.target is _STOCK_CAST and not label_of(source) and reason_of(source) != "model":
        return "opmath" if is_stock_opmath(source) else "promotion"
    return reason_of(source)


def is_stock_opmath(cast: fx.Node) -> bool:
    """Whether the stock promotion pass made this cast only to compute a half op in float32."""
    if cast.target is not _STOCK_CAST or label_of(cast):
        return False
    source = cast.all_input_nodes[0]
    if dtype_of(cast) in HALVES:
        return any(map(is_stock_opmath, source.all_input_nodes))
    if dtype_of(source) not in HALVES or dtype_of(cast) != torch.float32:
        return False
    # A float32 partner would make it a promotion.
    partners = (operand for user in cast.users for operand in user.all_input_nodes)
    return all(p.target in (_STOCK_CAST, aten.scalar_tensor.default) for p in partners)


@contextlib.contextmanager
def keeping_metadata(model: ir.Model) -> Iterator[None]:
    """For steps that go through ONNX's C++ tools, which drop every node's metadata."""
    saved = {node.outputs[0].name: dict(node.metadata_props) for node in model.graph.all_nodes()}
    yield
    for node in model.graph.all_nodes():
        if not node.metadata_props:
            node.metadata_props.update(saved.get(node.outputs[0].name, {}))


def record_example_sizes(model: ir.Model, exported: ExportedProgram) -> None:
    """Stores what each dynamic size was at the example inputs, so that bytes can be counted."""
    specs = exported.graph_signature.input_specs
    placeholders = zip(exported.graph.find_nodes(op="placeholder"), specs, strict=True)
    values = [node.meta["val"] for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    tensors = [value for value in values if isinstance(value, (torch.Tensor, *SYMBOLIC))]
    sizes = {
        str(dim.value): example_size(size)
        for value, tensor in zip(model.graph.inputs, tensors, strict=False)
        for dim, size in zip(value.shape or (), getattr(tensor, "shape", ()), strict=False)
        if not isinstance(dim, int)
    }
    if sizes:
        model.metadata_props[_SIZES_KEY] = json.dumps(sizes)


def example_sizes(model: ir.Model) -> dict[str, int]:
    return dict(json.loads(model.metadata_props.get(_SIZES_KEY, "{}")))


def _names(node: ir.Node, key: str) -> list[str]:
    try:
        return [str(name) for name in ast.literal_eval(node.metadata_props.get(key, "[]"))]
    except (SyntaxError, TypeError, ValueError):
        return []


def origin_of(node: ir.Node) -> Origin:
    """The aten op, module and source line that the exporter recorded, as far as it did."""
    scopes = _names(node, "pkg.torch.onnx.name_scopes")[:-1]
    classes = _names(node, "pkg.torch.onnx.class_hierarchy")
    return Origin(
        node.metadata_props.get(OP_KEY) or (classes[-1] if classes else node.op_type),
        scopes[-1] if scopes else "",
        source_line(node.metadata_props.get("pkg.torch.onnx.stack_trace")),
    )

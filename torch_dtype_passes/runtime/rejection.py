"""Finds out before a graph runs whether it is invalid, or whether a target cannot load it."""

import contextlib
from dataclasses import dataclass

import onnx_ir as ir

from ..compat.tracing_lock import graph_work
from ..onnx.graph.nodes import (
    bodies,
    is_sequence_op,
    onnx_dtype_name,
)
from ..onnx.graph.signatures import signature_of
from ..onnx.legalization.backend import Backend
from ..onnx.passes.check_validity import find_invalid
from ..onnx.passes.expand_functions import ExpandFunctions
from ..onnx.passes.inline_functions import InlineFunctions
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..onnx.pipeline import Repeat
from .default_session import default_session_failure


@dataclass(frozen=True)
class Rejection:
    kind: str  # "invalid", "unloadable" or "crash".
    node: ir.Node | None
    reason: str
    remedy: str | None = None


@graph_work()
def find_rejection(model: ir.Model, backend: Backend | None) -> Rejection | None:
    with contextlib.suppress(RuntimeError):  # An invalid graph may have no copy.
        model = model.clone()
    if found := find_invalid(model):
        return Rejection("invalid", *found)
    if InlineFunctions()(model).modified and (found := find_invalid(model)):
        return Rejection("invalid", *found)
    if backend is None:
        return None
    backend.require_opset()
    SettleDtypes()(model)  # A valid graph gains no node, only the dtypes that it did not store.
    if backend.fallback:  # Such a runtime inlines the functions that it has no kernel for.
        Repeat(ExpandFunctions(backend), SettleDtypes())(model)
    for node in model.graph.all_nodes():
        if problem := _cannot(backend, node):
            return Rejection("unloadable", node, f"The target {backend.name!r} cannot {problem}")
    return None


def find_broken_fusion(model: ir.Model, target: str) -> Rejection | None:
    if (failure := default_session_failure(model, target)) is None:
        return None
    return Rejection(
        "unloadable",
        None,
        f"The optimizer of a default onnxruntime session breaks it: {failure}",
        "Pass the graph through torch_dtype_passes.legalize. If that has been done, open it with "
        "graph_optimization_level=ORT_DISABLE_ALL.",
    )


def _cannot(backend: Backend, node: ir.Node) -> str | None:
    for value in (value for value in (*node.inputs, *node.outputs) if value is not None):
        if backend.stand_in_for(value):
            return f"hold {value.name!r} as {onnx_dtype_name(value.dtype)}"
    signature = signature_of(node, backend.opset)
    if signature is None or bodies(node):
        return f"run {node.op_type} {objection}" if (objection := backend.objection(node)) else None
    if is_sequence_op(node) and (backend.fallback or not backend.lacks(signature)):
        return None
    binding = signature.binding(node)
    if not any(b.runs(node, signature, binding) for b in (backend, backend.fallback) if b):
        dtypes = " and ".join(dict.fromkeys(map(onnx_dtype_name, binding.values())))
        return f"run {node.op_type} in {dtypes}"
    return f"run {node.op_type} {objection}" if (objection := backend.objection(node)) else None

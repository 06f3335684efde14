"""What is wrong with a graph before it runs: it is invalid, or its backend would not load it."""

import contextlib
from dataclasses import dataclass

import onnx_ir as ir

from ..backends.kernels import is_known_op
from ..compat.tracing_lock import graph_work
from ..onnx.backend import Backend
from ..onnx.graphs import bodies, name_of
from ..onnx.loading import load_small_weights
from ..onnx.passes.check_validity import find_invalid
from ..onnx.passes.expand_functions import ExpandFunctions
from ..onnx.passes.inline_functions import InlineFunctions
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..onnx.signatures import signature_of


@dataclass(frozen=True)
class Rejection:
    kind: str  # "invalid", "unloadable" or "crash".
    node: ir.Node | None
    reason: str


@graph_work()
def find_rejection(model: ir.Model, backend: Backend | None) -> Rejection | None:
    with contextlib.suppress(RuntimeError):  # An invalid graph may have no copy.
        model = model.clone()
        load_small_weights(model)
    if found := find_invalid(model):
        return Rejection("invalid", *found)
    if InlineFunctions()(model).modified and (found := find_invalid(model)):
        return Rejection("invalid", *found)
    if unknown := next((n for n in model.graph.all_nodes() if not is_known_op(n)), None):
        return Rejection("invalid", unknown, f"ONNX has no op {unknown.op_type}")
    if backend is None:
        return None
    backend.require_opset()
    SettleDtypes()(model)  # A valid graph gains no node, only the dtypes that it did not store.
    while backend.fallback and ExpandFunctions(backend)(model).modified:  # As such a runtime does.
        SettleDtypes()(model)
    for node in model.graph.all_nodes():
        if problem := _cannot(backend, node):
            return Rejection("unloadable", node, f"The target {backend.name!r} cannot {problem}")
    return None


def _cannot(backend: Backend, node: ir.Node) -> str | None:
    for value in (value for value in (*node.inputs, *node.outputs) if value is not None):
        if backend.stand_in_for(value):
            return f"hold {value.name!r} as {name_of(value.dtype)}"
    signature = signature_of(node, backend.opset)
    if signature is None or bodies(node):
        return None
    if "Sequence" in node.op_type and (backend.fallback or not backend.lacks(signature)):
        return None
    binding = signature.binding(node)
    if not any(b.runs(node, signature, binding) for b in (backend, backend.fallback) if b):
        dtypes = " and ".join(dict.fromkeys(map(name_of, binding.values())))
        return f"run {node.op_type} in {dtypes}"
    return f"run {node.op_type} {objection}" if (objection := backend.objection(node)) else None

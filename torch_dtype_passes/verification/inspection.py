"""What shows before a graph runs: whether it is valid, loads, and is meant to be half."""

import contextlib
from dataclasses import dataclass

import onnx_ir as ir

from ..backends.default_session import default_session_failure
from ..compat.tracing_lock import graph_work
from ..onnx.backend import Backend
from ..onnx.graphs import HALVES, MOVES_VALUES, DataType, bodies, is_op, is_sequence_op, name_of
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
    while backend.fallback and ExpandFunctions(backend)(model).modified:  # As such a runtime does.
        SettleDtypes()(model)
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
            return f"hold {value.name!r} as {name_of(value.dtype)}"
    signature = signature_of(node, backend.opset)
    if signature is None or bodies(node):
        return f"run {node.op_type} {objection}" if (objection := backend.objection(node)) else None
    if is_sequence_op(node) and (backend.fallback or not backend.lacks(signature)):
        return None
    binding = signature.binding(node)
    if not any(b.runs(node, signature, binding) for b in (backend, backend.fallback) if b):
        dtypes = " and ".join(dict.fromkeys(map(name_of, binding.values())))
        return f"run {node.op_type} in {dtypes}"
    return f"run {node.op_type} {objection}" if (objection := backend.objection(node)) else None


@graph_work()
def is_mostly_half(model: ir.Model) -> bool:
    """Whether most of its weights or most of its arithmetic are, which no stray cast does."""
    model = model.clone()
    InlineFunctions()(model)
    SettleDtypes()(model)
    stored = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    weights = [
        (tensor.dtype, tensor.size) for tensor in stored if tensor is not None and tensor.size > 1
    ]
    idle = MOVES_VALUES | {"Cast", "Constant"}
    ops = [(n.outputs[0].dtype, 1) for n in model.graph.all_nodes() if not is_op(n, *idle)]
    return any(
        sum(count * ((dtype in HALVES) - (dtype == DataType.FLOAT)) for dtype, count in group) > 0
        for group in (weights, ops)
    )

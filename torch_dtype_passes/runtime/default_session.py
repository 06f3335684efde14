"""Whether onnxruntime loads a graph with its optimizations on, as a user's session has them."""

import importlib.util
from collections.abc import Callable

import onnx_ir as ir

from ..compat.tracing_lock import graph_work
from ..onnx.files.weights import (
    load_all_weights,
    load_small_weights,
    move_external_weights_out_of_bodies,
)
from ..onnx.passes.inline_functions import InlineFunctions
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..targets.onnxruntime_cpu.backend import OnnxruntimeCpu
from ..targets.onnxruntime_cpu.session import new_session
from ..targets.portable.backend import Portable
from ..targets.portable.fusion_guards import lacks_a_guard
from .real.process import BackendProcess

# Fusions read the small weights. The large ones become inputs, so that no memory goes to them.
_EMBEDDED_BYTES = 32 << 20


def default_session_failure(model: ir.Model, target: str) -> str | None:
    """Says why the session's optimizer breaks a graph that the CPU provider has kernels for."""
    is_for_a_gpu = target not in (Portable.name, OnnxruntimeCpu.name)
    is_for_another_runtime = is_for_a_gpu and not target.startswith("onnxruntime")
    if is_for_another_runtime or not importlib.util.find_spec("onnxruntime"):
        return None
    serialized, may_crash = _with_small_weights(model)
    failure = _failure_of(_open_in_a_child if may_crash else _open_optimized, serialized)
    if failure is None or (is_for_a_gpu and "NOT_IMPLEMENTED" in failure):
        return None
    return None if _failure_of(new_session, serialized) else failure


@graph_work()
def _with_small_weights(model: ir.Model) -> tuple[bytes, bool]:
    """Returns the serialized model, and whether it has ops on which a session can crash."""
    model = model.clone()
    load_small_weights(model)
    InlineFunctions()(model)
    move_external_weights_out_of_bodies(model)
    SettleDtypes()(model)
    graph, total = model.graph, 0.0

    def size_of(weight: ir.Value) -> float:
        return float("inf") if weight.const_value is None else weight.const_value.nbytes

    for weight in sorted(graph.initializers.values(), key=size_of):
        if (total := total + size_of(weight)) > _EMBEDDED_BYTES:
            del graph.initializers[str(weight.name)]
            if not weight.is_graph_input():
                graph.inputs.append(weight)
    load_all_weights(model)
    return ir.to_proto(model).SerializeToString(), lacks_a_guard(model)


def _open_optimized(model: bytes) -> None:
    new_session(model, threads=1, optimized=True)


def _open_in_a_child(model: bytes) -> None:
    with BackendProcess(OnnxruntimeCpu.name) as process:
        process.open(model)


def _failure_of(open_session: Callable[[bytes], object], model: bytes) -> str | None:
    try:
        open_session(model)
    except Exception as error:  # onnxruntime's errors share no other base class.
        return " ".join(str(error).split())[:300].rstrip(".")
    return None

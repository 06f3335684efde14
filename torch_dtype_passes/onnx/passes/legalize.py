"""Runs each op that the target lacks in a wider dtype, and casts back.

    y = Conv(x_bf16, w_bf16)            y32 = Conv(Cast(x, float32), Cast(w, float32))
    z = Cos(y)                  ->      z   = Cast(Cos(y32), bfloat16)

Neighbours share a region, with two exceptions where skipping the cast would change the answer:
integer arithmetic wraps at each op, and a step function such as ``y > 1`` reads the rounded value.

An op is left to a GPU backend's CPU fallback, and marked, only if no cast or rewrite avoids that.
"""

from collections.abc import Collection, Iterable

import onnx_ir as ir

from ...errors import DtypeError
from ...formats.keys import ON_CPU_KEY
from ..graph.builder import apply_rewrite, note_opset
from ..graph.metadata import onnx_origin
from ..graph.nodes import (
    ONNX_HALVES,
    DataType,
    bodies,
    cast_before,
    cast_result,
    is_op,
    is_sequence_op,
    is_used,
    onnx_dtype_name,
    require_typed_casts,
    set_dtype,
)
from ..graph.proofs import shape_arithmetic
from ..graph.signatures import Binding, Signature, is_typed, signature_of
from ..legalization.advice import log_avoidable_casts, log_ops_on_the_cpu, other_way, refusal
from ..legalization.backend import Backend
from ..legalization.identities import reduce_bools, rewrite_for
from ..legalization.wide_regions import WideRegions
from ..legalization.widening import find_narrowing, find_widening


class Legalize(ir.passes.InPlacePass):
    """Makes each node run on the backend.

    With ``advise``, it logs what the user could do better. Nodes ``as_is`` get no workaround.
    """

    def __init__(
        self, backend: Backend, *, advise: bool = True, as_is: Collection[ir.Node] = ()
    ) -> None:
        super().__init__()
        self._backend, self._advise, self._as_is = backend, advise, as_is

    def requires(self, model: ir.Model) -> None:
        require_typed_casts(model)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        backend, before = self._backend, _state(model)
        backend.require_opset()
        note_opset(model)
        as_is = {*self._as_is, *backend.left_unrefined(model)}
        planner = _Planner(backend, shape_arithmetic(model) if backend.fallback else set())
        for graph in model.graphs():
            _widen_sequences(graph, backend)
            WideRegions(graph, planner.plan(graph), backend).apply()
            planned = dict.fromkeys(graph)
            for node in (node for node in planned if node not in as_is):
                _work_around(node, backend.fallback if node in planner.on_cpu else backend)
            added = [node for node in graph if node not in planned]
            WideRegions(graph, planner.plan(added), backend).apply()
        _mark_ops_on_the_cpu(model, backend)
        if self._advise:
            log_avoidable_casts(planner.widened, backend)
            on_cpu = (node for node in model.graph.all_nodes() if ON_CPU_KEY in node.metadata_props)
            log_ops_on_the_cpu(on_cpu, backend)
        return ir.passes.PassResult(model, _state(model) != before)


def _state(model: ir.Model) -> list[object]:
    return [(node, node.metadata_props.get(ON_CPU_KEY)) for node in model.graph.all_nodes()]


class _Planner:
    def __init__(self, backend: Backend, sizes: set[ir.Node]) -> None:
        self.backend, self.sizes = backend, sizes
        self.widened: list[tuple[ir.Node, Binding]] = []  # With the dtypes that each had.
        self.on_cpu: set[ir.Node] = set()

    def plan(self, nodes: Iterable[ir.Node]) -> dict[ir.Node, Binding]:
        """Chooses dtypes for the nodes that need others, and rewrites those that have none."""
        plans: dict[ir.Node, Binding] = {}
        pending = list(nodes)[::-1]
        while pending:
            node = pending.pop()
            signature = signature_of(node, self.backend.opset)
            if signature is None or bodies(node):
                continue
            found = self._resolve(node, signature)
            if isinstance(found, list):
                pending.extend(found)
            elif found != signature.binding(node):
                plans[node] = found
        return plans

    def _resolve(self, node: ir.Node, signature: Signature) -> Binding | list[ir.Node]:
        """Returns the dtypes to run the node in, or the nodes that have replaced it."""
        backend, fallback, own = self.backend, self.backend.fallback, signature.binding(node)
        if is_sequence_op(node) and (fallback or not backend.lacks(signature)):
            return own
        if backend.runs(node, signature, own):
            return _widened_if_wrong(node, signature, backend) or own
        if not is_typed(node):
            raise refusal(node, signature, backend, None)
        if fallback and node in self.sizes and fallback.runs(node, signature, own):
            return own  # Sizes live on the CPU anyway.
        if is_op(node, "ReduceMax", "ReduceMin") and own["T"] == DataType.BOOL:
            return apply_rewrite(node, reduce_bools)
        for where in filter(None, (backend, fallback)):
            if (binding := find_widening(node, signature, where)) is not None:
                if where is fallback:
                    self.on_cpu.add(node)
                else:
                    self.widened.append((node, own))
                return binding
            if rewrite := where.rewrites.get(signature.name) or rewrite_for(node):
                return apply_rewrite(node, rewrite)
        narrowed = find_narrowing(node, signature, backend)
        if narrowed is None and fallback:
            narrowed = find_narrowing(node, signature, fallback)
        if narrowed is None or not backend.allow_narrowing:
            raise refusal(node, signature, backend, narrowed)
        return narrowed


def _widened_if_wrong(node: ir.Node, signature: Signature, backend: Backend) -> Binding | None:
    kernel, own = backend.narrow_kernel_of(node), signature.binding(node)
    if kernel is None or not kernel.is_wrong:
        return None
    wide = {name: DataType.FLOAT if dtype in ONNX_HALVES else dtype for name, dtype in own.items()}
    return wide if backend.runs(node, signature, wide) else None


def _work_around(node: ir.Node, backend: Backend | None) -> None:
    assert backend is not None
    if is_op(node, *backend.workarounds) and is_typed(node):
        backend.workarounds[node.op_type](node)
    is_live = node.graph is not None and any(map(is_used, node.outputs))
    if is_live and (objection := backend.objection(node)):
        raise DtypeError.at(
            onnx_origin(node),
            f"the target {backend.name!r} cannot run {node.op_type} {objection}",
            f"{other_way(node, backend)}, or choose another target",
        )


def _mark_ops_on_the_cpu(model: ir.Model, backend: Backend) -> None:
    sizes = shape_arithmetic(model) if backend.fallback else set()
    for node in model.graph.all_nodes():
        node.metadata_props.pop(ON_CPU_KEY, None)  # It may be from another target.
        signature = signature_of(node, backend.opset) if backend.fallback else None
        if signature is None or bodies(node) or node in sizes:
            continue
        binding = signature.binding(node)
        if not backend.runs(node, signature, binding):
            data = next(value for value in (*node.inputs, *node.outputs) if value is not None)
            node.metadata_props[ON_CPU_KEY] = onnx_dtype_name(data.dtype)


def _widen_sequences(graph: ir.Graph, backend: Backend) -> None:
    """Holds bfloat16 tensors in float32 while they are in a sequence.

    ONNX has no sequence of them.
    """
    for node in [node for node in graph if is_sequence_op(node) and not bodies(node)]:
        signature = signature_of(node, backend.opset)
        if signature is None or DataType.BFLOAT16 in signature.allowed_in_sequences:
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and value.type == ir.TensorType(DataType.BFLOAT16):
                node.replace_input_with(index, cast_before(node, value, DataType.FLOAT, "target"))
        for value in (value for value in node.outputs if value.dtype == DataType.BFLOAT16):
            if isinstance(value.type, ir.SequenceType):
                set_dtype(value, DataType.FLOAT)
            else:
                cast_result(value, DataType.FLOAT, "target")

"""Runs each op that the target lacks in a wider dtype, and casts back.

    y = Conv(x_bf16, w_bf16)            y32 = Conv(Cast(x, float32), Cast(w, float32))
    z = Cos(y)                  ->      z   = Cast(Cos(y32), bfloat16)

Neighbours share a region, with two exceptions where skipping the cast would change the answer:
integer arithmetic wraps at each op, and a step function such as ``y > 1`` reads the rounded value.
"""

import dataclasses
import logging

import onnx_ir as ir

from ...errors import DtypeError
from ..backend import NEWEST_OPSET, Backend
from ..graphs import (
    MOVES_VALUES,
    PICKS_VALUES,
    READS_SHAPE,
    STEP_FUNCTIONS,
    DataType,
    bodies,
    cast_before,
    cast_result,
    is_op,
    name_of,
    operand,
    require_typed_casts,
    set_dtype,
)
from ..identities import apply_rewrite, rewrite_for
from ..metadata import origin_of
from ..signatures import Binding, Signature, signature_of
from ..widening import find_narrowing, find_widening, retype_results

_logger = logging.getLogger(__name__)


class Legalize(ir.passes.InPlacePass):
    """With ``advise``, it logs the opset that would need fewer casts."""

    def __init__(self, backend: Backend, *, advise: bool = True) -> None:
        super().__init__()
        self._backend, self._advise = backend, advise

    def requires(self, model: ir.Model) -> None:
        require_typed_casts(model)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        backend, before = self._backend, list(model.graph.all_nodes())
        widened: list[tuple[ir.Node, Binding]] = []
        for graph in model.graphs():
            _widen_sequences(graph, backend)
            plans = _plan_graph(graph, backend)
            widened += [(n, s.binding(n)) for n in plans if (s := signature_of(n, backend.opset))]
            _Regions(graph, plans, backend).apply()
            for node in [node for node in graph if is_op(node, *backend.workarounds)]:
                backend.workarounds[node.op_type](node)
        if self._advise:
            _log_better_opset(widened, backend)
        return ir.passes.PassResult(model, list(model.graph.all_nodes()) != before)


def _log_better_opset(widened: list[tuple[ir.Node, Binding]], backend: Backend) -> None:
    opsets = range(backend.opset + 1, NEWEST_OPSET + 1)
    newer = [dataclasses.replace(backend, opset=opset) for opset in opsets]
    avoidable = {
        node.op_type: opset
        for node, binding in widened
        if (opset := _opset_that_runs(node, binding, newer))
    }
    if avoidable:
        _logger.warning(
            "At opset %d, %s run in a wider dtype. opset_version=%d would avoid those casts.",
            backend.opset,
            ", ".join(sorted(avoidable)),
            max(avoidable.values()),
        )


def _plan_graph(graph: ir.Graph, backend: Backend) -> dict[ir.Node, Binding]:
    """New dtypes for each node that needs them. Rewrites those for which there are none."""
    plans: dict[ir.Node, Binding] = {}
    pending = list(graph)[::-1]
    while pending:
        node = pending.pop()
        signature = signature_of(node, backend.opset)
        if signature is None or bodies(node) or "Sequence" in node.op_type:
            continue
        if backend.runs(node, signature, signature.binding(node)):
            continue
        if binding := find_widening(node, signature, backend):
            plans[node] = binding
        elif rewrite := backend.rewrites.get(node.op_type) or rewrite_for(node):
            pending.extend(apply_rewrite(node, rewrite))
        else:
            narrowed = find_narrowing(node, signature, backend)
            if narrowed is None or not backend.allow_narrowing:
                raise _refusal(node, signature, backend, narrowed)
            plans[node] = narrowed
    return plans


def _refusal(
    node: ir.Node, signature: Signature, backend: Backend, narrowed: Binding | None
) -> DtypeError:
    binding, base = signature.binding(node), backend.name
    culprits = [d for name, d in binding.items() if narrowed is None or narrowed[name] != d]
    dtypes = " and ".join(dict.fromkeys(map(name_of, culprits)))
    problem = (
        f"the target {base!r} has no exact way to run {node.op_type} in {dtypes} "
        f"at opset {backend.opset}"
    )
    if narrowed is None:
        others = [dataclasses.replace(backend, opset=n) for n in range(NEWEST_OPSET, 17, -1)]
        opset = _opset_that_runs(node, binding, others)
        remedy = f"Pass opset_version={opset}" if opset else "Write it with other ops or dtypes"
        return DtypeError.at(origin_of(node), problem, f"{remedy}, or choose another target")
    narrow = next(name_of(dtype) for name, dtype in narrowed.items() if dtype != binding[name])
    remedy = (
        f"To run it in {narrow}, pass target=Target({base!r}, allow_narrowing=True) "
        "(--allow-narrowing on the command line), or convert its operands in the model"
    )
    return DtypeError.at(origin_of(node), problem, remedy)


def _opset_that_runs(node: ir.Node, binding: Binding, backends: list[Backend]) -> int | None:
    for backend in backends:
        signature = signature_of(node, backend.opset)
        if (
            signature
            and binding.keys() <= signature.allowed.keys()
            and backend.runs(node, signature, binding)
        ):
            return backend.opset
    return None


def _widen_sequences(graph: ir.Graph, backend: Backend) -> None:
    """ONNX has no sequence of bfloat16, so its tensors are float32 while they are in one."""
    for node in [node for node in graph if "Sequence" in node.op_type and not bodies(node)]:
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


class _Regions:
    def __init__(self, graph: ir.Graph, plans: dict[ir.Node, Binding], backend: Backend) -> None:
        self.graph, self.plans, self.backend = graph, plans, backend
        self.wide_forms: dict[ir.Value, ir.Value] = {}
        self.unrounded: set[ir.Value] = set()

    def apply(self) -> None:
        if not self.plans:
            return
        bridges = self._find_bridges()
        for node in list(self.graph):
            signature = signature_of(node, self.backend.opset)
            if signature is None:
                continue
            if node.op_type in READS_SHAPE:
                node.replace_input_with(0, self.wide_forms.get(operand(node), operand(node)))
            binding = (
                self._bridge_binding(node, signature) if node in bridges else self.plans.get(node)
            )
            if binding is not None:
                self._widen(node, signature, binding)

    def _find_bridges(self) -> set[ir.Node]:
        """The reshapes and the like that feed only widened ops, and so need not end a region."""
        bridges: set[ir.Node] = set()
        for node in reversed(self.graph):
            if node.op_type in MOVES_VALUES and node not in self.plans:
                users = [user for value in node.outputs for user in value.consumers()]
                if not any(value.is_graph_output() for value in node.outputs) and all(
                    user in self.plans or user in bridges or user.op_type in READS_SHAPE
                    for user in users
                ):
                    bridges.add(node)
        return bridges

    def _bridge_binding(self, node: ir.Node, signature: Signature) -> Binding | None:
        data = signature.outputs[0]
        operands = [value for _, value, name in signature.typed_inputs(node) if name == data]
        wide = {self.wide_forms[v].dtype if v in self.wide_forms else None for v in operands}
        dtype = wide.pop() if len(wide) == 1 else None
        binding = {**signature.binding(node), data: dtype} if dtype else None
        return binding if binding and self.backend.runs(node, signature, binding) else None

    def _widen(self, node: ir.Node, signature: Signature, binding: Binding) -> None:
        is_rounded = node.op_type in PICKS_VALUES
        for index, value, name in signature.typed_inputs(node):
            dtype = binding.get(name)
            if dtype is None or value.dtype in (None, dtype):
                continue
            wide = self.wide_forms.get(value)
            needs_rounding = node.op_type in STEP_FUNCTIONS and wide in self.unrounded
            if wide is None or wide.dtype != dtype or needs_rounding:
                wide = cast_before(node, value, dtype, "target")
            is_rounded &= wide not in self.unrounded
            node.replace_input_with(index, wide)
        wide_forms = retype_results(node, signature, binding)
        self.wide_forms |= wide_forms
        if not is_rounded:
            self.unrounded.update(wide_forms.values())

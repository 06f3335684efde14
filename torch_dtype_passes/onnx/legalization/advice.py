"""What to tell the user about a node that a backend does not run as it is."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterable

import onnx_ir as ir

from ...errors import DtypeError
from ...formats.keys import LOWERING_KEY
from ..graph.contractions import summed_axes
from ..graph.metadata import onnx_origin
from ..graph.nodes import onnx_dtype_name
from ..graph.signatures import Binding, Signature, signature_of
from .backend import NEWEST_OPSET, Backend
from .widening import find_widening

_logger = logging.getLogger(__name__)
_LONG_SUM = 256  # This many roundings are ten times the error of one.


def _at_other_opsets(backend: Backend) -> list[Backend]:
    """Returns the backend at each other opset: the newer ones first, and the nearest first."""
    opsets = (*range(backend.opset + 1, NEWEST_OPSET + 1), *range(backend.opset - 1, 17, -1))
    return [dataclasses.replace(backend, opset=opset) for opset in opsets]


def _opset_that_runs(
    node: ir.Node, binding: Binding, backends: Iterable[Backend], *, with_casts: bool
) -> int | None:
    for backend in backends:
        signature = signature_of(node, backend.opset)
        if signature is None or not binding.keys() <= signature.allowed.keys():
            continue
        if backend.runs(node, signature, binding):
            return backend.opset
        if with_casts and find_widening(node, signature, backend):
            return backend.opset
    return None


def log_avoidable_casts(widened: Iterable[tuple[ir.Node, Binding]], backend: Backend) -> None:
    newer = [other for other in _at_other_opsets(backend) if other.opset > backend.opset]
    avoidable = {
        node.op_type: (opset, _at_opset(opset, node))
        for node, binding in widened
        if (opset := _opset_that_runs(node, binding, newer, with_casts=False))
    }
    if avoidable:
        _logger.warning(
            "At opset %d, %s run in a wider dtype. %s would avoid those casts.",
            backend.opset,
            ", ".join(sorted(avoidable)),
            max(avoidable.values())[1],
        )


def log_ops_on_the_cpu(nodes: Iterable[ir.Node], backend: Backend) -> None:
    others, opsets = _at_other_opsets(backend), {}
    for node in nodes:
        if signature := signature_of(node, backend.opset):
            binding = signature.binding(node)
            opset = _opset_that_runs(node, binding, others, with_casts=True)
            opsets[node.op_type] = opset and _at_opset(opset, node)
    if opsets:
        remedies = (f" {how} would keep {op} on the GPU." for op, how in opsets.items() if how)
        _logger.warning(
            "At opset %d, %s runs %s on the CPU.%s",
            backend.opset,
            backend.name,
            ", ".join(sorted(opsets)),
            "".join(remedies),
        )


def log_long_half_sums(model: ir.Model, backend: Backend) -> None:
    """Logs the long sums that the target accumulates in half.

    A lowered graph is exempt, since it has met a tolerance with them.
    """
    lengths = []
    for node in model.graph.all_nodes() if backend.half_sums else ():
        if block := backend.terms_per_rounding(node):
            sizes = [value.shape[axis] for value, axis in summed_axes(node) if value.shape]
            terms = math.prod(size for size in sizes if isinstance(size, int))
            lengths += [terms] * (terms > _LONG_SUM * block)
    if lengths and LOWERING_KEY not in model.metadata_props:
        _logger.warning(
            "%s may keep a float16 product's sum in half, and %d here have up to %d terms. "
            "verify(target=%r) shows the error, and lower_precision keeps it within a tolerance.",
            backend.name,
            len(lengths),
            max(lengths),
            backend.name,
        )


def other_way(node: ir.Node, backend: Backend, usually: str = "Write it with other ops") -> str:
    """Words the remedy for a node that no cast or rewrite makes run."""
    signature = signature_of(node, backend.opset)
    if re.search("Quantize|QLinear|Integer|NBits", node.op_type):
        return "Quantize the model symmetrically, to int8 with QuantizeLinear and DequantizeLinear"
    if signature and signature.is_contrib:
        return "It is one runtime's own op: start from the file that its optimizer was given"
    return usually


def _at_opset(opset: int, node: ir.Node) -> str:
    return (
        f"Converting the model to opset {opset}"
        if onnx_origin(node).node
        else f"opset_version={opset}"
    )


def opt_in(backend: Backend) -> str:
    return (
        f"pass target=Target({backend.name!r}, allow_narrowing=True) "
        "(--allow-narrowing on the command line)"
    )


def refusal(
    node: ir.Node, signature: Signature, backend: Backend, narrowed: Binding | None
) -> DtypeError:
    binding = signature.binding(node)
    culprits = [d for name, d in binding.items() if narrowed is None or narrowed[name] != d]
    dtypes = (
        "any dtype"
        if backend.lacks(signature) and not backend.fallback
        else " and ".join(dict.fromkeys(map(onnx_dtype_name, culprits)))
    )
    problem = (
        f"the target {backend.name!r} has no exact way to run {signature.name} in {dtypes} "
        f"at opset {backend.opset}"
    )
    if narrowed is None:
        opset = _opset_that_runs(node, binding, _at_other_opsets(backend), with_casts=False)
        remedy = other_way(node, backend, "Write it with other ops or dtypes")
        if opset:
            is_given = onnx_origin(node).node
            remedy = f"Convert it to opset {opset}" if is_given else f"Pass opset_version={opset}"
        return DtypeError.at(onnx_origin(node), problem, f"{remedy}, or choose another target")
    narrow = next(
        onnx_dtype_name(dtype) for name, dtype in narrowed.items() if dtype != binding[name]
    )
    remedy = f"To run it in {narrow}, {opt_in(backend)}, or convert its operands in the model"
    return DtypeError.at(onnx_origin(node), problem, remedy)

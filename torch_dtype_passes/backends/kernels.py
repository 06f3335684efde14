"""Asking the installed onnxruntime which ops it can run."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ..onnx.graphs import DataType
from ..onnx.signatures import Binding, Signature
from .sessions import new_session, require_onnxruntime

_OPEN_ENDED = 2**31 - 1
_TENSOR_TYPES = {f"tensor({dtype.name.lower()})": dtype for dtype in DataType}


@dataclass(frozen=True)
class _Kernel:
    first: int
    last: int
    allowed: Mapping[str, frozenset[DataType]]


@functools.cache
def _kernels(provider: str) -> Mapping[str, list[_Kernel]]:
    state = require_onnxruntime("Reading the kernel registry").capi.onnxruntime_pybind11_state
    kernels = defaultdict(list)
    for kernel in state.get_all_opkernel_def():
        if kernel.provider == provider and kernel.domain == "":
            allowed = {
                name: frozenset(_TENSOR_TYPES[text] for text in texts if text in _TENSOR_TYPES)
                for name, texts in kernel.type_constraints.items()
            }
            first, last = kernel.version_range
            # A kernel without an end does not cover a schema that came after it.
            last = first if last == _OPEN_ENDED else last
            kernels[kernel.op_name].append(_Kernel(first, last, allowed))
    return dict(kernels)


def has_kernel(provider: str, signature: Signature, binding: Binding) -> bool:
    return any(
        kernel.first <= signature.schema.since_version <= kernel.last
        and all(dtype in kernel.allowed.get(name, (dtype,)) for name, dtype in binding.items())
        for kernel in _kernels(provider).get(signature.schema.name, ())
    )


def is_inlined(node: ir.Node, signature: Signature, binding: Binding, opset: int) -> bool:
    """Whether onnxruntime runs an op that it has no kernel for by inlining its function body.

    The registry cannot tell: that depends on the opset of the body and on each op in it. So this
    loads a model of the one node.
    """
    schema: Any = signature.schema
    if not (schema.has_function or schema.has_context_dependent_function):
        return False
    inputs = {
        index: ir.Value(name=f"x{index}", type=ir.TensorType(binding[name]), shape=value.shape)
        for index, value, name in signature.typed_inputs(node)
        if name in binding
    }
    operands = [inputs.get(index) for index in range(len(node.inputs))]
    probe = ir.Node(
        "", node.op_type, operands, node.attributes.values(), num_outputs=len(node.outputs)
    )
    for index, _, name in signature.typed_outputs(node):
        probe.outputs[index].type = ir.TensorType(binding[name]) if name in binding else None
    graph = ir.Graph(
        list(inputs.values()),
        probe.outputs[:1],
        nodes=[probe],
        opset_imports={"": opset},
        name="probe",
    )
    try:
        new_session(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
    except Exception:  # onnxruntime's errors share no other base class.
        return False
    return True

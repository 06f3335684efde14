"""What a backend can run, read from the ONNX schemas and onnxruntime's kernel registry."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir as ir
import torch

from ..errors import DtypeError
from .graphs import HALVES, READS_SHAPE, TO_ONNX, DataType
from .runtime import new_session, require_onnxruntime
from .signatures import Binding, Signature, parse_types

_CPU = "CPUExecutionProvider"
_PROVIDERS = {"onnx": None, "onnxruntime-cpu": _CPU, "onnxruntime-cuda": "CUDAExecutionProvider"}
_ONLY_STORE = READS_SHAPE | {"Cast", "Constant", "Identity"}


@dataclass(frozen=True)
class Target:
    """A backend, described by how it differs from a built-in one.

    Attributes:
        base: ``"onnx"``, ``"onnxruntime-cpu"`` or ``"onnxruntime-cuda"``.
        unsupported_dtypes: Dtypes that the backend stores and casts, but does not compute in.
        op_dtypes: For an ONNX op's name, the only dtypes that the backend runs it in.
        allow_narrowing: Whether an op may run in a dtype that loses precision or range, when the
            backend has no exact way to run it.
    """

    base: str = "onnx"
    unsupported_dtypes: Collection[torch.dtype] = ()
    op_dtypes: Mapping[str, Collection[torch.dtype]] = field(default_factory=dict)
    allow_narrowing: bool = False

    def __post_init__(self) -> None:
        if self.base not in _PROVIDERS:
            raise ValueError(
                f"Unknown target {self.base!r}. Use one of {list(_PROVIDERS)}, or a Target."
            )
        if unknown := [name for name in self.op_dtypes if not onnx.defs.has(name)]:
            raise ValueError(
                f"Target(op_dtypes=) names {unknown}. Use ONNX op names, such as 'Conv'."
            )
        for dtypes in (self.unsupported_dtypes, *self.op_dtypes.values()):
            if not isinstance(dtypes, Collection) or not all(dtype in TO_ONNX for dtype in dtypes):
                raise TypeError(
                    f"Target takes lists of dtypes, such as [torch.float16], not {dtypes!r}."
                )


def as_target(target: str | Target) -> Target:
    """Also checks that the target's runtime is installed."""
    if not isinstance(target, str | Target):
        raise TypeError(f"target= takes one of {list(_PROVIDERS)} or a Target, not {target!r}.")
    target = Target(target) if isinstance(target, str) else target
    if provider := _PROVIDERS[target.base]:
        extra = "cpu" if provider == _CPU else "gpu"
        available = require_onnxruntime(
            f"The target {target.base!r}", extra
        ).get_available_providers()
        if provider not in available:
            raise DtypeError(
                f"The target {target.base!r} needs onnxruntime's {provider}, which is not "
                "installed. Replace onnxruntime by the [gpu] extra (onnxruntime-gpu), "
                "or use the target 'onnx'."
            )
    return target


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
            allowed = {name: parse_types(types) for name, types in kernel.type_constraints.items()}
            first, last = kernel.version_range
            kernels[kernel.op_name].append(_Kernel(first, last, allowed))
    return dict(kernels)


class Backend:
    """Answers, for one target and opset, whether a node runs with given dtypes."""

    def __init__(self, target: Target, opset: int) -> None:
        self.target, self.opset = target, opset
        self._provider = _PROVIDERS[target.base]
        self._unsupported = {TO_ONNX[dtype] for dtype in target.unsupported_dtypes}
        self._answers: dict[Any, bool] = {}

    def runs(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        key: tuple[Any, ...] = (
            node.op_type,
            node.attributes.get_string("reduction"),
            *binding.items(),
        )
        if signature.schema.has_context_dependent_function:  # type: ignore[attr-defined]
            key += (len(node.inputs), str(dict(node.attributes)))
        if key not in self._answers:
            self._answers[key] = (
                all(dtype in signature.allowed[name] for name, dtype in binding.items())
                and self._is_permitted(node.op_type, signature, binding)
                and self._has_implementation(node, signature, binding)
            )
        return self._answers[key]

    def _is_permitted(self, op_type: str, signature: Signature, binding: Binding) -> bool:
        chosen = {
            name: dtype for name, dtype in binding.items() if len(signature.allowed[name]) > 1
        }
        if op_type in self.target.op_dtypes and chosen:
            # The op's dtype is that of its data: the first operand with a choice of dtypes.
            data = next(name for name in (*signature.inputs, *signature.outputs) if name in chosen)
            return chosen[data] in {TO_ONNX[dtype] for dtype in self.target.op_dtypes[op_type]}
        return op_type in _ONLY_STORE or self._unsupported.isdisjoint(chosen.values())

    def _has_implementation(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        if self._provider is None or node.op_type == "Constant":
            return True
        if (
            "Scatter" in node.op_type
            and node.attributes.get_string("reduction", "none") != "none"
            and binding["T"] in HALVES
        ):
            return False  # The kernel is registered for half, but refuses to reduce in it.
        version = signature.schema.since_version

        def has_kernel(provider: str, binding: Binding) -> bool:
            return any(
                kernel.first <= version <= kernel.last
                and all(
                    d in kernel.allowed[name]
                    for name, d in binding.items()
                    if name in kernel.allowed
                )
                for kernel in _kernels(provider).get(node.op_type, ())
            )

        # Every session falls back on the CPU, which runs float16 ops with its float32 kernels.
        in_float32 = {n: DataType.FLOAT if d == DataType.FLOAT16 else d for n, d in binding.items()}
        if (
            has_kernel(self._provider, binding)
            or has_kernel(_CPU, binding)
            or has_kernel(_CPU, in_float32)
        ):
            return True
        return _is_expanded(node, signature, binding, self.opset)


def _is_expanded(node: ir.Node, signature: Signature, binding: Binding, opset: int) -> bool:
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

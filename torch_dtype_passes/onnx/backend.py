"""What the ONNX passes may ask of a backend."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import onnx_ir as ir

from .graphs import READS_SHAPE, DataType
from .signatures import Binding, Signature

NEWEST_OPSET = 25  # The newest that the exporter converts to.
_ONLY_STORE = READS_SHAPE | {"Cast", "Constant", "Identity"}


@dataclass(frozen=True, eq=False)
class Backend:
    """Runs all that the ONNX schemas allow. A real backend overrides what it does differently.

    The fields after ``opset`` are those of the user's `Target`.
    """

    name: ClassVar[str] = "onnx"
    # For an op whose kernel gives wrong answers: what mends such a node.
    workarounds: ClassVar[Mapping[str, Callable[[ir.Node], None]]] = {}
    # For an op that it lacks in every dtype: how to write it with those that it has.
    rewrites: ClassVar[Mapping[str, Callable[..., ir.Value]]] = {}

    opset: int
    unsupported_dtypes: Collection[DataType] = ()
    op_dtypes: Mapping[str, Collection[DataType]] = field(default_factory=dict)
    allow_narrowing: bool = False
    _answers: dict[Any, bool] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def require_installed(cls) -> None:
        """Raises if something that the backend needs for its answers is missing."""

    def implements(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        """Whether the backend can run the node with dtypes that its schema allows."""
        return True

    def runs(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        modes = (a.value for a in node.attributes.values() if a.type == ir.AttributeType.STRING)
        key: tuple[Any, ...] = (node.op_type, *modes, *binding.items())
        if signature.schema.has_context_dependent_function:  # type: ignore[attr-defined]
            key += (len(node.inputs), str(dict(node.attributes)))
        if key not in self._answers:
            self._answers[key] = (
                all(dtype in signature.allowed[name] for name, dtype in binding.items())
                and self._is_permitted(node.op_type, signature, binding)
                and self.implements(node, signature, binding)
            )
        return self._answers[key]

    def _is_permitted(self, op_type: str, signature: Signature, binding: Binding) -> bool:
        chosen = {
            name: dtype for name, dtype in binding.items() if len(signature.allowed[name]) > 1
        }
        if op_type in self.op_dtypes and chosen:
            # The op's dtype is that of its data: the first operand with a choice of dtypes.
            data = next(name for name in (*signature.inputs, *signature.outputs) if name in chosen)
            return chosen[data] in self.op_dtypes[op_type]
        return op_type in _ONLY_STORE or set(chosen.values()).isdisjoint(self.unsupported_dtypes)

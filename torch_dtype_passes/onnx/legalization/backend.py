"""What the ONNX passes may ask of a backend."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import onnx_ir as ir

from ..graph.metadata import has_eager_source
from ..graph.nodes import READS_SHAPE, DataType, is_op, operand
from ..graph.signatures import Binding, Signature, is_typed, signature_of

NEWEST_OPSET = 25  # The newest that the exporter converts to.
ONLY_STORE = READS_SHAPE | {"Cast", "Constant", "Identity"}
_MODES = {getattr(ir.AttributeType, name) for name in ("INT", "INTS", "STRING", "STRINGS")}


@dataclass(frozen=True)
class NarrowKernel:
    """A kernel that rounds inside, and not once at its end.

    Attributes:
        steps: Writes the node as the ops that it rounds after.
        is_wrong: Whether that makes it wrong where eager is right, so that it runs in float32.
    """

    steps: Callable[..., ir.Value]
    is_wrong: bool = True


@dataclass(frozen=True, eq=False)
class Backend:
    """Runs all that the ONNX schemas allow. A real backend overrides what it does differently.

    The fields after ``opset`` are those of the user's `Target`.
    """

    name: ClassVar[str] = "onnx"
    # For an op whose kernel gives wrong answers, or rejects a node: what mends such a node.
    workarounds: ClassVar[Mapping[str, Callable[[ir.Node], None]]] = {}
    # The ops whose workaround only gives eager's last digits, which may decide a phase.
    refinements: ClassVar[Collection[str]] = ()
    # For an op that it lacks in every dtype: how to write it with those that it has.
    rewrites: ClassVar[Mapping[str, Callable[..., ir.Value]]] = {}
    # For a product whose float16 kernel keeps its sum in half: the terms that go into one rounding.
    # "Linear" is a Gemm with a transposed weight.
    half_sums: ClassVar[Mapping[str, int]] = {}
    # Whether such a sum starts from the bias, and so loses terms that are small beside that.
    sums_start_at_the_bias: ClassVar[bool] = False
    # For a dtype that it cannot even store: the one that takes its place.
    stand_ins: ClassVar[Mapping[DataType, DataType]] = {}
    # How the names of ONNX's other domains start, where it has none of their ops.
    lacks_domains: ClassVar[tuple[str, ...]] = ()
    # Whether a lowered graph gets its contrib op for a norm that the opset has no op for.
    has_contrib_norms: ClassVar[bool] = False
    # The backend on the CPU to which it hands the ops that it lacks.
    falls_back_on: ClassVar["type[Backend] | None"] = None

    opset: int
    unsupported_dtypes: Collection[DataType] = ()
    op_dtypes: Mapping[str, Collection[DataType]] = field(default_factory=dict)
    allow_narrowing: bool = False
    _answers: dict[Any, bool] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def require_installed(cls) -> None:
        """Raises if something that the backend needs for its answers is missing."""

    def require_opset(self) -> None:
        """Raises if it can load no graph of this opset."""

    def implements(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        """Whether it runs the op, in the node's modes, with dtypes that the schema allows."""
        return True

    def lacks(self, signature: Signature) -> bool:
        """Whether it is known to have the op in no dtype at all."""
        return False

    def writes_out(self, node: ir.Node, signature: Signature) -> bool:
        """Whether the node gets its ONNX definition, as the backend's own is poor or missing."""
        return self.lacks(signature) and not is_op(node, "Range")  # That one is a Loop.

    def objection(self, node: ir.Node) -> str | None:
        """Says what it rejects about this node in any dtype, once workarounds have run."""
        return f"of {node.domain}" if node.domain.startswith(self.lacks_domains) else None

    def narrow_kernel_of(self, node: ir.Node) -> NarrowKernel | None:
        """Returns the node's kernel, if that rounds inside.

        A product's sum is for `half_sums` to say.
        """
        return None

    def terms_per_rounding(self, node: ir.Node) -> int | None:
        """Returns the terms per rounding, if the node is a product with a half accumulator."""
        name = "Linear" if node.attributes.get_int("transB") else node.op_type
        adds_in_half = is_op(node, *self.half_sums) and operand(node).dtype == DataType.FLOAT16
        return self.half_sums[name] if adds_in_half and self.runs_as_it_is(node) else None

    def left_unrefined(self, model: ir.Model) -> set[ir.Node]:
        """Returns the nodes that get no refinement.

        With no eager model behind a graph, its answer is the one that the kernels give.
        """
        ops = () if has_eager_source(model) else (self.fallback or self).refinements
        return {node for node in model.graph.all_nodes() if is_op(node, *ops)}

    def stand_in_for(self, value: ir.Value) -> DataType | None:
        """Returns the dtype in which it must store this value, if that is not the value's own."""
        return self.stand_ins.get(value.dtype) if value.dtype else None

    @functools.cached_property
    def fallback(self) -> "Backend | None":
        options = self.opset, self.unsupported_dtypes, self.op_dtypes, self.allow_narrowing
        return self.falls_back_on(*options) if self.falls_back_on else None

    def runs(self, node: ir.Node, signature: Signature, binding: Binding) -> bool:
        if is_op(node, "Constant") or not is_typed(node):
            return is_op(node, "Constant") or self.fallback is not None or not self.lacks(signature)
        modes = (f"{a.name}={a.value}" for a in node.attributes.values() if a.type in _MODES)
        given = (value is not None and value.name != "" for value in (*node.inputs, *node.outputs))
        key: tuple[Any, ...] = (signature.name, *modes, *given, len(node.inputs), *binding.items())
        if signature.schema.has_context_dependent_function:  # type: ignore[attr-defined]
            key += (str(dict(node.attributes)),)
        if key not in self._answers:
            self._answers[key] = (
                all(dtype in signature.allowed[name] for name, dtype in binding.items())
                and self._is_permitted(signature.name, signature, binding)
                and self.implements(node, signature, binding)
            )
        return self._answers[key]

    def runs_as_it_is(self, node: ir.Node) -> bool:
        signature = signature_of(node, self.opset)
        return signature is not None and self.runs(node, signature, signature.binding(node))

    def _is_permitted(self, op_type: str, signature: Signature, binding: Binding) -> bool:
        chosen = {
            name: dtype for name, dtype in binding.items() if len(signature.allowed[name]) > 1
        }
        if op_type in self.op_dtypes and chosen:
            # The op's dtype is that of its data: the first operand with a choice of dtypes.
            data = next(name for name in (*signature.inputs, *signature.outputs) if name in chosen)
            return chosen[data] in self.op_dtypes[op_type]
        return op_type in ONLY_STORE or set(chosen.values()).isdisjoint(self.unsupported_dtypes)

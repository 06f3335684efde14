"""What the engine asks of a model that it lowers. A source answers, and decides nothing."""

import abc
import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from ...comparison.baseline import Reference
from ...comparison.file import ModelReference
from ...errors import InputError
from ...formats.lowering_record import LoweringRecord
from ...formats.plan import EVERY_OP, ExportIds, OpId, PlannedScale, PrecisionPlan
from ...onnx.graph.contractions import Shapes
from ...onnx.legalization.backend import Backend
from ...origin import is_in_modules
from ..view.graph_view import GraphView
from ..view.ops import Op

HalfDtypes = Sequence[torch.dtype | None]


@dataclass(frozen=True)
class Lowered:
    """A model to which a plan was applied.

    Attributes:
        result: The ExportedProgram or the ONNXProgram that the user gets.
        graph: Its ONNX graph for the target, on which the tolerance is checked.
    """

    result: Any
    graph: ir.Model
    weight_share: float
    matmul_share: float


class Source(abc.ABC):
    """A model with its float32 ONNX graph, on which precision is decided.

    Attributes:
        reference: Runs that graph.
        ids: The id under which a plan names each op of ``view``. Ops with one id share a dtype.
        candidates: The ids of the ops that can run in half, in order.
        known_ids: All the ids that a plan may name.
        fingerprint: Tells the model from those that a plan does not fit.
        scaled: The ids of the ops that make or read a rescaled value.
        half_io: For each input and each output of the graph, its half dtype or None.
        states: How many of the graph's last outputs are the next values of its state.
        is_repair: Whether the given model had half in it already.
        has_eager: Whether the right answer is eager's, and not the graph's own.
        has_fixed_draws: Whether its graphs all draw the same random numbers, which are not eager's.
        export_ids: For a program, how its export names the same ops.
    """

    reference: ModelReference
    view: GraphView
    backend: Backend
    ids: Mapping[Op, OpId]
    candidates: list[OpId]
    known_ids: Collection[OpId]
    fingerprint: str
    scaled: Collection[OpId] = ()
    half_io: tuple[HalfDtypes, HalfDtypes]
    states: int = 0
    is_repair: bool
    has_eager: bool
    has_fixed_draws: bool = False
    export_ids: ExportIds | None = None

    @abc.abstractmethod
    def read(self, sample: Any, what: str) -> list[Any]:
        """Returns the flattened float32 arguments of one of the user's samples."""

    @abc.abstractmethod
    def case(self, arguments: list[Any], graph: ir.Model) -> Reference:
        """Returns the oracle for these arguments, which can also feed them to ``graph``."""

    @abc.abstractmethod
    def answer(self, arguments: list[Any]) -> list[Any] | None:
        """Runs the user's model. Returns None if the float32 graph is that model."""

    @abc.abstractmethod
    def as_result(self, leaves: list[Any]) -> Any:
        """Gives flattened outputs the structure of the model's result."""

    @abc.abstractmethod
    def is_pinned(self, op: OpId) -> bool:
        """Whether ``keep_float32`` selects the op."""

    @abc.abstractmethod
    def rescaled(self, scales: Collection[PlannedScale]) -> "Source":
        """Returns the same model with these regions scaled."""

    @abc.abstractmethod
    def apply(
        self, plan: PrecisionPlan, rounded_weights: Collection[ir.Value], floors: Mapping[Op, float]
    ) -> Lowered:
        """Carries out a plan that names each op singly. Its scales are in the model already.

        Args:
            rounded_weights: The weights to store in half even if a float32 op reads them.
            floors: For each op that applies a mask, what it raises that mask to if it is half.
        """

    @abc.abstractmethod
    def finish(self, lowered: Lowered, record: LoweringRecord, shapes: Shapes) -> None:
        """Stores the record in the result. ``shapes`` are those that the samples showed."""

    @abc.abstractmethod
    def sizes(self, lowered: Lowered) -> tuple[int, int]:
        """Returns the bytes of the given model and of the result, each as an ONNX file."""

    @abc.abstractmethod
    def given_graph(self) -> ir.Model:
        """Returns the graph that the result is timed against."""

    def gradients(self, arguments: list[Any]) -> dict[OpId, torch.Tensor] | None:
        """Returns each op's gradient of the relative error, or None without a backward pass."""
        return None

    def with_nodeless_ops(self, kept: dict[OpId, str]) -> dict[OpId, str]:
        """Adds to the float32 ops those that have no ONNX node and lie among them."""
        return kept

    def resolve(self, names: Iterable[OpId]) -> dict[OpId, OpId]:
        """Maps each op that a plan names, singly or by ``"*"``, to the entry that names it."""
        found: dict[OpId, OpId] = {}
        for module, name in names:
            if name == EVERY_OP:
                ops = [op for op in self.candidates if not module or is_in_modules(op[0], [module])]
            else:
                ops = [(module, name)] if (module, name) in self.known_ids else []
            if not ops:
                own = [other for path, other in self.candidates if path == module]
                near = difflib.get_close_matches(module, {path for path, _ in self.candidates})
                choices = f"ops {own}" if own else f"modules {near or 'of the model'}"
                raise InputError(
                    f"The plan names {name!r} in the module {module!r}, and the model has no such "
                    f"op. Use one of the {choices}."
                )
            found |= dict.fromkeys(ops, (module, name))
        return found

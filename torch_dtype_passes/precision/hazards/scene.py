"""What each hazard's analysis may look at."""

import functools
import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from ...fx.nodes import all_nodes, arguments_of, op_of
from ...fx.program_draft import ProgramDraft
from ...rules.lattice import name_of
from ...rules.schemas import aten
from ...rules.table import RULES
from ..candidates import Candidate
from ..ranges import Ranges

# Inputs that were not among the samples may give values this many times larger, or smaller.
HEADROOM = 4

SOFTMAXES = {aten.softmax, aten._softmax, aten._safe_softmax, aten.log_softmax, aten._log_softmax}
BOUNDED = SOFTMAXES | {aten.sin, aten.cos, aten.tanh, aten.sigmoid}
LOGARITHMS = {aten.log, aten.log2, aten.log10, aten.log1p}
NORMS = {aten.layer_norm, aten.native_layer_norm, aten.rms_norm, aten.instance_norm}
NORMS |= {aten.group_norm, aten.native_group_norm}


@dataclass(frozen=True, eq=False)
class Scene:
    draft: ProgramDraft
    candidates: Mapping[fx.Node, Candidate]
    ranges: Ranges
    half: torch.dtype
    rescaled: Collection[fx.Node] = ()  # These are small because others beside them were large.

    @functools.cached_property
    def nodes(self) -> list[fx.Node]:
        """Those of every graph, each graph in order."""
        return list(all_nodes(self.draft.root))

    @functools.cached_property
    def name(self) -> str:
        return name_of(self.half)

    @functools.cached_property
    def highest(self) -> float:
        return torch.finfo(self.half).max / HEADROOM

    @functools.cached_property
    def lowest(self) -> float:
        return torch.finfo(self.half).tiny

    def largest(self, node: fx.Node) -> float:
        return self.ranges.largest.get(node, 0.0)

    def exposure(self, node: fx.Node) -> float:
        """Its size as it compares with `highest`. A weight cannot grow, so it needs no headroom."""
        is_fixed = self.draft.read_only_weight(source_of(node)) is not None
        return self.largest(node) / (HEADROOM if is_fixed else 1)

    def is_given(self, node: fx.Node) -> bool:
        """Whether it is an input, of the program or of a subgraph, and no weight."""
        return node.op == "placeholder" and self.draft.weight(node) is None

    def is_learned_layer(self, node: fx.Node) -> bool:
        inputs = self.draft.inputs
        kinds = (inputs[operand].kind for operand in node.all_input_nodes if operand in inputs)
        return is_contraction(node) and InputKind.PARAMETER in kinds

    def constants_of(self, node: fx.Node) -> Iterator[float]:
        """The magnitudes of the numbers in a call that half would round."""
        if node not in self.candidates:
            return
        rule = self.candidates[node].plan.rule
        is_one_onnx_op = "first" in rule.results and not rule.hazard  # Its epsilon stays float32.
        for name, value in arguments_of(node).items():
            is_operand = name in rule.arguments and isinstance(value, int)
            if is_operand or (isinstance(value, float) and not is_one_onnx_op):
                yield abs(value)


def float_operands(node: fx.Node) -> list[fx.Node]:
    return [operand for operand in node.all_input_nodes if is_float(operand)]


def is_float(node: fx.Node) -> bool:
    """Or a tuple that starts with a float32 tensor."""
    value = node.meta.get("val")
    first = value[0] if isinstance(value, list | tuple) and value else value
    return getattr(first, "dtype", None) == torch.float32


def _work(node: fx.Node) -> str | None:
    op = op_of(node)
    return RULES[op].work if op is not None and op in RULES else None


def is_contraction(node: fx.Node) -> bool:
    return _work(node) == "contraction"


def moves_values(node: fx.Node) -> bool:
    return node.target is operator.getitem or _work(node) == "exact"


def source_of(node: fx.Node) -> fx.Node:
    """What computed these numbers, before they were reshaped or picked from."""
    while moves_values(node) and len(operands := float_operands(node)) == 1:
        node = operands[0]
    return node

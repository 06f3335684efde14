"""Leaves a functional program of ops that have a translation, if it can without a retrace."""

import logging
import operator
from collections.abc import Collection
from typing import Any

from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ...compat import onnx_exporter
from ...compat.operators import ASSERTIONS, OpOverload, is_composite
from ...compat.single_calls import NeedsWholeProgram
from ...fx.grad_regions import dissolve_grad_regions
from ...fx.nodes import SYMBOLIC, all_nodes, mutates, op_of
from ...fx.passes.decompose_calls import decompose_calls
from ...fx.passes.remove_simple_writes import remove_simple_writes
from ...fx.program_draft import ProgramDraft

_logger = logging.getLogger(__name__)


def decomposed(
    program: ExportedProgram, whole: Collection[Any], keeps_names: bool
) -> ExportedProgram:
    """Decomposes all ops but those in ``whole``.

    With ``keeps_names``, the outputs get the names of a retrace.
    """
    table = onnx_exporter.onnx_decompositions(whole)
    try:
        return without_retrace(program, table, whole, keeps_names)
    except NeedsWholeProgram as reason:
        _logger.debug("Retracing the program, because %s.", reason)
    return onnx_exporter.retrace(program, table)


def without_retrace(
    program: ExportedProgram, table: Any, whole: Collection[Any], keeps_names: bool
) -> ExportedProgram:
    draft = ProgramDraft(program)
    graph = draft.root.graph
    if any(spec.kind in (InputKind.TOKEN, InputKind.CUSTOM_OBJ) for spec in draft.inputs.values()):
        raise NeedsWholeProgram("it has side effects")
    dissolve_grad_regions(draft)
    for node in [node for node in graph.nodes if node.target in ASSERTIONS]:
        graph.erase_node(node)
    writes = [op for node in graph.nodes if mutates(node) and (op := op_of(node))]
    remove_simple_writes(draft)
    if write := next(filter(mutates, all_nodes(draft.root)), None):
        raise NeedsWholeProgram(f"{write.target} writes to an input, or to what has a view")
    decompose_calls(draft, table, whole)
    if keeps_names:
        _require_certain_names(graph, writes)
    _name_as_a_trace_does(graph)
    graph.eliminate_dead_code()
    return draft.finish()


def _base_name(node: fx.Node) -> str:
    op = op_of(node)
    return str(getattr(node.target if op is None else op.overloadpacket, "__name__", node.name))


def _require_certain_names(graph: fx.Graph, writes: list[OpOverload]) -> None:
    """Raises if only a retrace can tell an output's name.

    A name has a count in it, and a trace also counts nodes that it does not keep.

    It makes many an `add` of sizes, and makes each view of a written tensor twice.
    """
    if alias := next(filter(is_composite, writes), None):  # `true_divide_` is traced as `div`.
        raise NeedsWholeProgram(f"{alias} might get another name; output_names= avoids that")
    values = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    sizes = (size for value in values for size in getattr(value, "shape", [value]))
    is_dynamic = any(isinstance(size, SYMBOLIC) for size in sizes)
    for node in graph.output_node().all_input_nodes:
        is_part = node.target is operator.getitem
        is_view = is_part or getattr(node.target, "is_view", False)
        is_size = isinstance(node.meta.get("val"), SYMBOLIC)
        is_like_a_size = is_size or (not is_part and hasattr(operator, _base_name(node)))
        if (is_dynamic and is_like_a_size) or (writes and is_view):
            raise NeedsWholeProgram(
                f"the output {node.name!r} might get another name; output_names= avoids that"
            )


def _name_as_a_trace_does(graph: fx.Graph) -> None:
    """Renames the nodes as a retrace would.

    An ONNX output has the name of its node, and users fetch it by that.
    """
    names = fx.Graph()

    def take(wanted: str) -> str:
        return names.create_node("placeholder", wanted, name=wanted).name

    parts: dict[tuple[Any, ...], str] = {}  # A trace names each result at once, used or not.
    for node in graph.nodes:
        if node.op == "placeholder":
            take(node.name)
        elif node.target is operator.getitem and node.args in parts:
            node.name = parts.pop(node.args)
        elif node.op != "output":
            node.name = take(_base_name(node))
            if isinstance(results := node.meta.get("val"), list | tuple):
                parts |= {(node, index): take("getitem") for index in range(len(results))}

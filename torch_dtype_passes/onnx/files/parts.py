"""Splits a model into the core that can be run on tensors and judged, and what lies around it.

Around it are the ops on strings, sequences and maps of the interface, and a custom op at the end.
They stay as they are, and the tensors at their borders keep their dtypes.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ..graph.custom_ops import USER_FUNCTION, is_custom
from ..graph.nodes import (
    MOVES_VALUES,
    READS_SHAPE,
    DataType,
    constant_of,
    is_op,
    is_used,
    remove_unused_nodes,
    renamable,
    values_read,
)
from ..passes.inline_functions import InlineFunctions
from ..passes.make_names_unique import MakeNamesUnique
from .float32_form import hide_overridable_weights
from .normalize import infer_shapes


@dataclass(frozen=True)
class Parts:
    """Models that run one after another, and pass values by name. Most have only a core."""

    whole: ir.Model
    core: ir.Model
    before: ir.Model | None = None
    after: ir.Model | None = None

    @property
    def borders(self) -> set[str | None]:
        """Returns the names of the values that the outer parts read or make."""
        graphs = (part.graph for part in (self.before, self.after) if part)
        return {value.name for graph in graphs for value in (*graph.inputs, *graph.outputs)}

    def around(self, core: ir.Model) -> ir.Model:
        """Returns the whole model, with this core in the place of its own."""
        if self.core is self.whole:
            return core
        model, given = core.clone(), self.whole.graph
        graph, results = model.graph, {value.name: value for value in model.graph.outputs}
        own = {value.name: value for value in graph.inputs}
        known = {value.name: own.pop(value.name, _like(value)) for value in given.inputs}
        graph.inputs[:] = list(known.values())
        known |= _insert(self.before, graph, known)
        for name, value in own.items():
            value.replace_all_uses_with(known[name], replace_graph_outputs=True)
        known = results | known
        known |= _insert(self.after, graph, known)
        graph.outputs[:] = [known[value.name] for value in given.outputs]
        model.opset_imports.update(dict(self.whole.opset_imports) | dict(model.opset_imports))
        graph.sort()
        MakeNamesUnique()(model)
        return model


def split_into_parts(given: ir.Model, *, at_custom_ops: bool = True) -> Parts:
    interface = (*given.graph.inputs, *given.graph.outputs)
    has_custom_ops = at_custom_ops and any(is_custom(n, given) for n in given.graph.all_nodes())
    if not has_custom_ops and not any(map(holds_no_numbers, interface)):
        return Parts(given, given)
    model = given.clone()
    InlineFunctions()(model)
    infer_shapes(model)
    graph = model.graph
    first = _first_nodes(graph)
    last = _last_nodes(graph) | (_final_custom_ops(model) if has_custom_ops else set())

    def tensors(values: Iterable[ir.Value]) -> list[ir.Value]:
        return [value for value in dict.fromkeys(values) if not holds_no_numbers(value)]

    made = tensors(value for node in graph if node in first for value in node.outputs)
    read = (value for node in graph if node in last for value in values_read(node))
    needed = (value for value in read if value.producer() and constant_of(value) is None)
    results = tensors(v for v in (*graph.outputs, *needed) if v.producer() not in last)
    if not (first or last) or not results:
        return Parts(given, given)
    core = _part(model, made, results, kept=tensors(graph.inputs))
    made = [value for value in made if value.name in {v.name for v in core.graph.inputs}]
    rest = [value for value in graph.outputs if value not in results]
    before = _part(model, [], made) if made else None
    return Parts(model, core, before, _part(model, results, rest) if rest else None)


def holds_no_numbers(value: ir.Value) -> bool:
    """Whether it is a sequence, a map, an optional or a tensor of strings."""
    is_a_tensor = value.type is None or isinstance(value.type, ir.TensorType)
    return not is_a_tensor or value.dtype == DataType.STRING


def _first_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Returns the nodes between the inputs that hold no numbers and the first tensors."""
    values, found = set(filter(holds_no_numbers, graph.inputs)), set()
    for node in graph:
        if not values.isdisjoint(values_read(node)):
            found.add(node)
            values.update(filter(holds_no_numbers, node.outputs))
    return found


def _last_nodes(graph: ir.Graph) -> set[ir.Node]:
    values, found = set(filter(holds_no_numbers, graph.outputs)), set()
    for node in reversed(graph):
        if not values.isdisjoint(node.outputs):
            found.add(node)
            values.update(filter(holds_no_numbers, values_read(node)))
    return found


def _final_custom_ops(model: ir.Model) -> set[ir.Node]:
    """Returns the custom ops that have no function, if only moves follow, and those moves."""

    def lacks_a_function(node: ir.Node) -> bool:
        return is_custom(node, model) and USER_FUNCTION not in node.meta

    idle: set[ir.Node] = set()
    for node in reversed(model.graph):
        is_idle = lacks_a_function(node) or is_op(node, "Cast", *MOVES_VALUES, *READS_SHAPE)
        if is_idle and idle.issuperset(node.successors()):
            idle.add(node)
    found: set[ir.Node] = set()
    for node in model.graph:
        if node in idle and (lacks_a_function(node) or not found.isdisjoint(node.predecessors())):
            found.add(node)
    return found


def _part(
    model: ir.Model,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    kept: Collection[ir.Value] = (),
) -> ir.Model:
    """Copies what computes ``outputs``, with more ``inputs``. Unused ones go, unless ``kept``."""
    part = model.clone()
    graph, values = (
        part.graph,
        ir.convenience.create_value_mapping(part.graph, include_subgraphs=False),
    )
    graph.outputs[:] = [values[str(value.name)] for value in outputs]
    for value in (values[str(value.name)] for value in inputs if value.producer()):
        graph.inputs.append(fed := _like(value))
        value.replace_all_uses_with(fed, replace_graph_outputs=True)
        value.name = f"{value.name}_unused"
    if not kept:
        hide_overridable_weights(part)
    remove_unused_nodes(part)
    names = {value.name for value in kept}
    graph.inputs[:] = [value for value in graph.inputs if is_used(value) or value.name in names]
    return part


def _like(value: ir.Value) -> ir.Value:
    return ir.Value(
        name=value.name, type=value.type, shape=value.shape, doc_string=value.doc_string
    )


def _insert(
    part: ir.Model | None, graph: ir.Graph, known: dict[str | None, ir.Value]
) -> dict[str | None, ir.Value]:
    """Moves a copy of the part's nodes into the graph, and returns its outputs."""
    if part is None:
        return {}
    own = part.clone().graph
    outputs = {value.name: value for value in own.outputs if not value.is_graph_input()}
    own.outputs.clear()
    for value in own.inputs:
        value.replace_all_uses_with(known[value.name])
    for weight in [own.initializers.pop(name) for name in list(own.initializers)]:
        name, tensor = str(weight.name), weight.const_value
        while name in graph.initializers:  # The core has its own copy, perhaps in half.
            name += "_"
        if name != weight.name:
            weight.const_value = renamable(tensor)
            weight.name = name
        graph.register_initializer(weight)
    own.remove(nodes := list(own))
    graph.extend(nodes)
    return outputs

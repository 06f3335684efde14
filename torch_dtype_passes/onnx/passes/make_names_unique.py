"""Gives each value a name that no other value has, in any subgraph.

onnx-ir's NameFixPass lets a subgraph's value share its name with a later value of the outer graph,
and it gives a name to an optional output that was left out.
"""

import itertools

import onnx_ir as ir


class MakeNamesUnique(ir.passes.InPlacePass):
    """Renames inner values only. Inputs, outputs and weights keep their names."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graphs = list(model.graphs())
        interface = {*model.graph.inputs, *model.graph.outputs}
        interface.update(value for graph in graphs for value in graph.initializers.values())
        value_names = {value.name for value in interface}
        node_names: set[str | None] = set()
        suffixes = itertools.count()

        def claim(item: ir.Value | ir.Node, taken: set[str | None]) -> None:
            base = item.name
            while item.name in taken:
                item.name = f"{base}_{next(suffixes)}"
            taken.add(item.name)

        for graph in graphs:
            for node in graph:
                claim(node, node_names)
            for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
                if value.name and value not in interface:
                    claim(value, value_names)
        return ir.passes.PassResult(model, modified=next(suffixes) > 0)

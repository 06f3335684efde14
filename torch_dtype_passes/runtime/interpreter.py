"""Runs an ONNX graph one node at a time, so that a caller can watch or change each step.

Each node runs on onnxruntime's own kernel, and alike nodes share a session. A value lives until
its last reader has run, and a weight that lies in a file is only mapped.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..onnx.files.weights import LARGEST_IN_MEMORY
from ..onnx.graph.contractions import PRODUCTS
from ..onnx.graph.nodes import bodies, constant_of, is_op, values_read
from ..onnx.graph.random_numbers import fixed_draws
from .single_nodes import Run, SingleNodes

# Gets a node, an array for each of its inputs and a way to run it, and gives its results.
NodeHook = Callable[[ir.Node, list[Any], Run], list[Any]]
_Values = dict[ir.Value, Any]


def run_unchanged(node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
    return run(operands)


def is_float32(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float32


class OnnxInterpreter:
    """Runs a typed model that has no functions. Its random numbers are fixed."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._nodes, self._draws = model, SingleNodes(model), fixed_draws(model)
        self._last_read = {graph: _last_read(graph) for graph in model.graphs()}
        weights = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
        self._keeps = sum(t.nbytes for t in weights if t is not None) <= LARGEST_IN_MEMORY / 2
        self._stored: _Values = {}

    def __call__(self, inputs: Iterable[np.ndarray], step: NodeHook = run_unchanged) -> list[Any]:
        return self._run(self._model.graph, inputs, {}, step)

    def stored(self, value: ir.Value) -> Any:
        """Returns the array of a weight or a constant."""
        if (array := self._stored.get(value)) is None:
            array = constant_of(value).numpy()
            if self._keeps:
                self._stored[value] = array
        return array

    def _read(self, value: ir.Value | None, alive: _Values) -> Any:
        return None if value is None else alive[value] if value in alive else self.stored(value)

    def _run(
        self, graph: ir.Graph, inputs: Iterable[Any], alive: _Values, step: NodeHook
    ) -> list[Any]:
        alive.update(zip(graph.inputs, inputs, strict=False))
        for node in graph:
            operands = [self._read(value, alive) for value in node.inputs]
            results = step(node, operands, functools.partial(self._call, node, alive, step))
            alive.update(zip(node.outputs, results, strict=True))
            for value in self._last_read[graph].get(node, ()):
                alive.pop(value, None)
        return [self._read(value, alive) for value in graph.outputs]

    def _call(
        self, node: ir.Node, alive: _Values, step: NodeHook, operands: list[Any]
    ) -> list[Any]:
        def run(body: str, *inputs: Any) -> list[Any]:
            return self._run(node.attributes[body].as_graph(), inputs, alive, step)

        if is_op(node, "Constant"):
            return [self.stored(node.outputs[0])]
        if is_op(node, "If"):
            return run("then_branch" if operands[0].item() else "else_branch")
        if is_op(node, "Loop"):
            return _loop(node, operands, functools.partial(run, "body"))
        if is_op(node, "Scan") and (node.version or 0) > 8:
            return _scan(node, operands, functools.partial(run, "body"))
        if node in self._draws:
            shape = operands[0].shape if operands else node.attributes["shape"].as_ints()
            return [np.resize(self._draws[node], shape).astype(_numpy_dtype(node.outputs[0]))]
        if bodies(node):  # It runs whole, and nothing inside it is seen.
            operands = [self._read(value, alive) for value in values_read(node)]
        return self._nodes.run(node, operands, in_parallel=node.op_type.endswith(PRODUCTS))


def _last_read(graph: ir.Graph) -> dict[ir.Node, list[ir.Value]]:
    """Returns, for each node, the values of its own graph that nothing after it needs."""
    last = {value: node for node in graph for value in (*values_read(node), *node.outputs)}
    found: dict[ir.Node, list[ir.Value]] = {}
    for value, node in last.items():
        if value.graph is graph and not value.is_graph_output():
            found.setdefault(node, []).append(value)
    return found


def _numpy_dtype(value: ir.Value) -> Any:
    return (value.dtype or ir.DataType.FLOAT).numpy()


def _stacked(value: ir.Value, parts: Sequence[Any], axis: int = 0) -> np.ndarray:
    if parts:
        return np.stack(parts, axis)
    sizes = [size if isinstance(size, int) else 0 for size in value.shape or ()]
    return np.empty([0, *sizes[1:]], _numpy_dtype(value))


def _loop(node: ir.Node, operands: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
    (trips, condition), carried = [*operands, None, None][:2], operands[2:]
    goes_on, rows = np.array(True) if condition is None else condition, []
    for trip in itertools.count() if trips is None else range(int(trips.item())):
        if not goes_on.item():  # onnxruntime obeys the body even if the node has no condition.
            break
        goes_on, *results = body(np.array(trip), goes_on, *carried)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    scanned = enumerate(node.outputs[len(carried) :])
    return [*carried, *(_stacked(value, [row[i] for row in rows]) for i, value in scanned)]


def _scan(node: ir.Node, operands: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
    def option(name: str, position: int) -> int:
        given = node.attributes.get_ints(f"scan_{name}", ())
        return given[position] if given else 0

    count = len(operands) - node.attributes["num_scan_inputs"].as_int()
    carried, rows = operands[:count], []
    columns = [
        np.moveaxis(x, option("input_axes", i), 0)[:: 1 - 2 * option("input_directions", i)]
        for i, x in enumerate(operands[count:])
    ]
    for items in zip(*columns, strict=True):
        results = body(*carried, *map(np.array, items))
        carried = results[:count]
        rows.append(results[count:])
    for i, value in enumerate(node.outputs[count:]):
        parts = [row[i] for row in rows][:: 1 - 2 * option("output_directions", i)]
        carried.append(_stacked(value, parts, option("output_axes", i)))
    return carried

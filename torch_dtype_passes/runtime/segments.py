"""Cuts a graph into pieces that run one after another, so that few values are alive at once."""

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from ..onnx.files.weights import LARGEST_SMALL_WEIGHT
from ..onnx.graph.nodes import bodies, is_op, values_read
from ..targets.onnxruntime_cpu.session import new_session, tensor_from_ort, tensor_to_ort
from .errors import explained
from .feeds import fits_a_tensor
from .python_nodes import run_in_python, runs_in_python

_MOST_NODES = 192
_MOST_BYTES = 256 << 20
_FOLDED = ("Cast", "Identity", "Mul", "Transpose")  # What the roundings do to a weight.
_serialized = functools.lru_cache(maxsize=32)(ir.serde.serialize_function)


@dataclass
class Segment:
    model: ir.Model
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    embedded: list[ir.Value]
    outputs: list[ir.Value]
    finished: set[ir.Value]  # What no later segment reads.

    def run(self, feeds: Mapping[Any, Any]) -> Sequence[Any]:
        """Computes the outputs. They and the feeds, which go by name, are OrtValues."""
        if runs_in_python(self.nodes[0]):
            (node,) = self.nodes
            operands = (tensor_from_ort(feeds[value.name]) for value in values_read(node))
            results = dict(zip(node.outputs, run_in_python(node, operands), strict=True))
            return [tensor_to_ort(results[value]) for value in self.outputs]
        try:
            return list(self._session.run_with_ort_values(None, feeds))
        except Exception as error:  # onnxruntime's errors share no other base class.
            name = re.search(r"(?:Name:'|Node \()([^')]+)", str(error))
            named = (node for node in self.nodes if name and node.name == name[1])
            raise explained(error, next(named, None)) from error

    @functools.cached_property
    def _session(self) -> Any:
        view: Any = ir.GraphView(
            self.inputs, self.outputs, nodes=self.nodes, initializers=self.embedded, name="segment"
        )
        opsets = [onnx.helper.make_opsetid(*item) for item in self.model.opset_imports.items()]
        graph = ir.serde.serialize_graph(view)
        called = self.model.functions.keys() & {
            node.op_identifier() for node in ir.traversal.RecursiveGraphIterator(view)
        }
        proto = onnx.helper.make_model(
            graph,
            opset_imports=opsets,
            ir_version=max(self.model.ir_version, 8),  # The first with functions.
            functions=[_serialized(self.model.functions[name]) for name in called],
        )
        return new_session(proto.SerializeToString())


def _is_embedded(value: ir.Value) -> bool:
    """Whether a weight goes into the segment's proto.

    Larger ones are fed if they can be, since a proto holds only 2 GB.
    """
    if not value.is_initializer() or value.const_value is None:
        return False
    # A constant matrix is packed and summed in another order, which the interpreter's are not.
    is_small = value.const_value.size <= LARGEST_SMALL_WEIGHT and len(value.const_value.shape) < 2
    return is_small or not fits_a_tensor(value)


def _known_bytes(value: ir.Value) -> int:
    # An unknown size counts as a typical batch or length.
    return 4 * math.prod(n if isinstance(n, int) else 32 for n in value.shape or ())


def _groups(graph: ir.Graph, last_reader: dict[ir.Value, int]) -> Iterator[list[ir.Node]]:
    group: list[ir.Node] = []
    size = keep_until = 0
    for position, node in enumerate(graph):
        if runs_in_python(node):
            yield from filter(None, (group, [node]))
            group, size = [], 0
            continue
        group.append(node)
        for value in node.outputs:
            size += _known_bytes(value)
            if not isinstance(value.type, ir.TensorType):  # Only tensors can cross a cut.
                keep_until = max(keep_until, last_reader.get(value, 0))
        if (len(group) >= _MOST_NODES or size >= _MOST_BYTES) and position >= keep_until:
            yield group
            group, size = [], 0
    if group:
        yield group


def split(model: ir.Model, wanted: Collection[ir.Value] = ()) -> list[Segment]:
    """Segments that between them return the graph's outputs and the ``wanted`` values."""
    graph = model.graph
    last_reader = {value: i for i, node in enumerate(graph) for value in values_read(node)}
    last_reader |= dict.fromkeys(graph.outputs, len(graph))
    segments, end = [], 0
    for nodes in _groups(graph, last_reader):
        end += len(nodes)
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = list(dict.fromkeys(v for node in nodes for v in values_read(node) if v not in made))
        embedded = [] if runs_in_python(nodes[0]) else list(filter(_is_embedded, read))
        inputs = list(itertools.filterfalse(set(embedded).__contains__, read))
        outputs = [value for value in made if value in wanted or last_reader.get(value, -1) >= end]
        finished = {value for value in (*inputs, *outputs) if last_reader.get(value, -1) < end}
        if outputs:
            segments.append(Segment(model, nodes, inputs, embedded, outputs, finished))
    return segments


def whole(model: ir.Model) -> tuple[Segment | None, Segment]:
    """Splits the graph into what follows from the weights alone, and the rest.

    The rest holds its weights.
    """
    graph, fixed = model.graph, set(model.graph.initializers.values())
    once: dict[ir.Node, None] = {}
    for node in graph:
        is_plain = not bodies(node) and all(map(fits_a_tensor, node.outputs))
        if (
            node.inputs
            and is_plain
            and is_op(node, *_FOLDED)
            and fixed.issuperset(values_read(node))
        ):
            fixed.update(node.outputs)
            once[node] = None
    rest = [node for node in graph if node not in once]
    read = dict.fromkeys([*(value for node in rest for value in values_read(node)), *graph.outputs])
    inputs = [value for value in graph.inputs if value not in fixed]
    results = list(
        dict.fromkeys(value for value in graph.outputs if value.producer() and value not in fixed)
    )
    main = Segment(model, rest, inputs, [value for value in read if value in fixed], results, set())
    weights = list(
        dict.fromkeys(v for node in once for v in values_read(node) if v.is_initializer())
    )
    made = [value for value in main.embedded if value.producer()]
    return Segment(model, list(once), [], weights, made, set()) if made else None, main

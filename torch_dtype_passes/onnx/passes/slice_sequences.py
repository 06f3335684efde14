"""Takes the parts of a split without a sequence, which backends lack in some or all dtypes.

    parts = SplitToSequence(x, size)
    y = SequenceAt(parts, 1)                ->      y = Slice(x, size, 2 * size)

With ``keep_static``, it leaves the splits of which the optimizer makes one Split.
"""

import onnx_ir as ir

from ..graph.builder import Builder
from ..graph.nodes import DataType, constant_of, is_op, operand


class SliceSequences(ir.passes.InPlacePass):
    def __init__(self, *, keep_static: bool = False) -> None:
        super().__init__()
        self._keep_static = keep_static

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        splits = [
            node
            for node in model.graph.all_nodes()
            if _is_read_part_by_part(node)
            and not (self._keep_static and constant_of(operand(node, 1)) is not None)
        ]
        for node in splits:
            _slice_each_part(node)
        return ir.passes.PassResult(model, bool(splits))


def _position(reader: ir.Node) -> int:
    tensor = constant_of(operand(reader, 1)) if is_op(reader, "SequenceAt") else None
    return -1 if tensor is None else int(tensor.numpy().item())


def _is_read_part_by_part(node: ir.Node) -> bool:
    return (
        is_op(node, "SplitToSequence")
        and len(node.inputs) == 2
        and operand(node, 1).dtype == DataType.INT64
        and _has_one_size(node) is not None
        and not node.outputs[0].is_graph_output()
        and all(_position(r) >= 0 and r.graph is node.graph for r in node.outputs[0].consumers())
    )


def _has_one_size(node: ir.Node) -> bool | None:
    """Whether a split has one size for all parts, and not one for each.

    Returns None if the graph does not say.
    """
    sizes = operand(node, 1)
    if is_op(sizes.producer(), "Concat"):
        return False
    tensor = constant_of(sizes)
    shape = sizes.shape if tensor is None else tensor.shape
    return None if shape is None else not len(shape)


def _slice_each_part(node: ir.Node) -> None:
    x, sizes, readers = operand(node), operand(node, 1), node.outputs[0].consumers()
    op = Builder(node, DataType.INT64)

    def start(position: int) -> ir.Value:
        if _has_one_size(node):
            return op("Mul", sizes, [position])
        return (
            op("ReduceSum", op("Slice", sizes, [0], [position])) if position else op.constant([0])
        )

    axes = [node.attributes.get_int("axis", 0)]
    parts = [
        op("Slice", x, start(position), start(position + 1), axes, to_dtype=x.dtype)
        for position in map(_position, readers)
    ]
    assert node.graph is not None
    results = [reader.outputs[0] for reader in readers]
    ir.convenience.replace_nodes_and_values(node.graph, node, [*readers, node], [], results, parts)

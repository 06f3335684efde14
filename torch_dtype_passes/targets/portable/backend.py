"""The target "onnx": all that the schemas allow, but for the forms that onnxruntime gets wrong."""

from types import MappingProxyType

import onnx_ir as ir

from ...formats.keys import MENDED_KEY
from ...onnx.graph.builder import Builder
from ...onnx.graph.nodes import DataType, constant_of, operand
from ...onnx.legalization.backend import Backend
from .fusion_guards import FUSION_GUARDS


def pad_empty_bools(reduction: ir.Node) -> None:
    """Pads an axis that may be empty with a neutral bool.

    onnxruntime cannot reduce no bools at all.
    """
    x, given = operand(reduction), reduction.inputs[1] if len(reduction.inputs) > 1 else None
    if x.dtype != DataType.BOOL or x.shape is None or MENDED_KEY in reduction.metadata_props:
        return
    chosen = constant_of(given) if given else None
    axes = [] if chosen is None else chosen.numpy().tolist()
    if not axes and (
        reduction.attributes.get_int("noop_with_empty_axes") or (given and chosen is None)
    ):
        return
    sizes = {axis: x.shape[axis] for axis in axes or range(len(x.shape))}
    if short := [axis for axis, size in sizes.items() if not isinstance(size, int) or not size]:
        op = Builder(reduction)
        pads = op.constant([0] * len(short) + [1] * len(short), DataType.INT64)
        neutral = reduction.op_type == "ReduceMin"
        reduction.replace_input_with(
            0, op("Pad", x, pads, neutral, op.constant(short, DataType.INT64))
        )
        reduction.metadata_props[MENDED_KEY] = "1"


def expand_attention_mask(attention: ir.Node) -> None:
    """Expands the mask over the queries.

    ONNX lets it broadcast, but onnxruntime wants a row for each.
    """
    query, mask = operand(attention), attention.inputs[3] if len(attention.inputs) > 3 else None
    if mask is None:
        return
    rows, queries = (next(iter(list(v.shape or ())[-2:-1]), None) for v in (mask, query))
    if (rows is not None and rows == queries) or MENDED_KEY in attention.metadata_props:
        return
    op = Builder(attention, DataType.INT64)
    shape = op("Concat", op("Shape", query, start=-2, end=-1), [1], axis=0)
    attention.replace_input_with(3, op("Expand", mask, shape, to_dtype=mask.dtype))
    attention.metadata_props[MENDED_KEY] = "1"


class Portable(Backend):
    workarounds = MappingProxyType(
        {
            **FUSION_GUARDS,
            "Attention": expand_attention_mask,
            "ReduceMax": pad_empty_bools,
            "ReduceMin": pad_empty_bools,
        }
    )

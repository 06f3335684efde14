"""How a factor on an op's operands comes out in its result. The tables name arguments."""

import operator
from typing import Any

from torch import fx

from ..fx.nodes import arguments_of, op_of
from ..rules.schemas import aten, overloads, parameters


def _table(rows: dict[str, Any]) -> dict[Any, Any]:
    """For each overload of the ops that a key lists, the row's value."""
    return {
        op: value
        for names, value in rows.items()
        for name in names.split()
        if hasattr(aten, name)
        for op in overloads(getattr(aten, name))
        if op is not aten.view.dtype
    }


# If all of these arguments have one factor, so has the result.
_ALIKE = _table(
    {
        """alias clone contiguous detach lift_fresh_copy view _unsafe_view view_as reshape
        reshape_as flatten unflatten squeeze unsqueeze expand expand_as broadcast_to permute
        transpose t numpy_T mT movedim select slice narrow split split_with_sizes chunk unbind flip
        roll repeat tile repeat_interleave tril triu index index_select gather pixel_shuffle
        pixel_unshuffle dropout feature_dropout neg abs relu leaky_relu prelu sum mean cumsum amax
        amin std max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d upsample_nearest1d
        upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
        upsample_bicubic2d reflection_pad1d reflection_pad2d replication_pad1d
        replication_pad2d""": ("self", "input"),
        "add sub rsub maximum minimum where": ("self", "other"),
        "cat concat stack": ("tensors",),
        "clamp clip clamp_min clamp_max": ("self", "min", "max"),
        "masked_fill pad constant_pad_nd": ("self", "value"),
        "index_add": ("self", "source"),
        "slice_scatter select_scatter scatter_add copy": ("self", "src"),
        "index_put": ("self", "values"),
        "embedding": ("weight",),
        "scaled_dot_product_attention": ("value",),
    }
)
# The factors of the first arguments multiply, and the last is added to that product.
_PRODUCTS = _table(
    {
        "mul matmul linalg_matmul": (("self", "other"), None),
        "mm bmm": (("self", "mat2"), None),
        "addmm": (("mat1", "mat2"), "self"),
        """linear convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d
        conv_transpose3d""": (("input", "weight"), "bias"),
    }
)
_POWERS = _table({"square var": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1})
# These take the factor out, if their epsilon has its square.
_NORMS = _table({"layer_norm group_norm rms_norm instance_norm": True})
# These read only the shape or the dtype.
_BLIND = _table(
    {"sym_size zeros_like ones_like full_like empty_like new_zeros new_ones new_full": True}
)


def alike_arguments(node: fx.Node) -> list[str] | None:
    """The arguments that share the result's factor, or None if the op is not of that kind."""
    op = op_of(node)
    if op is aten.linalg_vector_norm.default and arguments_of(node).get("ord") != 0:
        return ["self"]
    names = [name for name in _ALIKE.get(op, ()) if op is not None and name in parameters(op)]
    return names if names and op is not aten.where.default else None


def is_part(node: fx.Node) -> bool:
    return node.target is operator.getitem and alike_arguments(node.all_input_nodes[0]) is not None


def product_arguments(node: fx.Node) -> tuple[dict[str, int], str | None] | None:
    """The factors, each with its power, and the term that is added."""
    op = op_of(node)
    if op in (aten.div.Tensor, aten.div.Scalar):
        return {"self": 1, "other": -1}, None
    if op not in _PRODUCTS:
        return None
    factors, term = _PRODUCTS[op]
    return dict.fromkeys(factors, 1), term


def power_of(node: fx.Node) -> float | None:
    exponent = node.args[1] if op_of(node) is aten.pow.Tensor_Scalar else _POWERS.get(op_of(node))
    return exponent if isinstance(exponent, int | float) else None


def is_norm(node: fx.Node) -> bool:
    return op_of(node) in _NORMS and arguments_of(node).get("running_mean") is None


def is_blind(node: fx.Node) -> bool:
    return op_of(node) in _BLIND

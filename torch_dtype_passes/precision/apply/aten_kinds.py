"""How a factor on an aten op's arguments comes out in its result, for rescaling a program.

An op that is not listed gets its operands back unscaled.

A name covers every overload of the op. ``max.dim`` names one, and takes precedence.
"""

import functools
import operator

from torch import fx

from ...compat.operators import OpOverload
from ...fx.nodes import arguments_of, op_of, packet_of
from ...rules.schemas import as_aten, parameters
from ..view.kinds import Kind, Role

_NAMES = {
    Kind.SIZE: "sym_size sym_numel",
    Kind.FILL: """empty zeros ones full scalar_tensor eye rand randn hann_window hamming_window
        blackman_window kaiser_window empty_like zeros_like ones_like full_like rand_like randn_like
        new_empty new_zeros new_ones new_full""",
    Kind.MOVE: """alias clone contiguous detach lift_fresh_copy positive conj_physical
        _conj_physical view _unsafe_view view_as reshape reshape_as flatten unflatten ravel squeeze
        unsqueeze expand expand_as broadcast_to permute transpose t numpy_T mT movedim moveaxis
        swapaxes swapdims select slice narrow split split_with_sizes chunk unbind tensor_split
        as_strided unfold diag diagonal diagonal_copy linalg_diagonal
        flip roll repeat tile repeat_interleave tril triu pad
        constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
        replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle im2col dropout
        feature_dropout upsample_nearest1d upsample_nearest2d upsample_nearest3d
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d index
        _unsafe_index index_select gather take take_along_dim embedding masked_select""",
    Kind.JOIN: """cat concat concatenate stack hstack vstack dstack row_stack column_stack
        block_diag where fill copy masked_fill masked_scatter index_fill index_copy index_put
        _unsafe_index_put scatter select_scatter slice_scatter diagonal_scatter put""",
    Kind.SIGN: "neg negative abs absolute relu",
    Kind.CLAMP: """maximum minimum max.other min.other fmax fmin clamp clamp_min clamp_max clip""",
    Kind.EXTREME: """amax amin aminmax max min median nanmedian max_pool1d max_pool2d max_pool3d
        max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices
        adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d""",
    Kind.ADD: "add sub subtract rsub scatter_add index_add",
    Kind.MULTIPLY: "mul multiply outer ger kron deg2rad rad2deg",
    Kind.DIVIDE: "div divide true_divide",
    Kind.POWER: "square sqrt rsqrt reciprocal pow.Tensor_Scalar var std",
    Kind.SLOPE: "leaky_relu prelu _prelu_kernel rrelu",
    Kind.SUM: "sum nansum trace",
    Kind.SCAN: "cumsum",
    Kind.MEAN: """mean nanmean avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d
        adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
        upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa col2im""",
    Kind.LENGTH: "norm linalg_vector_norm linalg_norm dist",
    Kind.NORM: "layer_norm native_layer_norm group_norm native_group_norm rms_norm instance_norm",
    Kind.SAMPLE: "grid_sampler grid_sampler_2d grid_sampler_3d",
    Kind.PRODUCT: """mm bmm mv dot vdot matmul linalg_matmul addmm addbmm baddbmm addmv linear
        bilinear tensordot inner einsum linalg_multi_dot convolution conv1d conv2d conv3d
        conv_transpose1d conv_transpose2d conv_transpose3d _int_mm _weight_int8pack_mm
        _grouped_mm""",
    Kind.ATTENTION: "scaled_dot_product_attention",
    # These overloads do not pass a factor on, though their op does.
    Kind.OTHER: """max.dim min.dim median.dim nanmedian.dim where.default view.dtype div.Tensor_mode
        div.Scalar_mode divide.Tensor_mode divide.Scalar_mode scatter.reduce
        scatter.value_reduce""",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "var": 2, "std": 1}

_DATA = """self input x other tensors src source value values min max mat mat1 mat2
    vec vec2 batch1 batch2 input1 input2""".split()
_ROLES = {
    **dict.fromkeys(_DATA, Role.DATA),
    "weight": Role.WEIGHT,
    "bias": Role.BIAS,
}
# Where an argument's name alone would mislead.
_ROLES_IN = {
    name: roles
    for names, roles in {
        "addmm addbmm baddbmm addmv": {"self": Role.BIAS},
        "div divide true_divide": {"other": Role.DIVISOR},
        "embedding": {"weight": Role.DATA},
        "expand_as view_as reshape_as": {"other": Role.OTHER},
    }.items()
    for name in names.split()
}


@functools.cache
def roles_of(op: OpOverload) -> dict[str, Role]:
    """Returns the role of each argument, by its name."""
    roles = _ROLES | _ROLES_IN.get(op.overloadpacket.__name__, {})
    return {name: roles.get(name, Role.OTHER) for name in parameters(op)}


def aten_kind(node: fx.Node) -> Kind:
    if (op := op_of(node)) is None or (op := as_aten(op)).namespace != "aten":
        return Kind.OTHER
    arguments = arguments_of(node)
    kind = _KINDS.get(op.__name__, _KINDS.get(op.overloadpacket.__name__, Kind.OTHER))
    has_statistics = isinstance(node.meta.get("val"), tuple | list) or arguments.get("running_mean")
    counts_elements = arguments.get("ord") == 0
    return Kind.OTHER if counts_elements or (kind is Kind.NORM and has_statistics) else kind


def only_moves_values(node: fx.Node) -> bool:
    return node.target is operator.getitem or aten_kind(node) is Kind.MOVE


def power_of(node: fx.Node) -> float | None:
    if aten_kind(node) is not Kind.POWER:
        return None
    exponent = _POWERS.get(packet_of(node).__name__, arguments_of(node).get("exponent"))
    return exponent if isinstance(exponent, int | float) else None

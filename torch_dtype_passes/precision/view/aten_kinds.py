"""The kind of each aten op, and the role of each of its arguments.

A name covers every overload of the op. ``max.dim`` names one, and takes precedence.
"""

import functools

from ...compat.operators import OpOverload
from ...rules.schemas import grouped_mm_of_transformers, parameters
from .kinds import Kind, Role

_POLYNOMIALS = " ".join(
    f"special_{shifted}chebyshev_polynomial_{kind}"
    for shifted in ("", "shifted_")
    for kind in "tuvw"
)
_NAMES = {
    Kind.SIZE: "sym_size sym_numel",
    Kind.RANGE: "arange linspace",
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
    Kind.CAST: "_to_copy to type_as item _local_scalar_dense",
    Kind.SIGN: "neg negative abs absolute relu",
    Kind.CLAMP: """maximum minimum max.other min.other fmax fmin clamp clamp_min clamp_max clip""",
    Kind.EXTREME: """amax amin aminmax max min median nanmedian max_pool1d max_pool2d max_pool3d
        max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices
        adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d""",
    Kind.RANK: """max.dim min.dim median.dim nanmedian.dim sort topk kthvalue mode cummax cummin
        argmax argmin argsort multinomial bucketize searchsorted histc""",
    Kind.ROUND: """ceil floor round trunc fix special_round sign sgn floor_divide div.Tensor_mode
        div.Scalar_mode divide.Tensor_mode divide.Scalar_mode""",
    Kind.COMPARE: """eq ne lt le gt ge not_equal less less_equal greater greater_equal isnan isinf
        isfinite isposinf isneginf isreal signbit logical_and logical_or logical_xor logical_not
        isin isclose any all nonzero nonzero_static where.default count_nonzero heaviside""",
    Kind.ADD: "add sub subtract rsub scatter_add index_add",
    Kind.MULTIPLY: "mul multiply outer ger kron deg2rad rad2deg",
    Kind.DIVIDE: "div divide true_divide",
    Kind.POWER: "square sqrt rsqrt reciprocal pow.Tensor_Scalar",
    Kind.SLOPE: "leaky_relu prelu _prelu_kernel rrelu",
    Kind.EXP: "exp exp2 expm1 special_exp2 special_expm1 pow.Scalar",
    Kind.LOG: "log log2 log10 log1p special_log1p",
    Kind.SQUASH: "tanh sigmoid special_expit hardsigmoid erf special_erf",
    Kind.SINE: "sin cos",
    Kind.WRAP: "tan remainder fmod frac polar",
    Kind.SUM: "sum nansum trace",
    Kind.SCAN: "cumsum",
    Kind.SUM_OF_POWERS: "prod cumprod linalg__powsum",
    Kind.MEAN: """mean nanmean avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d
        adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
        upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa col2im""",
    Kind.LENGTH: "norm linalg_vector_norm linalg_norm dist",
    Kind.SPREAD: "var std",
    Kind.LOG_SUM_EXP: "logsumexp special_logsumexp logcumsumexp logaddexp logaddexp2",
    Kind.SOFTMAX: "softmax special_softmax _softmax _safe_softmax",
    Kind.LOG_SOFTMAX: "log_softmax special_log_softmax _log_softmax",
    Kind.NORM: "layer_norm native_layer_norm group_norm native_group_norm rms_norm instance_norm",
    Kind.SAMPLE: "grid_sampler grid_sampler_2d grid_sampler_3d",
    Kind.PRODUCT: """mm bmm mv dot vdot matmul linalg_matmul addmm addbmm baddbmm addmv linear
        bilinear tensordot inner einsum linalg_multi_dot convolution conv1d conv2d conv3d
        conv_transpose1d conv_transpose2d conv_transpose3d _int_mm _weight_int8pack_mm
        _grouped_mm""",
    Kind.ATTENTION: "scaled_dot_product_attention",
    Kind.FUSED: "lstm gru rnn_tanh rnn_relu",
    Kind.OTHER: f"""view.dtype pow float_power ldexp frexp lerp addcmul addcdiv addr cross
        linalg_cross hypot nextafter gcd lcm copysign angle complex nan_to_num
        bitwise_not bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
        __and__ __or__ __xor__ __lshift__ __rshift__
        acos acosh asin asinh atan atan2 atanh arccos arccosh arcsin arcsinh arctan arctan2 arctanh
        cosh sinh digamma erfc erfinv i0 igamma igammac lgamma logit mvlgamma polygamma sinc xlogy
        special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
        special_digamma special_entr special_erfc special_erfcx special_erfinv special_gammainc
        special_gammaincc special_gammaln special_i0 special_i0e special_i1 special_i1e
        special_log_ndtr special_logit special_modified_bessel_i0 special_modified_bessel_i1
        special_modified_bessel_k0 special_modified_bessel_k1 special_multigammaln special_ndtr
        special_ndtri special_polygamma special_psi special_scaled_modified_bessel_k0
        special_scaled_modified_bessel_k1 special_sinc special_spherical_bessel_j0 special_xlog1py
        special_xlogy special_zeta {_POLYNOMIALS} special_hermite_polynomial_h
        special_hermite_polynomial_he special_laguerre_polynomial_l special_legendre_polynomial_p
        relu6 hardtanh threshold hardshrink softshrink celu elu selu gelu glu hardswish log_sigmoid
        mish silu softplus gelu_backward logit_backward sigmoid_backward silu_backward
        tanh_backward threshold_backward _softmax_backward_data native_dropout_backward
        native_dropout mse_loss smooth_l1_loss kl_div l1_loss huber_loss soft_margin_loss
        binary_cross_entropy
        binary_cross_entropy_with_logits poisson_nll_loss margin_ranking_loss nll_loss nll_loss_nd
        nll_loss_forward cross_entropy_loss var_mean std_mean cosine_similarity
        pairwise_distance batch_norm native_batch_norm _native_batch_norm_legit
        _native_batch_norm_legit_no_training _native_batch_norm_legit_functional scatter_reduce
        scatter.reduce scatter.value_reduce index_reduce embedding_bag normal bernoulli
        cdist _cdist_forward pdist _pdist_forward linalg_inv linalg_inv_ex inverse linalg_solve
        _linalg_solve_ex linalg_solve_triangular linalg_cholesky linalg_cholesky_ex cholesky
        cholesky_solve cholesky_inverse linalg_slogdet _linalg_slogdet slogdet triangular_solve
        linalg_lu linalg_lu_factor_ex linalg_lu_solve lu_unpack""",
}
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "var": 2, "std": 1}

_DATA = """self input x other tensors src source value values min max mat mat1 mat2
    vec vec2 batch1 batch2 input1 input2 s""".split()
_ROLES = {
    **dict.fromkeys(_DATA, Role.DATA),
    **dict.fromkeys(("query", "key"), Role.SCORED),
    **dict.fromkeys(("weight", "params"), Role.WEIGHT),
    "bias": Role.BIAS,
    "attn_mask": Role.MASK,
    "grid": Role.COORDINATES,
}
# Where an argument's name alone would mislead.
_ROLES_IN = {
    name: roles
    for names, roles in {
        "addmm addbmm baddbmm addmv": {"self": Role.BIAS},
        "div divide true_divide": {"other": Role.DIVISOR},
        "embedding": {"weight": Role.DATA},
        "expand_as view_as reshape_as type_as to": {"other": Role.OTHER},
    }.items()
    for name in names.split()
}


def name_of(op: OpOverload) -> str:
    return op.overloadpacket.__name__


def kind_of(op: OpOverload) -> Kind | None:
    """None for an op that the table does not know."""
    if op.namespace != "aten":
        return Kind.PRODUCT if op is grouped_mm_of_transformers() else None
    return KINDS.get(op.__name__, KINDS.get(name_of(op)))


@functools.cache
def roles_of(op: OpOverload) -> dict[str, Role]:
    """The role of each argument, by its name."""
    if kind_of(op) in (Kind.SIZE, Kind.RANGE, Kind.FILL):  # They read a shape at most.
        return {name: Role.DATA if name == "s" else Role.OTHER for name in parameters(op)}
    roles = _ROLES | _ROLES_IN.get(name_of(op), {})
    return {name: roles.get(name, Role.OTHER) for name in parameters(op)}

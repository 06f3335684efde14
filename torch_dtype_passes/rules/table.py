"""The promotion rule of each aten overload.

A row lists op names. It covers each of their overloads, and the in-place and ``out=`` forms, with
the argument names that the overload has. A later row replaces an earlier one.
"""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from ..compat.operators import OpOverload, OpOverloadPacket
from ..errors import InputError
from . import variants
from .rule import Rule
from .schemas import (
    aten,
    functional_form,
    grouped_mm_of_transformers,
    overloads,
    parameters,
    written_arguments,
)

_X = ("self", "input", "x")
_XY = (*_X, "other")
_MATRICES = (
    *_XY,
    *["mat", "mat1", "mat2", "vec", "vec1", "vec2", "tensor", "batch1", "batch2", "tensors"],
)
_AFFINE = ("input", "weight", "bias", "running_mean", "running_var")
_PLUS_PRODUCT = Rule(
    ("self", "tensor1", "tensor2"),
    unrounded=("value",),
    hazard="overflow",
    variant=variants.scaled_term,
)
_SYSTEM = Rule(("self", "A", "B", "input2", "LU", "LU_data"), hazard="cancellation")
_POLYNOMIALS = " ".join(
    [f"special_{s}chebyshev_polynomial_{kind}" for s in ("", "shifted_") for kind in "tuvw"]
)

_ROWS: list[tuple[Rule, str]] = [
    # Elementwise arithmetic
    (
        Rule(_XY),
        """add sub subtract rsub remainder fmod frac hypot nextafter gcd lcm igamma igammac
        logaddexp logaddexp2 special_gammainc special_gammaincc""",
    ),
    (Rule(_XY, unrounded=("other",)), "mul multiply"),
    (
        Rule(_XY, "int_to_float", unrounded=("other",), variant=variants.division),
        "div divide true_divide",
    ),
    (Rule(_XY, unrounded=("other",), hazard="step"), "floor_divide"),
    (Rule(("self", "exponent")), "pow"),
    (Rule(("self", "exponent"), "double"), "float_power"),
    (Rule(_X, "bool_to_long"), "square"),
    (Rule(_XY, "int_to_float", variant=variants.ldexp), "ldexp"),
    (Rule(("self", "end", "weight"), unrounded=("weight",), variant=variants.lerp), "lerp"),
    (_PLUS_PRODUCT, "addcmul"),
    (replace(_PLUS_PRODUCT, promotion="int_to_float"), "addcdiv"),
    (
        Rule(_XY, "int_to_float"),
        """acos acosh asin asinh atan atan2 atanh arccos arccosh arcsin arcsinh arctan arctan2
        arctanh cos cosh sin sinh tan tanh deg2rad rad2deg erf exp exp2 expm1
        log log10 log1p log2 logit reciprocal rsqrt sigmoid sqrt xlogy
        special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
        special_entr special_erf special_exp2 special_expit special_expm1 special_log1p
        special_logit special_modified_bessel_k0 special_modified_bessel_k1 special_ndtr
        special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1
        special_spherical_bessel_j0 special_xlog1py special_xlogy special_zeta""",
    ),
    (
        Rule(_X, "int_to_float", hazard="cancellation"),
        """sinc special_sinc erfc special_erfc special_erfcx special_log_ndtr erfinv special_erfinv
        special_ndtri lgamma special_gammaln mvlgamma special_multigammaln digamma special_digamma
        special_psi polygamma special_polygamma i0 special_i0 special_i0e special_i1 special_i1e
        special_modified_bessel_i0 special_modified_bessel_i1""",
    ),
    (
        Rule(("x", "n"), "int_to_float"),
        f"""{_POLYNOMIALS} special_hermite_polynomial_h special_hermite_polynomial_he
        special_laguerre_polynomial_l special_legendre_polynomial_p""",
    ),
    # Elementwise, exact
    (
        Rule((*_XY, "min", "max", "values"), work="exact"),
        """maximum minimum max.other min.other fmax fmin clamp clamp_min clamp_max clip
        heaviside neg negative positive sign sgn ceil floor round trunc fix special_round relu relu6
        hardtanh threshold hardshrink nan_to_num conj_physical _conj_physical bitwise_not
        bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift __and__ __or__
        __xor__ __lshift__ __rshift__""",
    ),
    (Rule(_XY, work="exact"), "where.self where.Scalar where.ScalarSelf where.ScalarOther"),
    (Rule(_X, hazard="step"), "round.decimals"),
    (Rule(_XY, "int_to_float", work="exact"), "copysign"),
    (Rule(_X, results=("real",), work="exact"), "abs absolute"),
    (Rule(_X, "int_to_float", ("real",), work="exact"), "angle"),
    (Rule(_X, results=("same", "int32"), work="exact"), "frexp"),
    (Rule(("real", "imag", "abs", "angle"), "none", ("complex",)), "complex polar"),
    (
        Rule(
            (*_XY, "elements", "element", "test_elements", "test_element"),
            results=("bool",),
            work="exact",
        ),
        """eq ne lt le gt ge not_equal less less_equal greater greater_equal isnan isinf isfinite
        isposinf isneginf isreal signbit logical_and logical_or logical_xor logical_not isin
        isclose""",
    ),
    (
        Rule(
            ("self", "sorted_sequence", "boundaries"),
            results=("int64",),
            work="exact",
            variant=variants.search,
        ),
        "bucketize searchsorted",
    ),
    # Activations
    (
        Rule(
            (*_X, "weight"),
            unrounded=("negative_slope", "alpha", "scale", "input_scale", "beta"),
        ),
        """celu elu selu gelu glu hardsigmoid hardswish leaky_relu log_sigmoid mish prelu
        _prelu_kernel rrelu silu softplus softshrink""",
    ),
    (Rule(_X), "softmax log_softmax special_softmax special_log_softmax _safe_softmax"),
    (Rule(_X, variant=variants.softmax), "_softmax _log_softmax"),
    (
        Rule(("grad_output", "self", "output")),
        """gelu_backward logit_backward sigmoid_backward silu_backward tanh_backward
        threshold_backward""",
    ),
    (
        Rule(("grad_output", "output"), "none", ("recorded",), widens=False),
        "_softmax_backward_data",
    ),
    (Rule(("grad_output",), "int_to_float"), "native_dropout_backward"),
    # Losses
    (Rule((*_X, "target")), "mse_loss smooth_l1_loss kl_div"),
    (Rule((*_X, "target"), results=("real",)), "l1_loss"),
    (Rule((*_X, "target"), results=("first",)), "huber_loss soft_margin_loss"),
    (Rule(_X, followers=("target", "weight")), "binary_cross_entropy"),
    (
        Rule(("target",), followers=("self", "weight", "pos_weight")),
        "binary_cross_entropy_with_logits",
    ),
    # Eager promotes these anew at each step of their formula, as their decompositions do.
    (
        Rule(("input", "input1", "input2", "target"), "none", ("recorded",)),
        "poisson_nll_loss margin_ranking_loss",
    ),
    (Rule(_X, followers=("weight",), indices=("target",)), "nll_loss nll_loss_nd nll_loss_forward"),
    (Rule(_X, followers=("weight",), variant=variants.cross_entropy), "cross_entropy_loss"),
    # Reductions and scans
    (Rule(_X, "int_to_long"), "sum nansum prod cumsum trace"),
    (Rule(_X, "int_to_long", hazard="cancellation"), "cumprod"),
    (Rule(_X, hazard="step"), "histc"),
    (Rule(_X, unrounded=("self",)), "mean nanmean"),
    (Rule(_X, "int_to_float"), "logsumexp special_logsumexp"),
    (Rule(_X, "int_to_float", hazard="cancellation"), "logcumsumexp"),
    (
        Rule(_X, work="exact"),
        "amax amin aminmax max.default min.default median.default nanmedian.default",
    ),
    (
        Rule(_X, results=("same", "int64"), work="exact"),
        """max.dim min.dim median.dim nanmedian.dim sort topk kthvalue mode cummax cummin
        max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool1d
        adaptive_max_pool2d adaptive_max_pool3d""",
    ),
    (
        Rule(_X, results=("int64",), work="exact"),
        "argmax argmin argsort count_nonzero nonzero nonzero_static",
    ),
    (Rule(_X, "none", ("truth",), work="exact"), "any all"),
    (Rule(_X, results=("real", "same"), hazard="overflow"), "var std var_mean std_mean"),
    (
        Rule(_XY, results=("real",), hazard="overflow", variant=variants.vector_norm),
        "norm linalg_vector_norm linalg__powsum dist",
    ),
    (Rule(("x1", "x2"), variant=variants.cosine_similarity), "cosine_similarity"),
    (
        Rule(("x1", "x2"), "int_to_float", ("real",), variant=variants.pairwise_distance),
        "pairwise_distance",
    ),
    (Rule((*_X, "x1", "x2"), hazard="cancellation"), "cdist _cdist_forward pdist _pdist_forward"),
    # Linear algebra
    (
        _SYSTEM,
        """linalg_inv inverse linalg_solve linalg_solve_triangular linalg_cholesky cholesky
        cholesky_solve cholesky_inverse triangular_solve linalg_lu linalg_lu_solve lu_unpack""",
    ),
    (replace(_SYSTEM, results=("same", "real")), "linalg_slogdet slogdet"),
    (
        replace(_SYSTEM, results=("same", "int32")),
        "linalg_inv_ex linalg_cholesky_ex linalg_lu_factor_ex",
    ),
    (replace(_SYSTEM, results=("same", "same", "int32")), "_linalg_solve_ex"),
    (replace(_SYSTEM, results=("same", "real", "same", "int32")), "_linalg_slogdet"),
    # Normalization
    (
        Rule(_AFFINE, results=("first", "recorded")),
        """layer_norm native_layer_norm group_norm native_group_norm
        _native_batch_norm_legit_no_training""",
    ),
    (
        Rule(_AFFINE, results=("first", "recorded"), variant=variants.running_statistics),
        "instance_norm batch_norm native_batch_norm",
    ),
    (
        Rule(_AFFINE, results=("first", "recorded"), hazard="cancellation"),
        "_native_batch_norm_legit.no_stats _native_batch_norm_legit_functional",
    ),
    (Rule(_AFFINE, results=("first",), hazard="overflow"), "rms_norm"),
    # Contractions
    (
        Rule((*_MATRICES, "input1", "input2", "weight", "bias"), work="contraction"),
        """mm bmm mv dot vdot matmul linalg_matmul addmm addbmm baddbmm addmv linear bilinear
        tensordot inner linalg_multi_dot convolution conv1d conv2d conv3d conv_transpose1d
        conv_transpose2d conv_transpose3d""",
    ),
    (Rule(("tensors",), work="contraction", variant=variants.einsum), "einsum"),
    (Rule(("query", "key", "value"), work="contraction"), "scaled_dot_product_attention"),
    # It can be traced in bfloat16 only.
    (Rule(("self", "mat2"), work="contraction", widens=False), "_grouped_mm"),
    (Rule(_X, "none", ("int32",), work="contraction"), "_int_mm"),
    (Rule(_X, followers=("scales",), work="contraction"), "_weight_int8pack_mm"),
    (Rule(_MATRICES), "outer ger addr kron cross linalg_cross"),
    # Pooling and resampling
    (
        Rule((*_X, "grid")),
        """avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
        adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d upsample_linear1d
        upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa
        _upsample_bicubic2d_aa grid_sampler grid_sampler_2d grid_sampler_3d col2im""",
    ),
    # Joining
    (
        Rule(("tensors",), work="exact"),
        "cat concat concatenate stack hstack vstack dstack row_stack column_stack block_diag",
    ),
    # Writing into a tensor, and reading by index
    (
        Rule(
            _X,
            followers=("value", "values", "src", "source"),
            indices=("index", "indices"),
            masks=("indices",),
            work="exact",
        ),
        """fill copy masked_fill masked_scatter index_fill index_copy index_put _unsafe_index_put
        scatter select_scatter slice_scatter diagonal_scatter index _unsafe_index index_select
        gather take put masked_select""",
    ),
    (Rule(_X, indices=("indices",), work="exact"), "take_along_dim"),
    (
        Rule(_X, followers=("src", "source"), indices=("index",), variant=variants.scatter),
        "scatter_add scatter_reduce index_add index_reduce",
    ),
    (Rule(("repeats",), work="exact"), "repeat_interleave.Tensor"),
    (Rule(("weight",), work="exact"), "embedding"),
    (Rule(("weight",), "none", ("same", "recorded")), "embedding_bag"),
    # Moving values
    (
        Rule(_X, work="exact"),
        """alias clone contiguous detach lift_fresh_copy view.default _unsafe_view view_as reshape
        reshape_as flatten.using_ints unflatten.int ravel squeeze unsqueeze expand expand_as
        broadcast_to permute transpose t numpy_T mT movedim moveaxis swapaxes swapdims select slice
        narrow.default split split_with_sizes chunk unbind tensor_split as_strided unfold
        diag diagonal diagonal_copy flip roll
        repeat tile repeat_interleave.self_int repeat_interleave.self_Tensor tril triu pad
        constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
        replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle im2col dropout
        feature_dropout max_pool1d max_pool2d max_pool3d upsample_nearest1d upsample_nearest2d
        upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d""",
    ),
    (Rule(("A",), work="exact"), "linalg_diagonal"),
    # Drawing random numbers
    (Rule(("std",)), "normal.float_Tensor"),
    (Rule(("mean", "std"), results=("first",)), "normal.Tensor_Tensor"),
    (Rule(_X, "none", work="exact"), "bernoulli.default bernoulli.Tensor"),
    (Rule(_X, "none", ("same", "bool"), work="exact"), "native_dropout"),
    (Rule(_X, "none", ("int64",), work="exact"), "multinomial"),
    # Conversions and factories: the dtype argument, or else the operands' dtype
    (
        Rule(_X, "none", work="exact"),
        """_to_copy to view.dtype empty_like zeros_like ones_like full_like rand_like randn_like
        new_empty new_zeros new_ones new_full""",
    ),
    (Rule(("other",), "none", work="exact"), "to.other type_as"),
    (
        Rule((), "none", work="exact"),
        """empty zeros ones full scalar_tensor arange linspace eye rand randn hann_window.default
        hamming_window.default blackman_window.default kaiser_window""",
    ),
]

# Pointwise and reduction ops that have no rule, and why.
EXEMPT: Mapping[OpOverload, str] = {
    aten.equal.default: "returns a Python bool, which export cannot trace",
    aten.polygamma_.default: "has one operand, whose dtype it keeps",
    **dict.fromkeys(
        (aten.aminmax.out, aten.frexp.Tensor_out, aten.max.dim_max, aten.min.dim_min),
        "has one operand, and out= tensors that must already have the results' dtypes",
    ),
}


def _needs_out_dtype(op: OpOverload) -> bool:
    """Whether it is a matmul with ``out_dtype``, which does not give its operands' dtype."""
    return "out_dtype" in parameters(op) and "Optional" not in parameters(op)["out_dtype"].type


def _expand(name: str, rule: Rule) -> dict[OpOverload, Rule]:
    packet_name, _, overload_name = name.partition(".")
    packet = getattr(aten, packet_name, None)
    if packet is None:  # Not in this version of torch.
        return {}
    functional = {
        op: _restrict(rule, op)
        for op in overloads(getattr(packet, overload_name) if overload_name else packet)
        if not written_arguments(op) and not _needs_out_dtype(op)
    }
    in_place = f"__i{packet_name[2:]}" if packet_name.startswith("__") else f"{packet_name}_"
    writers = {
        op: functional[form]
        for related in (packet, getattr(aten, in_place, None))
        if isinstance(related, OpOverloadPacket)
        for op in overloads(related)
        if (form := functional_form(op)) in functional
    }
    return functional | writers


def _restrict(rule: Rule, op: OpOverload) -> Rule:
    def present(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in parameters(op) if name in names)

    return replace(
        rule,
        operands=present(rule.operands),
        followers=present(rule.followers),
        indices=present(rule.indices),
        unrounded=present(rule.unrounded),
        masks=present(rule.masks),
    )


RULES: Mapping[OpOverload, Rule] = MappingProxyType(
    {
        op: restricted
        for rule, names in _ROWS
        for name in names.split()
        for op, restricted in _expand(name, rule).items()
    }
)


def rules_with(custom: Mapping[OpOverload, Rule] | None) -> Mapping[OpOverload, Rule]:
    """Returns the table with a user's rules on top."""
    merged = dict(RULES)
    if fallback := grouped_mm_of_transformers():
        merged[fallback] = Rule(("input", "weight"), work="contraction")
    for key, rule in (custom or {}).items():
        if not isinstance(key, OpOverload | OpOverloadPacket) or not isinstance(rule, Rule):
            raise TypeError(
                f"rules= maps ops such as torch.ops.mylib.op.default to a Rule; "
                f"got {key!r}: {rule!r}."
            )
        for op in overloads(key):
            if unknown := [name for name in rule.arguments if name not in parameters(op)]:
                raise InputError(
                    f"The rule for {op} names {unknown}, but its arguments are "
                    f"{list(parameters(op))}. Use the names in the op's schema."
                )
            merged[op] = rule
    return merged

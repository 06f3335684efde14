"""Widens the calls whose ONNX ops lack their dtype, which stock would write all the same.

    y = cos(x_bfloat16)         ->      y = cast(cos(cast(x_bfloat16, float32)), bfloat16)

`export` does this on the ONNX graph, where the ops are known. Here the aten op must tell, and
``python -m benchmarks.conformance --family narrow`` checks these lists against stock.
"""

from typing import Any

import torch
from torch import fx

from ...compat.fakes import run_fake
from ...compat.operators import OpOverload
from ...compat.trees import tree_leaves
from ...fx.draft import Draft
from ...fx.nodes import dtype_of, mutates, op_of, value_of, values_of
from ...fx.rewriter import Rewriter
from ...rules.schemas import CASTS, functional_form
from ...rules.table import RULES


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RANKS = _names("argsort cummax cummin kthvalue median mode msort nanmedian sort topk")
_MAX_POOLS = _names(
    """max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d"""
)
_EXTREMES = _names("amax amin aminmax max min")
_RANGES = _names("arange linspace logspace")
# For bfloat16, by the first opset that has it.
_BFLOAT16_SINCE = {
    20: _names("isinf isfinite isposinf isneginf nan_to_num isclose"),
    22: _MAX_POOLS
    | _names(
        """acos acosh arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan atan2
        atanh cos cosh sin sinh tan round special_round angle polar elu selu hardsigmoid hardswish
        log_sigmoid mish softplus binary_cross_entropy_with_logits conv1d conv2d conv3d convolution
        conv_transpose1d conv_transpose2d conv_transpose3d avg_pool1d avg_pool2d avg_pool3d
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d
        _adaptive_avg_pool3d grid_sampler grid_sampler_2d grid_sampler_3d group_norm
        native_group_norm instance_norm nll_loss nll_loss_nd nll_loss_forward cross_entropy_loss
        rand randn rand_like randn_like bernoulli multinomial normal normal_functional rrelu"""
    ),
    24: _RANKS,
    99: _RANGES | _names("bilinear celu einsum"),
}
# ONNX has these for integers of 8 and 16 bits, and no other arithmetic.
_ELEMENTWISE = _names("add sub subtract rsub mul multiply div divide floor_divide remainder fmod")
_ORDERED = _names("argmax argmin clamp clamp_max clamp_min clip fmax fmin hardtanh maximum minimum")
_LACKING = {
    torch.float16: _RANGES | {"celu"},
    torch.int16: _EXTREMES | _MAX_POOLS,
    torch.int8: _RANGES,
    torch.uint8: _RANGES | _names("neg negative relu"),
    torch.bool: _RANKS | _EXTREMES | _ORDERED | _names("abs heaviside sgn sign"),
}
# How the names of other such ops begin.
_WITHOUT_A_RULE = tuple(
    """conv lstm gru rnn max_pool max_unpool linalg_det logdet unique nll_loss uniform normal
    fft stft log_sigmoid""".split()
)


def widen_for_stock(draft: Draft, opset: int) -> None:
    lacking = _LACKING | {
        torch.bfloat16: frozenset().union(*(v for k, v in _BFLOAT16_SINCE.items() if k > opset))
    }
    for module in draft.modules():
        rewriter = Rewriter(draft, module.graph)
        for node in list(module.graph.nodes):
            op = op_of(node)
            form = op and (functional_form(op) or op)
            if form and (dtype := _dtype_to_widen(node, form, lacking)):
                if not mutates(node):
                    _widen(node, dtype, rewriter)
                elif form is not op:
                    _widen(rewriter.make_functional(node), dtype, rewriter)
            rewriter.note_writes(node)


def _dtype_to_widen(
    node: fx.Node, op: OpOverload, lacking: dict[torch.dtype, frozenset[str]]
) -> torch.dtype | None:
    first = next(filter(None, map(dtype_of, (*node.all_input_nodes, node))), None)
    if first is None or first not in lacking or op.namespace != "aten" or op in CASTS:
        return None
    name, rule = op.overloadpacket.__name__, RULES.get(op)
    if name in lacking[first]:
        return first
    if name == "native_batch_norm":  # Stock mixes float32 statistics with half.
        return first
    if name == "native_layer_norm" and any(part.args[1] and part.users for part in node.users):
        return first  # Its statistics would come out in float32.
    if rule is None:
        is_lacking = first != torch.float16 and name.strip("_").startswith(_WITHOUT_A_RULE)
    else:
        is_arithmetic = rule.work != "exact" and name not in _ELEMENTWISE
        is_lacking = is_arithmetic and not first.is_floating_point and rule.promotion != "none"
        is_lacking &= "avg_pool" not in name
    return first if is_lacking else None


def _widen(node: fx.Node, narrow: torch.dtype, rewriter: Rewriter) -> None:
    """Integers wrap in the cast back as they would have in the op."""
    takes_floats = narrow.is_floating_point or "_pool" in str(node.target)
    wide = torch.float32 if takes_floats else torch.int32

    def widened(value: Any) -> Any:
        if dtype_of(value) == narrow:
            return rewriter.cast(value, wide, "target", node)
        return wide if value is narrow else value

    wanted = [getattr(value, "dtype", None) for value in tree_leaves(value_of(node))]
    node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), widened)
    assert callable(node.target)
    results = run_fake(node.target, value_of(node.args), values_of(dict(node.kwargs)))
    rewriter.retype(node, [getattr(value, "dtype", None) for value in tree_leaves(results)])
    rewriter.cast_results(node, wanted, "target")

"""onnxscript's optimizer, without the rewrites that change results.

Left out:

- ``x + 0`` and ``x * 1`` with a tolerance, which deletes ``x + 1e-9``. Here they must be exact.
- ``Cast(Cast(x, float32), half)`` for any x, which skips a rounding of float64 or int64.
- Merging Clip with Clip or Relu, which is wrong when their ranges do not meet.
- Merging Min and Max into Clip, which gives two clips of one value the same initializer names.
- Folding half sums, which the reference evaluator accumulates in half.
"""

import onnx_ir as ir
import onnxscript
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter import onnx_fusions
from onnxscript.rewriter.rules import common as rules

from ...reasons import REASON_KEY
from ..graphs import (
    HALVES,
    PICKS_VALUES,
    STEP_FUNCTIONS,
    constant_of,
    is_op,
    is_weight,
    operand,
    require_typed_casts,
)

# Each rule, under the op at the root of its pattern.
_RULES = {
    "Dropout": "dropout_zero dropout_inference",
    "Cast": "cast_constant_of_shape cast_constant_of_shape_without_value",
    "Slice": "collapse_slice collapse_slice2 slice_split",
    "Reshape": """two_reshapes_matmul_reshape one_reshape_matmul_reshape materialize_reshape_shape
        reshape_reshape squeeze_reshape_1d""",
    "Relu": "successive_relu",
    "Expand": "no_op_expand",
    "Flatten": "flatten_to_reshape",
    "Transpose": "no_op_transpose transpose_transpose",
    "Unsqueeze": "unsqueeze_unsqueeze",
    "ScatterND": "no_op_static_scatter_nd no_op_dynamic_scatter_nd",
    "Conv": "normalize_pad_format_conv fuse_pad_into_conv remove_optional_bias_from_conv",
    "ConvInteger": "normalize_pad_format_conv_integer fuse_pad_into_conv_integer",
    "ConvTranspose": "remove_optional_bias_from_conv_transpose",
    "QLinearConv": "remove_optional_bias_from_qlinear_conv",
    "Gemm": "remove_optional_bias_from_gemm",
    "BatchNormalization": """fuse_batchnorm_into_conv fuse_batchnorm_into_conv_transpose
        fuse_batchnorm_into_gemm""",
}
_NEUTRAL = {"Add": (0, (0, 1)), "Sub": (0, (1,)), "Mul": (1, (0, 1)), "Div": (1, (1,))}
_ROUNDS_ONCE = (
    PICKS_VALUES
    | STEP_FUNCTIONS
    | set("Abs Add Cast Cos Div Exp Log Mul Neg Pow Reciprocal Sin Sqrt Sub Tanh".split())
)


def _onnxscript_rule(name: str) -> rewriter.RewriteRule:
    try:
        return getattr(rules, f"{name}_rule")
    except AttributeError:
        raise ImportError(
            f"torch_dtype_passes needs the rewrite rule {name}_rule, which onnxscript "
            f"{onnxscript.__version__} does not provide. Install onnxscript 0.7.2, "
            "or pass optimize=False."
        ) from None


class _RulesForOp(rewriter.RewriteRule):
    """Tries only the rules that can match a node's op, where onnxscript tries all on each."""

    def __init__(self) -> None:
        super().__init__(lambda op, x: op.Identity(x), lambda op, x: x)
        self._by_op = {
            op_type: [_onnxscript_rule(name) for name in names.split()]
            for op_type, names in _RULES.items()
        }

    def try_rewrite(self, model, graph, node, **options):  # type: ignore[no-untyped-def]
        for rule in self._by_op.get(node.op_type, ()):
            if _is_sound_for(node) and (found := rule.try_rewrite(model, graph, node, **options)):
                self.name, self.remove_nodes = rule.name, rule.remove_nodes
                return found
        return None


def _is_sound_for(node: ir.Node) -> bool:
    # Folding a norm into half weights would do the arithmetic in half, and keep them in any dtype.
    return not is_op(node, "BatchNormalization") or operand(node).dtype not in HALVES


class Optimize(ir.passes.InPlacePass):
    def requires(self, model: ir.Model) -> None:
        require_typed_casts(model)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        return ir.passes.PassResult(model, _optimize(model))


def _optimize(model: ir.Model) -> bool:
    modified = False
    rule_set = rewriter.RewriteRuleSet([_RulesForOp()])
    for _ in range(2):
        folded = optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_may_fold)
        changes = _remove_neutral_arithmetic(model) + rule_set.apply_to_model(model)
        modified |= passes.RemoveUnusedNodesPass()(model).modified
        if not changes and not folded.modified:
            break
        modified = True
    tidied = ir.passes.Sequential(
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)
    return any(onnx_fusions.fuse(model).values()) or tidied.modified or modified


def _may_fold(node: ir.Node) -> bool | None:
    """False to forbid folding a node whose inputs are constants; None to leave it to onnxscript."""
    if node.metadata_props.get(REASON_KEY) in ("opmath", "safety") and is_weight(operand(node)):
        return False  # The file would hold the weight in float32.
    in_half = any(value is not None and value.dtype in HALVES for value in node.inputs)
    return False if in_half and node.op_type not in _ROUNDS_ONCE else None


def _remove_neutral_arithmetic(model: ir.Model) -> int:
    count = 0
    for node in model.graph.all_nodes():
        neutral, positions = _NEUTRAL.get(node.op_type if node.domain == "" else "", (0, ()))
        for position in positions:
            tensor = constant_of(operand(node, position))
            if tensor is not None and not len(tensor.shape) and tensor.numpy() == neutral:
                node.replace_input_with(0, node.inputs[1 - position])
                node.resize_inputs(1)
                node.op_type = "Identity"
                count += 1
                break
    return count

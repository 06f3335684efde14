"""onnxscript's constant folding, without the folds that change a result or grow the file."""

import onnx_ir as ir
from onnxscript import optimizer

from ...formats.keys import REASON_KEY
from ..graph.nodes import (
    ONNX_HALVES,
    PICKS_VALUES,
    STEP_FUNCTIONS,
    is_op,
    is_weight,
    operand,
    require_typed_casts,
)

_ROUNDS_ONCE = (
    PICKS_VALUES
    | STEP_FUNCTIONS
    | set("Abs Add Cast Cos Div Exp Log Mul Neg Pow Reciprocal Sin Sqrt Sub Tanh".split())
)


class FoldConstants(ir.passes.InPlacePass):
    def requires(self, model: ir.Model) -> None:
        require_typed_casts(model)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        folded = optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_may_fold)
        return ir.passes.PassResult(model, folded.modified)


def _may_fold(node: ir.Node) -> bool | None:
    """Returns False to forbid folding a node, and None to leave it to onnxscript."""
    is_ours = node.metadata_props.get(REASON_KEY) in ("opmath", "safety", "precision")
    if is_ours and is_weight(operand(node)) and operand(node).dtype in ONNX_HALVES:
        return False  # The file would hold the weight in float32.
    if is_op(node, "Bernoulli", "Dropout"):
        return False  # Every run would draw the same.
    # The reference evaluator adds up in half.
    in_half = any(value is not None and value.dtype in ONNX_HALVES for value in node.inputs)
    return False if in_half and node.op_type not in _ROUNDS_ONCE else None

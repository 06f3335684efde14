"""The optimizer: our passes and onnxscript's proven rules, composed."""

import onnx_ir as ir
from onnx_ir.passes import common

from .passes.fold_batch_norm import FoldBatchNorm
from .passes.fold_constants import FoldConstants
from .passes.fuse_gelu import FuseGelu
from .passes.fuse_norms import FuseNorms
from .passes.fuse_rotary_embeddings import FuseRotaryEmbeddings
from .passes.merge_unsqueezes import MergeUnsqueezes
from .passes.remove_neutral_arithmetic import RemoveNeutralArithmetic
from .passes.share_attention_heads import ShareAttentionHeads
from .passes.store_cast_weights import StoreCastWeights
from .passes.zero_rows_last import ZeroRowsLast
from .proven_rules import apply_rules


def whole_op_passes(has_contrib_norms: bool = False) -> list[ir.passes.PassBase]:
    """Writes the patterns that the opset has one op for. They leave unused nodes behind."""
    return [FuseNorms(has_contrib_norms), FuseGelu(), FuseRotaryEmbeddings(), ShareAttentionHeads()]


class Optimize(ir.passes.InPlacePass):
    """With ``has_contrib_norms``, it may write a runtime's own norms where the opset has none."""

    def __init__(self, has_contrib_norms: bool = False) -> None:
        super().__init__()
        self._has_contrib_norms = has_contrib_norms

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = StoreCastWeights()(model).modified
        for _ in range(2):  # As many rounds as stock makes.
            changes = [
                FoldConstants()(model).modified,
                RemoveNeutralArithmetic()(model).modified,
                MergeUnsqueezes()(model).modified,
                apply_rules(model),
                FoldBatchNorm()(model).modified,
                common.RemoveUnusedNodesPass()(model).modified,
            ]
            modified |= any(changes)
            if not any(changes):
                break
        tidied = ir.passes.Sequential(
            *whole_op_passes(self._has_contrib_norms),
            ZeroRowsLast(),
            common.RemoveUnusedNodesPass(),
            common.RemoveUnusedOpsetsPass(),
            common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            common.LiftSubgraphInitializersToMainGraphPass(),
            common.DeduplicateInitializersPass(),
            common.CommonSubexpressionEliminationPass(),
            common.OutputFixPass(),
            common.NameFixPass(),
        )(model)
        return ir.passes.PassResult(model, modified or tidied.modified)

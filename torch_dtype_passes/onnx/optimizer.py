"""The optimizer: our passes and onnxscript's proven rules, composed."""

import onnx_ir as ir
from onnx_ir.passes import common

from .passes.fold_batch_norm import FoldBatchNorm
from .passes.fold_constants import FoldConstants
from .passes.remove_neutral_arithmetic import RemoveNeutralArithmetic
from .proven_rules import apply_rules


class Optimize(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for _ in range(2):  # As many rounds as stock makes.
            changes = [
                FoldConstants()(model).modified,
                RemoveNeutralArithmetic()(model).modified,
                apply_rules(model),
                FoldBatchNorm()(model).modified,
                common.RemoveUnusedNodesPass()(model).modified,
            ]
            modified |= any(changes)
            if not any(changes):
                break
        tidied = ir.passes.Sequential(
            common.RemoveUnusedOpsetsPass(),
            common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            common.LiftSubgraphInitializersToMainGraphPass(),
            common.DeduplicateInitializersPass(),
            common.CommonSubexpressionEliminationPass(),
            common.OutputFixPass(),
            common.NameFixPass(),
        )(model)
        return ir.passes.PassResult(model, modified or tidied.modified)

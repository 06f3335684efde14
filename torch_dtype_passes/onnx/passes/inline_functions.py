"""Inlines local functions: one may be called with several dtypes, so it cannot be typed."""

import onnx_ir as ir
from onnx_ir.passes import common

from ...errors import DtypeError
from ..graph.metadata import onnx_origin
from ..graph.signatures import signature_of


class InlineFunctions(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if not model.functions:
            return ir.passes.PassResult(model, modified=False)
        for function in model.functions.values():
            _share_opsets(function, model)
        return ir.passes.Sequential(
            common.InlinePass(), common.RemoveUnusedFunctionsPass(), common.RemoveUnusedOpsetsPass()
        )(model)


def _share_opsets(function: ir.Function, model: ir.Model) -> None:
    """Gives a function the model's opset.

    It may import another one if its ops are the same in both.
    """
    own, shared = function.opset_imports.get(""), model.opset_imports.get("")
    for node in function.all_nodes() if own and shared and own != shared else ():
        first, second = (signature_of(node, opset or 0) for opset in (own, shared))
        if first and not (second and first.schema.since_version == second.schema.since_version):
            raise DtypeError.at(
                onnx_origin(node),
                f"the function {function.name!r} has it at opset {own}, which the model's opset "
                f"{shared} defines in another way",
                "Write both at one opset",
            )
    for domain in function.opset_imports.keys() & model.opset_imports.keys():
        function.opset_imports[domain] = model.opset_imports[domain]

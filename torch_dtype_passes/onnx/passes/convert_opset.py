"""Converts the graph to another opset, and keeps the nodes' metadata."""

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import version_converter

from ...errors import DtypeError, InputError
from ..files.normalize import infer_shapes
from ..files.weights import load_small_weights
from ..graph.metadata import keeping_metadata
from ..graph.nodes import is_op, made_by, operand, opset_of, remove_unused_nodes
from ..legalization.backend import NEWEST_OPSET


class ConvertOpset(ir.passes.InPlacePass):
    """Converts with onnxscript. A graph that cannot be converted keeps its opset."""

    def __init__(self, opset: int) -> None:
        super().__init__()
        self._opset = opset

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        before = opset_of(model)
        with keeping_metadata(model):
            version_converter.convert_version(model, self._opset, fallback=True)
        return ir.passes.PassResult(model, opset_of(model) != before)


def with_newer_opset(given: ir.Model, opset: int) -> ir.Model:
    """Returns a copy of a user's model at that opset. It shares the weights."""
    own, model = opset_of(given), given.clone()
    if not isinstance(opset, int) or not own <= opset <= NEWEST_OPSET:
        raise InputError(
            f"The model has opset {own}, and opset_version={opset!r} can only raise that. Give one "
            f"from {own} to {NEWEST_OPSET}, or leave it out."
        )
    load_small_weights(model)
    ConvertOpset(opset)(model)
    if opset_of(model) != opset:
        raise DtypeError(
            f"ONNX's converter cannot take the model from opset {own} to {opset}. Try an older "
            "opset, or leave opset_version= out."
        )
    infer_shapes(model)
    for node in list(model.graph.all_nodes()):
        _unflatten_softmax(node)
    common.IdentityEliminationPass()(model)
    remove_unused_nodes(model)
    return model


def _unflatten_softmax(reshape: ir.Node) -> None:
    """Takes away the Flatten and the Reshape around a softmax that is over the last axis anyway.

    The converter adds them where the old opset showed no rank, and they hide attention.
    """
    softmax = operand(reshape).producer() if is_op(reshape, "Reshape") else None
    flatten = softmax and is_op(softmax, "Softmax") and made_by(operand(softmax), "Flatten")
    shape = flatten and made_by(operand(reshape, 1), "Shape")
    if not (softmax and flatten and shape) or (x := operand(flatten)) is not operand(shape):
        return
    is_last = x.shape and flatten.attributes.get_int("axis", 1) == len(x.shape) - 1
    if is_last and softmax.attributes.get_int("axis", -1) in (1, -1) and not shape.attributes:
        softmax.replace_input_with(0, x)
        softmax.attributes["axis"] = ir.AttrInt64("axis", -1)
        softmax.outputs[0].shape = x.shape
        reshape.resize_inputs(1)
        reshape.op_type = "Identity"
        reshape.attributes.clear()

"""A given model with all of its half values in float32: what a file is judged and lowered from."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...errors import DtypeError
from ...formats.keys import FLOAT32_KEY, LOWERING_KEY, ON_CPU_KEY, TARGET_KEY
from ..graph.builder import note_opset
from ..graph.contrib import is_in_onnx
from ..graph.custom_ops import is_custom
from ..graph.metadata import note_names, onnx_origin
from ..graph.nodes import (
    ONNX_HALVES,
    DataType,
    constant_to_weight,
    is_op,
    operand,
    opset_of,
    set_dtype,
    values_in,
)
from ..passes.check_validity import blaming_invalid_nodes, find_invalid, require_valid
from ..passes.inline_functions import InlineFunctions
from ..passes.label_casts import LabelCasts
from ..passes.make_names_unique import MakeNamesUnique
from ..passes.remove_redundant_casts import RemoveRedundantCasts
from ..passes.settle_dtypes import SettleDtypes
from ..pipeline import Pass, run_pipeline
from .normalize import infer_shapes
from .weights import LARGEST_SMALL_WEIGHT, converted, load_small_weights

# In the meta of a custom node: the dtypes that its operands and results had, and must have again.
GIVEN_DTYPES = "given_dtypes"
_NAME_A_DTYPE = (
    "to dtype output_dtype output_datatype stash_type precision softmax_precision".split()
)


@dataclass(frozen=True)
class Float32Form:
    """A typed copy without functions. It shares the weights, and widens a half one as it is read.

    Attributes:
        halves: The dtype that each half value had.
        overridable: The position among the inputs of each weight that was listed there too.
            Here they are only weights, so that the analyses can read them.
    """

    model: ir.Model
    halves: dict[ir.Value, DataType]
    overridable: dict[str, int]

    def with_all_inputs(self) -> tuple[ir.Model, dict[ir.Value, ir.Value]]:
        """Returns a copy to edit, and the twin of each value.

        No pass takes an input for a constant.
        """
        copy = self.model.clone()
        twins = dict(zip(values_in(self.model), values_in(copy), strict=True))
        for name, position in self.overridable.items():
            copy.graph.inputs.insert(position, copy.graph.initializers[name])
        return copy, twins


def float32_form(given: ir.Model) -> Float32Form:
    with blaming_invalid_nodes(given):
        model = given.clone()
        passes: list[Pass] = [
            InlineFunctions(),
            note_names,
            functools.partial(require_valid, types=False),
            load_small_weights,
        ]
        run_pipeline(passes, model)
        # In float32 it no longer matters which values a converter forgot, or wrongly called half.
        is_broken = has_halves(model) and find_invalid(model) is not None
        halves = _widen_without_stored_types(model) if is_broken else {}
        passes = [
            infer_shapes,
            SettleDtypes(repair=model.producer_name == "pytorch"),
            MakeNamesUnique(),
            note_opset,
            _forget_earlier_work,
            _lift_large_constants,
        ]
        run_pipeline(passes, model)
        halves |= _widen(model)
        run_pipeline([LabelCasts(), RemoveRedundantCasts()], model)
    return Float32Form(model, halves, hide_overridable_weights(model))


def hide_overridable_weights(model: ir.Model) -> dict[str, int]:
    """Takes the weights off the list of inputs, and returns where each was."""
    found = {v: position for position, v in enumerate(model.graph.inputs) if v.is_initializer()}
    for value in found:
        model.graph.inputs.remove(value)
    return {str(value.name): position for value, position in found.items()}


def _forget_earlier_work(model: ir.Model) -> None:
    for notes in (model.metadata_props, *(n.metadata_props for n in model.graph.all_nodes())):
        for key in (FLOAT32_KEY, LOWERING_KEY, ON_CPU_KEY, TARGET_KEY):
            notes.pop(key, None)


def _lift_large_constants(model: ir.Model) -> None:
    """Turns large Constant nodes into initializers. Some converters store every weight in one."""
    for node in list(filter(_holds_a_weight, model.graph.all_nodes())):
        constant_to_weight(node)


def _holds_a_weight(node: ir.Node) -> bool:
    tensor = node.attributes.get_tensor("value") if is_op(node, "Constant") else None
    if tensor is None or node.outputs[0].is_graph_output():
        return False
    is_matrix = (
        tensor.dtype.is_floating_point() and sum(size > 1 for size in tensor.shape.numpy()) > 1
    )
    return is_matrix or tensor.size > LARGEST_SMALL_WEIGHT


def has_halves(model: ir.Model) -> bool:
    casts = (
        node.attributes.get_int("to") for node in model.graph.all_nodes() if is_op(node, "Cast")
    )
    return not ONNX_HALVES.isdisjoint((*casts, *(value.dtype for value in values_in(model))))


def _widen_without_stored_types(model: ir.Model) -> dict[ir.Value, DataType]:
    """Keeps only the dtypes of the interface, of weights, and of ops that have no schema."""
    for value in (value for value in values_in(model) if value.const_value is not None):
        set_dtype(value, value.const_value.dtype)  # type: ignore[union-attr]
    halves = _widen(model, everywhere=True)
    for node in model.graph.all_nodes():
        for value in node.outputs if is_in_onnx(node.domain, node.op_type, opset_of(model)) else ():
            if isinstance(value.type, ir.TensorType) and value not in model.graph.outputs:
                value.type = value.shape = None
    return halves


def _widen(model: ir.Model, everywhere: bool = False) -> dict[ir.Value, DataType]:
    """Returns the dtype that each half value had."""
    halves = {
        v: v.dtype for v in values_in(model) if v.dtype is not None and v.dtype in ONNX_HALVES
    }
    for node in (node for node in model.graph if is_custom(node, model)):
        node.meta.setdefault(GIVEN_DTYPES, [v and v.dtype for v in (*node.inputs, *node.outputs)])
    for value in halves:
        set_dtype(value, DataType.FLOAT)
        if value.const_value is not None:
            value.const_value = converted(value.const_value, DataType.FLOAT)
    for node in model.graph.all_nodes() if halves or everywhere else ():
        if is_op(node, "BitCast") and not halves.keys().isdisjoint((operand(node), *node.outputs)):
            raise DtypeError.at(
                onnx_origin(node),
                "it reads the bits of a half value, so the graph has no float32 form",
                "Give the float32 model that it was made from",
            )
        for name, attribute in list(node.attributes.items()):
            if name in _NAME_A_DTYPE and attribute.value in ONNX_HALVES:
                node.attributes[name] = ir.AttrInt64(name, DataType.FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in ONNX_HALVES:
                wide = ir.tensor(attribute.value.numpy().astype(np.float32))
                node.attributes[name] = ir.AttrTensor(name, wide)
    return halves

"""Choosing the dtypes in which a backend can run a node, and casting its results back."""

import itertools
import re
from collections.abc import Mapping

import onnx_ir as ir

from ..graph.nodes import (
    MOVES_VALUES,
    ONNX_HALVES,
    PICKS_VALUES,
    STEP_FUNCTIONS,
    DataType,
    cast_before,
    cast_result,
    is_lossless_in_onnx,
    is_op,
    is_used,
    operand,
    set_dtype,
)
from ..graph.proofs import computed_by
from ..graph.signatures import Binding, Signature
from .backend import Backend

_INTEGERS = "UINT8 INT8 INT16 UINT16 INT32 UINT32 INT64 UINT64"
# Narrowest first, and an integer before any float. Half is not worth widening into.
_CANDIDATES = [getattr(DataType, name) for name in f"{_INTEGERS} FLOAT DOUBLE".split()]
_QUANTIZED = re.compile("^Quantize|Quantized|^Q[A-Z]|NBits|Bnb4")


def is_quantized(node: ir.Node) -> bool:
    return bool(_QUANTIZED.search(node.op_type)) or is_op(
        node, "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"
    )


def find_widening(node: ir.Node, signature: Signature, backend: Backend) -> Binding | None:
    """Returns the narrowest dtypes that hold the node's own exactly, and that the backend runs."""
    options = {}
    for name, dtype in signature.binding(node).items():
        held = _narrowest_source(node, signature, name) or dtype
        options[name] = [dtype, *(d for d in _CANDIDATES if d != dtype and _holds(node, held, d))]
    return _first_that_runs(node, signature, backend, options)


def find_narrowing(node: ir.Node, signature: Signature, backend: Backend) -> Binding | None:
    """Returns the widest dtypes that the backend runs, whatever they lose."""
    floats = [DataType.DOUBLE, DataType.FLOAT, DataType.FLOAT16]
    options = {
        name: [dtype, *([] if dtype.is_floating_point() else [DataType.INT32]), *floats]
        for name, dtype in signature.binding(node).items()
    }
    return _first_that_runs(node, signature, backend, options)


def _narrowest_source(node: ir.Node, signature: Signature, parameter: str) -> DataType | None:
    """Returns the dtype that a search's operand was cast from, as in ``mask.long().argmax()``."""
    cast = computed_by(operand(node)) if is_op(node, "ArgMax", "ArgMin") else None
    if cast is None or not is_op(cast, "Cast") or parameter != signature.inputs[0]:
        return None
    return (
        operand(cast).dtype
        if is_lossless_in_onnx(operand(cast).dtype, operand(node).dtype)
        else None
    )


def _holds(node: ir.Node, dtype: DataType, wide: DataType) -> bool:
    if is_op(node, "BitCast") or (_QUANTIZED.search(node.op_type) and dtype not in ONNX_HALVES):
        return False  # Codes saturate at the ends of their own dtype, and may be packed.
    if dtype.name.startswith("FLOAT8"):  # It may be moved, but never computed with.
        return node.op_type in MOVES_VALUES and wide == DataType.FLOAT
    if not is_lossless_in_onnx(dtype, wide):
        return False
    if dtype.is_floating_point() or not wide.is_floating_point():
        return True
    # Sums and products of integers outgrow their operands, and a float does not wrap.
    if node.op_type in PICKS_VALUES or node.op_type in STEP_FUNCTIONS - {"Mod"}:
        return True
    return wide == DataType.DOUBLE and dtype.itemsize <= 2 and node.op_type != "Div"


def _first_that_runs(
    node: ir.Node, signature: Signature, backend: Backend, options: Mapping[str, list[DataType]]
) -> Binding | None:
    settable = {name for _, _, name in signature.typed_inputs(node)}
    if "dtype" in node.attributes or is_op(node, "ConstantOfShape", "DequantizeLinear"):
        settable.update(signature.outputs)
    choices = {
        name: [
            d for d in (dtypes if name in settable else dtypes[:1]) if d in signature.allowed[name]
        ]
        for name, dtypes in options.items()
    }
    ranked = sorted(
        itertools.product(*(range(len(dtypes)) for dtypes in choices.values())), key=sum
    )
    bindings = (
        {name: choices[name][i] for name, i in zip(choices, r, strict=True)} for r in ranked
    )
    return next((binding for binding in bindings if backend.runs(node, signature, binding)), None)


def name_result_dtype(node: ir.Node, dtype: DataType) -> None:
    """Sets the result's dtype, for an op that takes it from an attribute."""
    if "dtype" in node.attributes:
        node.attributes["dtype"] = ir.AttrInt64("dtype", int(dtype))
    if is_op(node, "DequantizeLinear") and (node.version or 0) >= 23:
        node.attributes["output_dtype"] = ir.AttrInt64("output_dtype", int(dtype))
    if is_op(node, "ConstantOfShape"):
        given = node.attributes.get_tensor("value", ir.tensor([0]))
        node.attributes["value"] = ir.AttrTensor(
            "value", ir.tensor(given.numpy().astype(dtype.numpy()))
        )


def retype_results(
    node: ir.Node, signature: Signature, binding: Binding
) -> dict[ir.Value, ir.Value]:
    """Casts back the results of a node that runs with ``binding``. Maps each to its wide form."""
    wide_forms = {}
    for _, value, name in signature.typed_outputs(node):
        dtype = binding.get(name)
        if dtype is None or value.dtype in (None, dtype):
            continue
        name_result_dtype(node, dtype)
        if not is_used(value):
            set_dtype(value, dtype)
            continue
        exact = node.op_type in PICKS_VALUES
        result = cast_result(value, dtype, "target")
        assert result.dtype is not None
        if dtype.is_floating_point() and not result.dtype.is_floating_point() and not exact:
            cast = result.producer()  # Only integers wrap.
            assert cast is not None
            cast.replace_input_with(0, cast_before(cast, value, DataType.INT64, "target"))
        if exact or result.dtype.is_floating_point():
            wide_forms[result] = value
    return wide_forms

"""The forms of an op that TensorRT builds no engine of, in any dtype."""

import onnx_ir as ir

from ...onnx.graph.nodes import ONNX_HALVES, DataType, constant_of, is_op, is_used, operand
from ...onnx.graph.proofs import depends_on_inputs

TAKE_NO_VECTOR = ("ArgMax", "ArgMin", "LogSoftmax", "Softmax", "TopK")
_LARGEST_K = 3840
_FUSED_HEAD_SIZES = range(9, 257)
_UNFUSED_OPTIONS = {"softcap": 0, "softmax_precision": None}
_UNFUSED_OPTIONS |= dict.fromkeys(("left_window_size", "right_window_size"), -1)
_MISSING_COORDINATES = ("half_pixel_symmetric", "tf_crop_and_resize")
# The operand that must be known when the engine is built.
_FIXED_OPERAND = {"CumSum": 1, "OneHot": 1, "STFT": 1, "Squeeze": 1, "Unsqueeze": 1, "Dropout": 2}


def objection_to(node: ir.Node) -> str | None:
    """Says what TensorRT rejects about the node, in words that follow the op's name."""
    values = (value for value in (*node.inputs, *node.outputs) if value is not None)
    if any(isinstance(value.type, ir.SequenceType | ir.OptionalType) for value in values):
        return "on a sequence or an optional value"
    if node.domain:  # A plugin, or a contrib op from its table.
        return None
    if is_op(node, "QuantizeLinear", "DequantizeLinear"):
        return _to_quantization(node)
    position = 1 if node.op_type.startswith("Reduce") else _FIXED_OPERAND.get(node.op_type)
    if position and (fixed := _given(node, position)) and depends_on_inputs(fixed):
        return f"with an operand {fixed.name!r} that is known only when it runs"
    return _to_resizing(node) if is_op(node, "Resize") else _to_its_form(node)


def is_fused(attention: ir.Node) -> bool:
    """Whether one of its kernels takes the whole op. Its builder takes no other form."""
    query, key, value = (operand(attention, position) for position in range(3))
    options, shapes = attention.attributes, [list(x.shape or ()) for x in (query, key, value)]
    sizes = {shape[3] if len(shape) == 4 else None for shape in shapes}
    return (
        query.dtype in ONNX_HALVES
        and query not in (key, value)
        and len(sizes) == 1
        and sizes.pop() in _FUSED_HEAD_SIZES
        and len(attention.inputs) <= 4 - options.get_int("is_causal", 0)
        and not any(map(is_used, attention.outputs[1:]))
        and all(options[n].value == usual for n, usual in _UNFUSED_OPTIONS.items() if n in options)
    )


def _given(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def _to_quantization(node: ir.Node) -> str | None:
    codes, scales = operand(node), constant_of(operand(node, 1))
    zero = _given(node, 2)
    if zero and ((tensor := constant_of(zero)) is None or tensor.numpy().astype("f").any()):
        return "with a zero point that is not a constant 0"
    if DataType.UINT8 in (codes.dtype, node.outputs[0].dtype):
        return "of uint8 codes, which it reads as int8"
    is_blocked = node.attributes.get_int("block_size")
    if scales is not None and not is_blocked and (scales.numpy().astype("f") <= 0).any():
        return "with a scale that is not positive"
    return None


def _to_resizing(node: ir.Node) -> str | None:
    options, scales = node.attributes, _given(node, 2)
    if options.get_int("antialias"):
        return "with antialiasing"
    if (mode := options.get_string("coordinate_transformation_mode")) in _MISSING_COORDINATES:
        return f"with the coordinates {mode}"
    if options.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        return "that keeps the aspect ratio"
    if "axes" in options and scales and constant_of(scales) is None:
        return "with axes, and scales that are no constant"
    return None


def _k_of(top_k: ir.Node) -> int:
    tensor = None if (k := _given(top_k, 1)) is None else constant_of(k)
    return top_k.attributes.get_int("k", 0) if tensor is None else int(tensor.numpy().item())


def _has_more_indices_than_data(scatter: ir.Node) -> bool:
    sizes = zip(operand(scatter).shape or (), operand(scatter, 1).shape or (), strict=False)
    return any(isinstance(d, int) and isinstance(i, int) and i > d for d, i in sizes)


def _to_its_form(node: ir.Node) -> str | None:
    options = node.attributes

    def exceeds_one(name: str) -> bool:
        return max(options.get_ints(name, [1])) > 1

    match node.op_type:
        case "ScatterElements" | "ScatterND" if options.get_string("reduction", "none") != "none":
            return "with a reduction"
        case "ScatterElements" if _has_more_indices_than_data(node):
            return "with more indices than data along an axis"
        case "MaxPool" | "LayerNormalization" if len(node.outputs) > 1:
            return "with more than its first output"
        case "MaxPool" | "AveragePool" | "LpPool" if exceeds_one("dilations"):
            return "with a dilation"
        case "ConvTranspose" if exceeds_one("strides") and exceeds_one("dilations"):
            return "with both a stride and a dilation"
        case "Conv" | "ConvTranspose" if (shape := operand(node, 1).shape) and shape.is_dynamic():
            return "with weights of a dynamic size"
        case "EyeLike" if (shape := operand(node).shape) and shape.is_dynamic():
            return "of a dynamic size"
        case "TopK" if _k_of(node) > _LARGEST_K:
            return f"with k above {_LARGEST_K}"
        case op if op in TAKE_NO_VECTOR and len(operand(node).shape or ()) == 1:
            return "on a vector"
        case "Attention" if not is_fused(node):
            return "in a form that it has no kernel for"
        case "BatchNormalization" if len(node.outputs) > 1:
            return "in training"
        case "Dropout" if (mode := _given(node, 2)) and (on := constant_of(mode)) and on.numpy():
            return "in training"
        case "LpPool" | "GlobalLpPool" if options.get_int("p", 2) > 2:
            return "with p above 2"
        case "STFT" if (window := _given(node, 2)) and constant_of(window) is None:
            return "with a window that is no constant"
    return None

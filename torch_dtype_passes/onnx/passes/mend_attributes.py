"""Corrects the attributes and defaults with which exported nodes are invalid, or are misread."""

import math
from collections.abc import Callable

import onnx_ir as ir
import torch

from ..graph.builder import Builder
from ..graph.nodes import ONNX_HALVES, TO_TORCH, DataType, constant_of, is_op, operand


def _filler_has_one_dimension(node: ir.Node) -> None:
    # torch 2.9's group norm gives it none.
    filler = node.attributes.get_tensor("value")
    if filler is not None and not len(filler.shape):
        node.attributes.add(ir.AttrTensor("value", ir.tensor(filler.numpy().reshape(1))))


def _float8_overflows_as_in_eager(node: ir.Node) -> None:
    """Turns saturation off.

    ONNX clips to the largest number by default, where eager gives inf or NaN in most float8 dtypes.
    """
    target = DataType(node.attributes["to"].as_int())
    if (
        target.name.startswith("FLOAT8E")
        and target != DataType.FLOAT8E8M0
        and "saturate" not in node.attributes
    ):
        clips = torch.tensor(1e9, device="cpu").to(TO_TORCH[target]).float().isfinite()
        node.attributes.add(ir.AttrInt64("saturate", int(clips)))


def _open_end_is_infinite(node: ir.Node) -> None:
    """Gives Clip an infinite bound for a missing one.

    ONNX would take the largest number, and an infinity would turn finite.
    """
    x, low, high = (*node.inputs, None, None)[:3]
    dtype = next((v.dtype for v in (*node.outputs, x, low, high) if v and v.dtype), None)
    if dtype and dtype.is_floating_point() and (low is None) != (high is None):
        place, bound = (1, -math.inf) if low is None else (2, math.inf)
        node.resize_inputs(3)
        node.replace_input_with(place, Builder(node, dtype).constant(bound))


def _noise_names_its_dtype(node: ir.Node) -> None:
    """Gives a random op an explicit dtype, so that `Legalize` can choose a wider one."""
    dtype = node.outputs[0].dtype or operand(node).dtype
    if "dtype" not in node.attributes and dtype in ONNX_HALVES:
        node.attributes.add(ir.AttrInt64("dtype", int(dtype)))


def _no_window_starts_in_the_padding(node: ir.Node) -> None:
    """Drops a last window that starts in the padding, as eager does with ``ceil_mode``.

    ONNX counts it before opset 22.
    """
    source, result, attributes = operand(node).shape, node.outputs[0].shape, node.attributes
    has_own_pads = attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    if not (attributes.get_int("ceil_mode") and has_own_pads) or source is None or result is None:
        return
    kernel = attributes["kernel_shape"].as_ints()
    rank = len(kernel)
    strides, dilations = (
        attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations")
    )
    pads = list(attributes.get_ints("pads", [0] * 2 * rank))
    spares = []  # How much of each padded axis lies behind its last window.
    for axis, (size, count) in enumerate(zip(source[2:], result[2:], strict=True)):
        if not isinstance(size, int) or not isinstance(count, int):
            return
        reach = (count - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1
        spares.append(pads[axis] + size + pads[rank + axis] - reach)
    if max(spares) > 0 <= min(spares):
        attributes.add(ir.AttrInt64("ceil_mode", 0))
    elif max(spares) > 0:
        ends = (max(end - max(spare, 0), 0) for end, spare in zip(pads[rank:], spares, strict=True))
        attributes.add(ir.AttrInt64s("pads", [*pads[:rank], *ends]))


def _real_signal_has_its_own_length(node: ir.Node) -> None:
    """Keeps ONNX from inferring a wrong length for an inverse real DFT.

    Unless ``dft_length`` is constant, ONNX infers the spectrum's length for the signal too.

    Runtimes then allocate too little. A Slice that takes everything hides the spectrum's shape.
    """
    length, spectrum = (*node.inputs, None)[1], operand(node)
    is_real = node.attributes.get_int("inverse") and node.attributes.get_int("onesided")
    if not is_real or length is None or constant_of(length) is not None:
        return
    if spectrum.shape is not None or not is_op(spectrum.producer(), "Slice"):
        op = Builder(node, DataType.INT64)
        whole = op("Slice", spectrum, [0], op("Add", length, [2]), [-1])
        whole.type = spectrum.type  # It may not be known yet.
        node.replace_input_with(0, whole)


_MENDS: dict[str, Callable[[ir.Node], None]] = {
    "AveragePool": _no_window_starts_in_the_padding,
    "ConstantOfShape": _filler_has_one_dimension,
    "DFT": _real_signal_has_its_own_length,
    "MaxPool": _no_window_starts_in_the_padding,
    "RandomNormalLike": _noise_names_its_dtype,
    "RandomUniformLike": _noise_names_its_dtype,
}
_AS_IN_EAGER = {"Cast": _float8_overflows_as_in_eager, "Clip": _open_end_is_infinite}


class MendAttributes(ir.passes.InPlacePass):
    """Corrects attributes.

    Without ``as_in_eager``, the graph means what ONNX says, and keeps its answer.
    """

    def __init__(self, *, as_in_eager: bool = True) -> None:
        super().__init__()
        self._mends = _MENDS | (_AS_IN_EAGER if as_in_eager else {})

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for node in model.graph.all_nodes():
            if node.domain == "" and node.op_type in self._mends:
                before = (*node.inputs, *node.attributes.values())
                self._mends[node.op_type](node)
                modified |= (*node.inputs, *node.attributes.values()) != before
        return ir.passes.PassResult(model, modified)

"""Folds an inference BatchNormalization into the Conv, ConvTranspose or Gemm before it.

    BatchNormalization(Conv(x, w, b), ...)      ->      Conv(x, w * factor, b * factor + shift)

The new weights are computed in float64 and rounded once. Where their dtype could not hold them, as
when a tiny variance meets float16, the two ops stay apart.
"""

import numpy as np
import onnx_ir as ir
import torch

from ..graph.nodes import TO_TORCH, constant_of, is_op, is_used, operand


class FoldBatchNorm(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        norms = [node for node in model.graph.all_nodes() if is_op(node, "BatchNormalization")]
        changes = [_fold(norm) for norm in norms]
        return ir.passes.PassResult(model, any(changes))


def _fold(norm: ir.Node) -> bool:
    source, graph = operand(norm), norm.graph
    layer = source.producer()
    if layer is None or graph is None or not _can_fold(layer, norm):
        return False
    bias = layer.inputs[2] if len(layer.inputs) > 2 else None
    tensors = [constant_of(v) for v in (*norm.inputs[1:], layer.inputs[1], bias) if v is not None]
    if any(tensor is None for tensor in tensors):
        return False
    scale, shift, mean, variance, weight, *rest = (t.numpy().astype(np.float64) for t in tensors)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
        offset = rest[0] * layer.attributes.get_float("beta", 1.0) if rest else 0.0
        exact = weight * _along_outputs(factor, weight, layer), (offset - mean) * factor + shift
        rounded = [array.astype(tensors[4].dtype.numpy()) for array in exact]
        if not np.isfinite(rounded[1]).all() or not _is_held(
            exact[0], rounded[0], TO_TORCH[tensors[4].dtype]
        ):
            return False

    layer.resize_inputs(3)
    layer.attributes.pop("beta", None)
    for index, (array, kind) in enumerate(zip(rounded, ("weight", "bias"), strict=True), start=1):
        layer.replace_input_with(
            index, _new_weight(graph, array, layer.inputs[index], f"{source.name}_{kind}")
        )
    ir.convenience.replace_nodes_and_values(graph, norm, [norm], [], norm.outputs[:1], [source])
    return True


def _can_fold(layer: ir.Node, norm: ir.Node) -> bool:
    source = layer.outputs[0]
    return (
        is_op(layer, "Conv", "ConvTranspose", "Gemm")
        and layer.graph is norm.graph
        and len(source.uses()) == 1
        and not source.is_graph_output()
        and len(operand(layer, 1).uses()) == 1  # A shared weight would be stored twice.
        and not norm.attributes.get_int("training_mode")
        and not any(map(is_used, norm.outputs[1:]))
    )


def _along_outputs(factor: np.ndarray, weight: np.ndarray, layer: ir.Node) -> np.ndarray:
    """Returns one number for each output channel, in a shape that broadcasts over the weight."""
    spatial = [1] * (weight.ndim - 2)
    if layer.op_type == "ConvTranspose":  # Its weight is [inputs, outputs of one group, ...].
        groups = layer.attributes.get_int("group", 1)
        per_input = np.repeat(factor.reshape(groups, -1), len(weight) // groups, axis=0)
        return per_input.reshape(*per_input.shape, *spatial)
    is_first = layer.op_type == "Conv" or layer.attributes.get_int("transB")
    return factor.reshape(-1, 1, *spatial) if is_first else factor


def _is_held(exact: np.ndarray, rounded: np.ndarray, dtype: torch.dtype) -> bool:
    """Whether nothing overflowed, and underflow cost no more than rounding does."""
    error = np.linalg.norm(rounded.astype(np.float64) - exact)
    return bool(error <= torch.finfo(dtype).eps * np.linalg.norm(exact))


def _new_weight(graph: ir.Graph, array: np.ndarray, old: ir.Value | None, name: str) -> ir.Value:
    """Stores a folded weight.

    It keeps the name of the one that it replaces, unless something else reads that.
    """
    if old is None or not old.is_initializer() or len(old.uses()) > 1 or old.is_graph_output():
        while name in graph.initializers:
            name += "_"
        old = ir.Value(name=name, const_value=ir.tensor(array))
        graph.register_initializer(old)
    old.const_value = tensor = ir.tensor(array, name=old.name)
    old.shape, old.type = ir.Shape(array.shape), ir.TensorType(tensor.dtype)
    return old

"""Runs the nodes that Python computes: an aten op with no kernel, or the user's custom op."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir
import torch

from ..onnx.graph.custom_ops import USER_FUNCTION
from ..onnx.graph.nodes import PYTHON_KERNEL, TO_TORCH
from .feeds import array_from, tensor_from


def runs_in_python(node: ir.Node) -> bool:
    return PYTHON_KERNEL in node.meta or USER_FUNCTION in node.meta


def run_in_python(node: ir.Node, operands: Iterable[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Takes a tensor for each operand that the node has."""
    if kernel := node.meta.get(PYTHON_KERNEL):
        return list(kernel(*operands))
    given = iter(tensors := list(operands))
    results = node.meta[USER_FUNCTION](*(v and array_from(next(given)) for v in node.inputs))
    usual = next((x.dtype for x in tensors if x.is_floating_point()), torch.float32)
    return [_as_result(*pair, usual) for pair in zip(node.outputs, results, strict=True)]


def _as_result(value: ir.Value, array: np.ndarray, usual: torch.dtype) -> torch.Tensor:
    """numpy is quick to widen, so a float result with no stored dtype has that of the operands."""
    tensor = tensor_from(array).contiguous()
    return tensor.to(
        TO_TORCH.get(value.dtype) or (usual if tensor.is_floating_point() else tensor.dtype)
    )

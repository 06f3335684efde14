"""Translates an op to one opaque ONNX node, which our own runners compute with the op itself.

So lowering can measure and check a graph with an op that has no translation or no kernel.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from ...compat.onnx_exporter import emit_node
from ...compat.operators import OpOverload, autocast_disabled, is_random, schema
from ...compat.trees import tree_leaves, tree_map
from ...fx.interpreter import own_random_numbers
from ...metrics.error import as_real
from ...onnx.graph.metadata import every_node
from ...onnx.graph.nodes import PYTHON_KERNEL
from ...rules.lattice import HALVES

_DOMAIN = "torch_dtype_passes.aten"


def opaque_translations(ops: Iterable[OpOverload]) -> dict[Any, Callable[..., Any]]:
    calls = itertools.count()

    def translation_of(op: OpOverload) -> Callable[..., Any]:
        def opaque(*args: Any, **kwargs: Any) -> Any:
            leaves = tree_leaves((args, kwargs))
            operands = [leaf for leaf in leaves if isinstance(leaf, ir.Value)]
            # The attribute keeps the optimizer from merging calls that differ in their options.
            number, count = {"call": next(calls)}, len(schema(op).returns)
            node = ir.node(str(op), operands, number, domain=_DOMAIN, num_outputs=count, version=1)
            emit_node(node)
            return node.outputs if count > 1 else node.outputs[0]

        return opaque

    return {op: translation_of(op) for op in ops}


def attach_aten_ops(model: ir.Model) -> None:
    """Gives each opaque node of a fresh translation the function that computes it."""
    for node in every_node(model):
        if node.domain == _DOMAIN:
            node.meta[PYTHON_KERNEL] = functools.partial(_call, node.meta["node"])


def _call(node: fx.Node, *operands: torch.Tensor) -> list[torch.Tensor]:
    given = iter(operands)

    def as_recorded(source: fx.Node) -> Any:
        operand, recorded = next(given), source.meta["val"]
        if not torch.is_tensor(recorded):
            return operand.item()
        operand = torch.view_as_complex(operand) if recorded.is_complex() else operand
        return operand.to(recorded.device)

    args, kwargs = fx.node.map_arg((node.args, node.kwargs), as_recorded)
    with torch.no_grad(), autocast_disabled(), own_random_numbers(args, seed=0):
        results = tree_leaves(_as_in_float32(node, args, kwargs))
    return [as_real(torch.as_tensor(result)).contiguous() for result in results]


def _as_in_float32(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Calls the op. A random one draws in float32, since half would give it other numbers."""
    assert callable(node.target)
    if not is_random(node.target):
        return node.target(*args, **kwargs)

    def wide(x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return torch.float32 if x in HALVES else x
        return x.float() if torch.is_tensor(x) and x.dtype in HALVES else x

    args, kwargs = tree_map(wide, (args, kwargs))
    results = zip(
        tree_leaves(node.target(*args, **kwargs)), tree_leaves(node.meta["val"]), strict=True
    )
    return [result.to(recorded.dtype) for result, recorded in results]

"""Prepares a user's file to be run: its custom ops, and the parts around its core."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..compat.tracing_lock import graph_work
from ..onnx.files.maps import restore_maps
from ..onnx.files.weights import load_all_weights
from ..onnx.graph.custom_ops import USER_FUNCTION, CustomOps, attach_functions
from ..onnx.graph.nodes import DataType
from ..onnx.passes.inline_functions import InlineFunctions
from ..targets.onnxruntime_cpu.session import new_session
from .errors import explained
from .feeds import array_from, fed_inputs
from .interpreter import OnnxInterpreter
from .single_nodes import Run

Values = Mapping[str, Any]


@graph_work()
def with_custom_ops(model: ir.Model, functions: CustomOps | None) -> ir.Model:
    if functions is None or functions == {}:
        return model
    if not isinstance(functions, Mapping):
        raise TypeError(
            f"custom_ops= maps names such as 'acme.Shift' to functions, not {functions!r:.60}."
        )
    model = model.clone()
    InlineFunctions()(model)
    attach_functions(model, functions)
    return model


def has_untyped_results(model: ir.Model) -> bool:
    return any(v.type is None for n in model.graph if USER_FUNCTION in n.meta for v in n.outputs)


def type_custom_results(model: ir.Model, feeds: Sequence[torch.Tensor]) -> None:
    """Runs the model once. Few files store a custom op's dtypes, and no schema tells them."""

    def step(node: ir.Node, operands: list[Any], run: Run) -> list[Any]:
        results = run(operands)
        for value, result in zip(node.outputs, results, strict=True):
            if USER_FUNCTION in node.meta and value.type is None:
                is_array = isinstance(result, np.ndarray)
                dtype = (
                    DataType.from_numpy(result.dtype)
                    if is_array
                    else DataType(result.element_type())
                )
                value.type = ir.TensorType(dtype)
        return results

    given = dict(zip(fed_inputs(model), map(array_from, feeds), strict=True))
    stored = {v: v.const_value.numpy() for v in model.graph.inputs if v.const_value is not None}
    OnnxInterpreter(model)(map((stored | given).__getitem__, model.graph.inputs), step)


def part_runner(part: ir.Model | None) -> Callable[[Values], dict[str, Any]]:
    """Returns a function that adds the results of an outer part to the values that it is given."""
    if part is None:
        return dict
    load_all_weights(part := part.clone())
    session = new_session(restore_maps(ir.to_proto(part)).SerializeToString(), threads=1)

    def run(values: Values) -> dict[str, Any]:
        try:
            results = session.run(None, {v.name: values[str(v.name)] for v in part.graph.inputs})
        except Exception as error:  # onnxruntime's errors share no other base class.
            raise explained(error, None) from error
        return {
            **values,
            **dict(zip((str(v.name) for v in part.graph.outputs), results, strict=True)),
        }

    return run

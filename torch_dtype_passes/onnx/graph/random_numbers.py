"""Fixed numbers in the place of a graph's random ones, so that two runs can be compared."""

import functools

import numpy as np
import onnx_ir as ir

from .builder import Builder, apply_rewrite, note_opset
from .nodes import DataType, cast_before, constant_of, is_op

_DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_PERIOD = 16381  # A prime, so that the numbers do not repeat from row to row.


def fixed_draws(model: ir.Model) -> dict[ir.Node, np.ndarray]:
    """Returns a table of numbers for each plain random op, which it repeats.

    The op's position seeds it.
    """
    tables = {}
    for seed, node in enumerate(n for n in model.graph.all_nodes() if is_op(n, *_DRAWS)):
        random, get = np.random.default_rng(seed), node.attributes.get_float
        if "Normal" in node.op_type:
            table = random.normal(get("mean", 0.0), get("scale", 1.0), _PERIOD)
        else:
            table = random.uniform(get("low", 0.0), get("high", 1.0), _PERIOD)
        tables[node] = table.astype(np.float32)
    return tables


def other_draws(model: ir.Model) -> list[ir.Node]:
    """Returns the random ops whose numbers cannot be fixed."""

    def is_training(node: ir.Node) -> bool:
        mode = node.inputs[2] if is_op(node, "Dropout") and len(node.inputs) > 2 else None
        tensor = None if mode is None else constant_of(mode)
        return tensor is not None and bool(tensor.numpy().any())

    nodes = model.graph.all_nodes()
    return [node for node in nodes if is_op(node, "Bernoulli", "Multinomial") or is_training(node)]


def fix_draws(model: ir.Model) -> None:
    """Replaces each plain random op of a typed model by its fixed numbers, in place."""
    note_opset(model)
    for node, table in fixed_draws(model).items():
        apply_rewrite(node, functools.partial(_repeated, table), Builder(node, DataType.INT64))


def _repeated(table: np.ndarray, op: Builder, like: ir.Value | None = None) -> ir.Value:
    op.require("a Slice of a computed size", since=10)
    shape = op.constant(op.options["shape"]) if like is None else op("Shape", like)
    count = (
        [int(np.prod(op.options["shape"]))] if like is None else op("Mul", op("Size", like), [1])
    )
    repeats, wide = op("Add", op("Div", count, _PERIOD), 1), DataType.FLOAT
    numbers = op("Tile", op.constant(table, wide), repeats, to_dtype=wide)
    result = op("Reshape", op("Slice", numbers, [0], count, to_dtype=wide), shape, to_dtype=wide)
    dtype = op.node.outputs[0].dtype
    return result if dtype in (None, wide) else cast_before(op.node, result, dtype, "target")

"""Recognizes a norm, a GELU or a rotary embedding that is written out as small ops.

Each function takes the node that would be the pattern's last, and looks through casts.
"""

import itertools
import math
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from ...formats.keys import REASON_KEY, Reason
from .nodes import (
    ONNX_HALVES,
    DataType,
    constant_of,
    integers_in,
    is_op,
    number_in,
    only_reader,
    operand,
    values_read,
)

_Pattern = TypeVar("_Pattern", "Norm", "Gelu", "Rotary")

GELU_OPSET = 20
# In the meta of a node whose last digits matter: a pattern that ends in it does not become one op.
AS_WRITTEN = "as_written"
# The whole ops have float32 constants and statistics, which would not do for float64.
PATTERN_DTYPES = frozenset({*ONNX_HALVES, DataType.FLOAT})
_ROOT_OF_TWO_OVER_PI = math.sqrt(2 / math.pi)
# For the op inside a GELU: Gelu's name for that form, and the op's operand as a polynomial in x.
_GELUS = {
    "Erf": ("none", [0, math.sqrt(0.5)]),
    "Tanh": ("tanh", [0, _ROOT_OF_TWO_OVER_PI, 0, 0.044715 * _ROOT_OF_TWO_OVER_PI]),
}


@dataclass(frozen=True)
class Norm:
    """A layer norm or an RMS norm over the last axis.

    Attributes:
        x: Its input, as the statistics read it.
        nodes: Its nodes but for casts, with the last one last.
    """

    x: ir.Value
    is_centred: bool
    epsilon: float
    scale: ir.Value | None
    bias: ir.Value | None
    nodes: list[ir.Node]


@dataclass(frozen=True)
class Gelu:
    """``nodes`` has the last one last, and ``inner`` those that feed the Erf or the Tanh."""

    x: ir.Value
    approximate: str
    inner: list[ir.Node]
    nodes: list[ir.Node]


@dataclass(frozen=True)
class Rotary:
    """``x * cos + Concat(-high, low) * sin``, where ``low`` and ``high`` are slices of ``x``."""

    x: ir.Value
    cos: ir.Value
    sin: ir.Value
    low: ir.Node
    high: ir.Node
    nodes: list[ir.Node]


def norm_op(is_centred: bool, opset: int, has_contrib_norms: bool) -> str | None:
    """Returns the op for a layer norm or an RMS norm, if there is one to use."""
    if is_centred:
        return "LayerNormalization" if opset >= 17 or has_contrib_norms else None
    if opset >= 23:
        return "RMSNormalization"
    return "SimplifiedLayerNormalization" if has_contrib_norms else None


def uncast(value: ir.Value) -> ir.Value:
    """Returns the float value that this one was cast from, or else itself."""
    while (cast := value.producer()) and is_op(cast, "Cast", "Identity"):
        if not {value.dtype, operand(cast).dtype} <= PATTERN_DTYPES:
            break
        value = operand(cast)
    return value


def _orders(node: ir.Node | None, op_type: str) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yields the two operands of a commutative op, both ways round."""
    if node and is_op(node, op_type) and len(node.inputs) == 2:
        yield operand(node), operand(node, 1)
        yield operand(node, 1), operand(node)


def _source(value: ir.Value, op_type: str) -> ir.Node | None:
    return node if is_op(node := uncast(value).producer(), op_type) else None


def patterns_to_fuse(
    model: ir.Model, pattern_at: Callable[[ir.Node], _Pattern | None]
) -> Iterator[_Pattern]:
    """Yields each pattern that may become one op. The caller may replace it meanwhile."""
    for node in list(model.graph.all_nodes()):
        found = pattern_at(node) if node.graph is not None else None
        if found and AS_WRITTEN not in found.nodes[-1].meta:
            yield found


def norm_at(node: ir.Node) -> Norm | None:
    """Takes the node that divides by the deviation. The scale and the bias may follow it."""
    for numerator, root, nodes in _quotients(node):
        total = _source(operand(root), "Add")
        for variance, small in _orders(total, "Add"):
            mean, epsilon = _row_mean(variance), _scalar_in(small)
            square = mean and _square_of(numerator, operand(mean))
            if total and mean and square and epsilon is not None and epsilon >= 0:
                return _completed(operand(square), epsilon, [square, mean, total, root, *nodes])
    return None


def _scalar_in(value: ir.Value) -> float | None:
    """Returns a constant's number, unless its axes could add some to a tensor's."""
    tensor = constant_of(value := uncast(value))
    return number_in(value) if tensor is not None and len(tensor.shape) < 2 else None


def _quotients(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Node, list[ir.Node]]]:
    """Yields the numerator, the Sqrt and the other nodes of ``x / sqrt(v)`` in any spelling."""
    if is_op(node, "Div") and (root := _source(operand(node, 1), "Sqrt")):
        yield operand(node), root, [node]
    for numerator, factor in _orders(node, "Mul"):
        inverse = _source(factor, "Reciprocal") or _source(factor, "Div")
        if not inverse or not (root := _source(operand(inverse, -1), "Sqrt")):
            continue
        if is_op(inverse, "Reciprocal") or _scalar_in(operand(inverse)) == 1:
            yield numerator, root, [inverse, node]


def _row_mean(value: ir.Value) -> ir.Node | None:
    """Returns the value's producer, if that averages the last axis and keeps it."""
    mean = _source(value, "ReduceMean")
    if mean is None or not mean.attributes.get_int("keepdims", 1):
        return None
    given = integers_in(mean.inputs[1]) if len(mean.inputs) > 1 else None
    axes, shape = given or list(mean.attributes.get_ints("axes", ())), operand(mean).shape
    return mean if axes == [-1] or (shape and axes == [len(shape) - 1]) else None


def _square_of(x: ir.Value, value: ir.Value) -> ir.Node | None:
    if (power := _source(value, "Pow")) and _scalar_in(operand(power, 1)) == 2:
        return power if _is_same(operand(power), x) else None
    product = _source(value, "Mul")
    return product if product and all(_is_same(each, x) for each in values_read(product)) else None


def _is_same(a: ir.Value, b: ir.Value) -> bool:
    """Some models subtract the mean twice: for the variance, and for the result."""
    if (first := _source(a, "Sub")) and (second := _source(b, "Sub")):
        return list(map(uncast, values_read(first))) == list(map(uncast, values_read(second)))
    return uncast(a) is uncast(b)


def _completed(x: ir.Value, epsilon: float, nodes: list[ir.Node]) -> Norm:
    """Adds the centring before the statistics, and the scale and the bias after them."""
    centring = _source(x, "Sub")
    mean = centring and _row_mean(operand(centring, 1))
    is_centred = False
    if centring and mean and uncast(operand(mean)) is uncast(operand(centring)):
        x, nodes, is_centred = operand(mean), [mean, centring, *nodes], True
    scale = _next_by_channel(nodes, "Mul", x)
    bias = _next_by_channel(nodes, "Add", x) if is_centred and scale else None
    return Norm(x, is_centred, epsilon, scale, bias, nodes)


def _next_by_channel(nodes: list[ir.Node], op_type: str, x: ir.Value) -> ir.Value | None:
    """If such an op applies a vector to each row next, appends it and returns the vector."""
    value = nodes[-1].outputs[0]
    while (reader := only_reader(value)) and is_op(reader, "Cast", "Identity"):
        if uncast(reader.outputs[0]) is not uncast(value):
            return None
        value = reader.outputs[0]
    width = x.shape[-1] if x.shape else None
    for own, vector in _orders(reader, op_type):
        if reader and own is value and (shape := uncast(vector).shape) and len(shape) == 1:
            is_alike = shape[0] == width if isinstance(width, int) else shape[0] != 1
            if is_alike and isinstance(shape[0], int):
                nodes.append(reader)
                return vector
    return None


def gelu_at(node: ir.Node) -> Gelu | None:
    """Takes the last Mul of ``x / 2 * (1 + f(p(x)))``, however its factors are grouped."""
    products: list[ir.Node] = []
    factors = _factors(node.outputs[0], products) if is_op(node, "Mul") else []
    for half, x, gate in itertools.permutations(factors) if len(factors) == 3 else ():
        total = _source(gate, "Add") if _scalar_in(half) == 0.5 else None
        for one, squashed in _orders(total, "Add"):
            squash = _source(squashed, "Erf") or _source(squashed, "Tanh")
            if not (total and squash and _scalar_in(one) == 1):
                continue
            inner: list[ir.Node] = []
            found = _polynomial(operand(squash), uncast(x), inner)
            approximate, wanted = _GELUS[squash.op_type]
            if found is None or len(found) != len(wanted):
                continue
            if np.allclose(found.coef, wanted, rtol=_precision_of(squash), atol=0):
                return Gelu(x, approximate, inner, [*inner, squash, total, *products])
    return None


def _precision_of(node: ir.Node) -> float:
    """Returns how far a constant may be off, after its few roundings."""
    dtype = node.outputs[0].dtype
    return 4 * float(dtype.eps) if dtype else 0.0


def _factors(value: ir.Value, products: list[ir.Node]) -> list[ir.Value]:
    """Returns the three factors of a Mul of which one operand is a Mul, or else none."""
    last = value.producer()
    for first, third in _orders(last, "Mul"):
        inner = _source(first, "Mul")
        if last and inner and only_reader(inner.outputs[0]):
            products += inner, last
            return [*values_read(inner), third]
    return []


def _polynomial(value: ir.Value, x: ir.Value, nodes: list[ir.Node]) -> Polynomial | None:
    """Returns the value as a polynomial in ``x``, and collects its few nodes."""
    if uncast(value) is x:
        return Polynomial([0, 1])
    if (number := _scalar_in(value)) is not None:
        return Polynomial([number])
    node = uncast(value).producer()
    if not node or not is_op(node, "Add", "Mul", "Div", "Pow") or len(nodes) > 6:
        return None
    nodes.append(node)
    if (left := _polynomial(operand(node), x, nodes)) is None:
        return None
    if (right := _polynomial(operand(node, 1), x, nodes)) is None:
        return None
    if is_op(node, "Add", "Mul"):
        return left + right if is_op(node, "Add") else left * right
    number = _scalar_in(operand(node, 1))
    if is_op(node, "Div"):
        return left / number if number else None
    return left ** int(number) if number in (2, 3) else None


def rotary_at(node: ir.Node) -> Rotary | None:
    """Takes the Add. It does not look at where the slices cut, nor at what ``cos`` holds."""
    for straight, crossed in _orders(node, "Add"):
        by_cos, by_sin = _source(straight, "Mul"), _source(crossed, "Mul")
        for rotated, sin in _orders(by_sin, "Mul"):
            joined = _source(rotated, "Concat")
            negated = joined and len(joined.inputs) == 2 and _source(operand(joined), "Neg")
            if not (joined and negated and by_cos and by_sin):
                continue
            high, low = _source(operand(negated), "Slice"), _source(operand(joined, 1), "Slice")
            for x, cos in _orders(by_cos, "Mul"):
                if low and high and uncast(operand(low)) is uncast(operand(high)) is uncast(x):
                    nodes = [low, high, negated, joined, by_cos, by_sin, node]
                    return Rotary(x, cos, sin, low, high, nodes)
    return None


def cast_reason_in(nodes: Sequence[ir.Node]) -> Reason:
    """Returns the reason of a pattern's casts, for those that move to its borders."""
    sources = (value.producer() for node in nodes for value in values_read(node))
    notes = (node.metadata_props for node in sources if node and is_op(node, "Cast"))
    return typing.cast(Reason, next((n[REASON_KEY] for n in notes if REASON_KEY in n), "model"))

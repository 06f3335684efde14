"""Writes a kernel out as the steps that it rounds after, for the strict runner."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...onnx.graph.builder import Builder, apply_rewrite, note_opset
from ...onnx.graph.contractions import PRODUCTS, bias_after, summed_axes
from ...onnx.graph.nodes import TO_TORCH, DataType, constant_of, is_op, operand, opset_of
from ...onnx.graph.proofs import computed_by
from ...onnx.legalization.backend import Backend
from .half_accumulator import Order, Sum, kept_in_half

# Keys in a node's meta.
STANDS_FOR = "stands_for"  # The op of the user's graph that it is a step of.
IS_INNER = "is_inner"  # A step whose result no report shows.
FROM_SOFTMAX = "from_softmax"  # In the meta of an input that stands for a softmax's result.
SEED = "seed"  # In the model's meta: the input that picks the noise of its half sums.


class Steps(Builder):
    """Emits a kernel's steps.

    Its own ops are in the node's dtype, and so round. Those of ``wide`` and ``whole`` do not.
    """

    def __init__(self, node: ir.Node, model: ir.Model) -> None:
        super().__init__(node)
        self.model, self.shown, self.opset = model, list[ir.Value](), opset_of(model)
        self.wide = functools.partial(self._in, DataType.FLOAT)
        self.whole = functools.partial(self._in, DataType.INT64)

    def _in(self, dtype: DataType, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        builder = Builder(self.node, dtype)
        builder.emitted, builder.opset = self.emitted, self.opset
        return builder(op_type, *operands, **attributes)

    def cast(self, value: ir.Value, dtype: DataType) -> ir.Value:
        return self("Cast", value, to=int(dtype), to_dtype=dtype)

    def up(self, value: ir.Value) -> ir.Value:
        return self.cast(value, DataType.FLOAT)

    def down(self, value: ir.Value) -> ir.Value:
        return self.cast(value, self.dtype)

    def show(self, value: ir.Value) -> ir.Value:
        """Lets reports show a step that may overflow where the result would not."""
        self.shown.append(value)
        return value

    def reduce(self, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Keeps the axes, and takes them as the opset does."""
        assert x.dtype is not None
        if self.opset < (13 if op_type == "ReduceSum" else 18):
            return self._in(x.dtype, op_type, x, axes=list(axes))
        return self._in(x.dtype, op_type, x, self.constant(list(axes), DataType.INT64))

    def sum_as_the_node(self, x: ir.Value) -> ir.Value:
        """Sums over the axes that the node reduces."""
        assert x.dtype is not None
        options, axes = self.options, [*filter(None, self.node.inputs[1:])]
        if "axes" in options and self.opset >= 13:  # ReduceSum took them as an input sooner.
            axes = [self.constant(options.pop("axes"), DataType.INT64)]
        return self._in(x.dtype, "ReduceSum", x, *axes, **options)

    def terms_in_each(self, x: ir.Value, total: ir.Value) -> ir.Value:
        terms, sums = (self.up(self.whole("Size", v)) for v in (x, total))
        return self.wide("Div", terms, self.wide("Max", sums, 1))

    def size(self, x: ir.Value, axis: int) -> ir.Value | int:
        known = x.shape[axis] if x.shape else None
        if isinstance(known, int):
            return known
        return self.up(self.whole("Gather", self.whole("Shape", x), axis))

    def product(self, *factors: ir.Value | float) -> Any:
        """Multiplies in float32, and folds the factors that are plain numbers."""
        known: Any = math.prod(x for x in factors if not isinstance(x, ir.Value))
        others = (x for x in factors if isinstance(x, ir.Value))
        return functools.reduce(functools.partial(self.wide, "Mul"), others, known)

    def by_channel(self, vector: ir.Value, like: ir.Value) -> ir.Value:
        """Reshapes a vector to broadcast along the second axis of a tensor like ``like``."""
        rank = self.whole("Shape", self.whole("Shape", like))
        ones = self.whole("Expand", [1], self.whole("Sub", rank, 2))
        return self("Reshape", vector, self.whole("Concat", [-1], ones, axis=0))

    def density(self, x: ir.Value) -> ir.Value | float:
        """Returns the share of its elements that are not zero. Adding a zero rounds nothing."""
        if (tensor := constant_of(x)) is not None:
            return np.count_nonzero(tensor.numpy().view("u2") << 1) / max(tensor.size, 1)
        count = self.wide("ReduceL1", self.wide("Sign", self.up(x)), keepdims=0)
        return self.wide("Div", count, self.wide("Max", self.up(self.whole("Size", x)), 1))

    def in_half(self, exact: Sum, order: Order) -> ir.Value:
        """Adds the error of a half accumulator.

        It calls a function, since onnxruntime inlines its forty ops faster than we do.
        """
        is_short = exact.is_short(order)
        agreement = [] if exact.agreement is None or is_short else [exact.agreement]
        function = _half_sum_function(order, is_short, bool(agreement), self.dtype, self.opset)
        self.model.functions[function.identifier()] = function
        self.model.opset_imports[function.domain] = 1
        if SEED not in self.model.meta:
            self.model.meta[SEED] = ir.val("torch_dtype_passes.seed", DataType.FLOAT, ir.Shape([]))
            self.model.graph.inputs.append(self.model.meta[SEED])
        operands = self.model.meta[SEED], exact.total, exact.squares, exact.terms, *agreement
        result = self.wide(function.name, *operands)
        self.emitted[-1].domain = function.domain
        return self.show(self.down(result))

    def half_sum(
        self, x: ir.Value, order: Order, add: Callable[[ir.Value], ir.Value] | None = None
    ) -> ir.Value:
        """Sums with a half accumulator.

        ``add`` sums a float32 tensor, by default as the node does.
        """
        add, wide = add or self.sum_as_the_node, self.up(x)
        total, squares = add(wide), add(self.wide("Mul", wide, wide))
        terms = self.wide("Mul", self.terms_in_each(x, total), self.density(x))
        return self.in_half(Sum(total, squares, terms), order)


@functools.cache
def _half_sum_function(
    order: Order, is_short: bool, is_mean: bool, half: DataType, opset: int
) -> ir.Function:
    names = "seed", "total", "squares", "terms", *["agreement"] * is_mean
    tape, inputs = ir.tape.Tape(), list(map(ir.val, names))

    def constant(number: float) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(number, np.float32))})

    def op(op_type: str, *operands: Any) -> ir.Value:
        return tape.op(op_type, [x if isinstance(x, ir.Value) else constant(x) for x in operands])

    seed, total, squares, terms, *agreement = inputs
    exact = Sum(total, squares, terms, 0 if is_short else math.inf, *agreement)
    result = kept_in_half(op, exact, order, TO_TORCH[half], seed)
    graph = ir.Graph(inputs, [result], nodes=tape.nodes, opset_imports={"": opset})
    kind = "mean" if is_mean else "short" if is_short else "long"
    name = f"sum_{half.name}_{order.lanes}_{order.block}_{kind}"
    return ir.Function("torch_dtype_passes", name, graph=graph, attributes=[])


def write_out_narrow_kernels(model: ir.Model, backend: Backend) -> bool:
    """Returns whether there were any."""
    note_opset(model)
    for node in list(model.graph.all_nodes()):
        if kernel := backend.narrow_kernel_of(node):
            _write_out(node, kernel.steps, model)
    for node in list(model.graph.all_nodes()):
        if is_op(node, *PRODUCTS) and (block := backend.terms_per_rounding(node)):
            is_seeded = backend.sums_start_at_the_bias and not node.attributes.get_int("transB")
            _write_out(node, functools.partial(_product, Order(block=block), is_seeded), model)
    return any(STANDS_FOR in node.meta for node in model.graph.all_nodes())


def _write_out(node: ir.Node, steps: Callable[..., ir.Value], model: ir.Model) -> None:
    builder = Steps(node, model)
    if len(node.outputs) == 1:
        apply_rewrite(node, steps, builder)
    else:  # The node stays for its other results, such as a cache.
        old, new = node.outputs[0], steps(builder, *node.inputs)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, new.shape, old.name = old.name, old.shape, f"{old.name}_unused"
    *inner, last = builder.emitted
    for part in inner:
        part.meta[IS_INNER] = not any(part.outputs[0] is value for value in builder.shown)
    for part in (*inner, last):
        part.meta[STANDS_FOR] = node.meta.get(STANDS_FOR, node.op_type)


def _product(
    order: Order, starts_at_the_bias: bool, op: Steps, *operands: ir.Value | None
) -> ir.Value:
    node, options = op.node, op.options
    given = [value for value in operands if value is not None]
    factors, bias = (given, []) if is_op(node, "Einsum") else (given[:2], given[2:])
    alpha, beta = (options.pop(name, 1.0) for name in ("alpha", "beta"))
    nothing = [0] * is_op(node, "Gemm")  # Before opset 11 it needs something to add.
    wide = list(map(op.up, factors))
    total = op.wide(node.op_type, *wide, *nothing, **options)
    squares = op.wide(node.op_type, *(op.wide("Mul", x, x) for x in wide), *nothing, **options)

    most: float = 1.0
    if is_op(node, "ConvTranspose"):
        most /= options.get("group", 1) * math.prod(options.get("strides", ()))
    sizes = [op.size(value, axis) for value, axis in summed_axes(node)]
    terms = op.product(most, *sizes, *map(op.density, factors))
    most *= math.prod(math.inf if isinstance(size, ir.Value) else size for size in sizes)

    agreement, are_matrices = None, all(len(x.shape or ()) > 1 for x in factors)
    if is_op(node, "MatMul") and are_matrices and is_softmax_result(factors[0]):
        values = wide[1], op.wide("Mul", wide[1], wide[1])
        mean, mean_square = (op.reduce("ReduceMean", x, [-2]) for x in values)
        agreement = op.wide("Div", op.wide("Mul", mean, mean), op.wide("Add", mean_square, 1e-36))

    bias = [x if is_op(node, "Gemm") else op.by_channel(x, operand(node, 1)) for x in bias]
    # A session makes one Gemm of a MatMul and a stored bias.
    later = [x for x in [bias_after(node)] if x is not None and x.is_initializer()]
    for start in map(op.up, (*bias, *later) if starts_at_the_bias else ()):
        # Each step then rounds at the bias's size too, as a walk of six times these squares does.
        offset = op.wide("Relu", op.wide("Mul", start, op.wide("Add", start, total)))
        squares = op.wide("Add", squares, op.wide("Mul", offset, 6))
    result = op.in_half(Sum(total, squares, terms, most, agreement), order)
    result = result if alpha == 1 else op("Mul", result, alpha)
    for added in bias:
        result = op("Add", result, added if beta == 1 else op("Mul", added, beta))
    return result


def is_softmax_result(value: ir.Value) -> bool:
    """Whether it comes from a softmax, with at most a cast or a guard against NaN between."""
    while (node := computed_by(value)) is not None:
        if node.meta.get(STANDS_FOR, node.op_type) == "Softmax":
            return True
        if not is_op(node, "Cast", "Where"):
            break
        value = operand(node, -1)
    return bool(value.meta.get(FROM_SOFTMAX))

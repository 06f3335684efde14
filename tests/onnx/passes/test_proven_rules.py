"""Attacks each optimizer rule's conditions: attributes, broadcasting, dynamic and empty sizes.

Each strategy builds a graph around the rule's pattern, often one that the rule must leave alone.
onnxruntime, with its own optimizer off, has to give the same bits before and after.
"""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from torch_dtype_passes.onnx.graph.nodes import remove_unused_nodes
from torch_dtype_passes.onnx.passes.fold_batch_norm import FoldBatchNorm
from torch_dtype_passes.onnx.passes.fuse_gelu import FuseGelu
from torch_dtype_passes.onnx.passes.fuse_norms import FuseNorms
from torch_dtype_passes.onnx.passes.fuse_rotary_embeddings import FuseRotaryEmbeddings
from torch_dtype_passes.onnx.passes.merge_unsqueezes import MergeUnsqueezes
from torch_dtype_passes.onnx.passes.share_attention_heads import ShareAttentionHeads
from torch_dtype_passes.onnx.passes.zero_rows_last import ZeroRowsLast
from torch_dtype_passes.onnx.proven_rules import PROVEN_RULES, apply_rules
from torch_dtype_passes.targets.onnxruntime_cpu.session import new_session

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


class Graph:
    """Builds a graph, and draws its choices."""

    def __init__(self, draw):
        self.draw, self.tape, self.feeds = draw, ir.tape.Tape(), {}
        self.inputs, self.random = [], np.random.default_rng(0)

    def pick(self, *choices):
        """The first choice is the one that the rule is for, and is the likeliest."""
        return self.draw(st.sampled_from([choices[0], *choices]))

    def sizes(self, rank=None, least=0):
        counts = {"min_size": rank or 1, "max_size": rank or 3}
        return self.draw(st.lists(st.sampled_from([2, 3, 1, 4, least]), **counts))

    def values(self, shape, dtype=np.float32):
        return self.random.choice([-0.0, 0.0, -3, -1, 0.5, 2], shape).astype(dtype)

    def input(self, shape, dtype=np.float32, may_be_dynamic=True):
        name = f"x{len(self.inputs)}"
        self.feeds[name] = array = self.values(shape, dtype)
        sizes = [f"n{n}" if may_be_dynamic and self.pick(False, False, True) else n for n in shape]
        self.inputs.append(ir.val(name, ir.tensor(array).dtype, sizes))
        return self.inputs[-1]

    def constant(self, array):
        return self.tape.initializer(ir.tensor(array), f"c{len(self.tape.initializers)}")

    def __call__(self, op_type, *operands, **attributes):
        inputs = [o if isinstance(o, ir.Value) else self.constant(np.array(o)) for o in operands]
        return self.tape.op(op_type, inputs, attributes)

    def model(self, result):
        tape = self.tape
        graph = ir.Graph(
            self.inputs,
            [result],
            nodes=tape.nodes,
            initializers=tape.initializers,
            opset_imports={"": 23},
            name="g",
        )
        return ir.from_proto(
            onnx.shape_inference.infer_shapes(
                ir.to_proto(ir.Model(graph, ir_version=11)), data_prop=True
            )
        )


def cast_filler(g, **filler):
    zeros = g("ConstantOfShape", g("Shape", g.input(g.sizes())), **filler)
    return g("Cast", zeros, to=g.pick(10, 1, 2, 3, 7, 9, 11))


def cast_any_filler(g):
    number = g.pick(1, 0, -0.0, 0.1, 300.7, -2.5, 1e5, 1 + 2**-11 + 2**-30)
    return cast_filler(g, value=ir.tensor(np.array([number]).astype(g.pick("f4", "f8", "i8"))))


def cast_zeros(g):
    return cast_any_filler(g) if g.pick(False, True) else cast_filler(g)


def sliced(g):
    shape = g.sizes()
    axis = g.pick(0, -1)
    start, end = g.pick(0, 1, -1, -9), g.pick(2**63 - 1, shape[axis], 2, -1, -9)
    return g("Slice", g.input(shape), [start], [end], [axis], [g.pick(1, -1, 2)])


def reshaped_like(g):
    shape = g.sizes()
    like = g.input(g.draw(st.permutations(shape)))
    return g("Reshape", g.input(shape), g("Shape", like), allowzero=g.pick(1, 0))


def reshaped_twice(g):
    shape = g.sizes(3)
    first, second = (g.draw(st.permutations(shape)) for _ in range(2))
    second = [g.pick(n, n, 0, -1) for n in second]
    once = g("Reshape", g.input(shape), first, allowzero=1)
    return g("Reshape", once, second, allowzero=g.pick(0, 1))


def squeezed_then_flat(g):
    return g("Reshape", g("Squeeze", g.input(g.sizes(g.pick(1, 2)))), [-1])


def two_relus(g):
    return g("Relu", g("Relu", g.input(g.sizes())))


def transposed(g, x=None):
    order = {"perm": g.draw(st.permutations(range(3)))} if g.pick(True, False) else {}
    return g("Transpose", x or g.input(g.sizes(3)), **order)


def unsqueezed_twice(g):
    first, second = (g.pick([0], [1], [2, 0], [1, 3], [-1], [0, -2]) for _ in range(2))
    return g("Unsqueeze", g("Unsqueeze", g.input(g.sizes(2)), first), second)


def scattered(g, rows_of):
    shape = g.sizes(2, least=1)
    x = g.input(shape)
    return g(
        "ScatterND", x, rows_of(x, shape), g.input(shape), reduction=g.pick("none", "add", "max")
    )


def scattered_static(g):
    return scattered(g, lambda x, shape: np.arange(shape[0])[:: g.pick(1, -1), None].copy())


def scattered_dynamic(g):
    def rows(x, shape):
        count = g("Gather", g("Shape", x, start=0), g.pick(0, 1), axis=0)
        return g("Unsqueeze", g("Range", g.pick(0, 1), count, 1), [-1])

    return scattered(g, rows)


def convolution(g, x, *weights, op_type="Conv"):
    options = {"strides": [g.pick(1, 2)], "dilations": [g.pick(1, 2)]}
    options |= g.pick({"pads": [1, 0]}, {}, {"auto_pad": "VALID"})
    return g(op_type, x, *weights, **options)


def padded_convolution(g):
    pads = [0, 0, g.pick(1, 0, -1), g.pick(0, 0, 1), 0, g.pick(2, 0, -1)]
    filler = np.float32(g.pick(0, -0.0, 1e-9, 1))
    x = g("Pad", g.input([1, 2, 6]), pads, filler, mode=g.pick("constant", "edge"))
    return convolution(g, x, g.values([2, 2, 2]))


def bias(g, shape=(2,)):
    return np.full(shape, g.pick(0, -0.0, 1e-30), np.float32)


def with_bias(op_type):
    return lambda g: convolution(
        g, g.input([1, 2, 6]), g.values([2, 2, 2]), bias(g), op_type=op_type
    )


def gemm_with_bias(g):
    options = {"alpha": g.pick(1.0, -2.0), "beta": g.pick(1.0, 0.5), "transB": g.pick(0, 1)}
    return g(
        "Gemm", g.input([3, 2]), g.values([2, 2]), bias(g, g.pick((2,), (3, 1), ())), **options
    )


def norm(g):
    dtype = g.pick(np.float32, np.float16, np.float64)
    inside = np.float32 if dtype == np.float16 else dtype
    x = g.input([4, 4], dtype)
    x = g("Cast", x, to=FLOAT) if dtype == np.float16 else x

    def mean(value):
        return g("ReduceMean", value, [g.pick(-1, 1, 0)], keepdims=g.pick(1, 1, 0))

    x = g("Sub", x, mean(x)) if g.pick(False, True) else x
    square = g("Pow", x, inside(g.pick(2, 2.00001))) if g.pick(True, False) else g("Mul", x, x)
    root = g("Sqrt", g("Add", mean(square), np.full(g.pick((), (1, 1, 1)), 1e-3, inside)))
    y = g("Mul", x, g("Reciprocal", root)) if g.pick(True, False) else g("Div", x, root)
    is_cast_back = dtype == np.float16 and g.pick(True, False)
    y = g("Cast", y, to=10) if is_cast_back else y
    for op_type in g.pick(["Mul"], ["Mul", "Add"], ["Add"], []):
        vector = g.values(g.pick([4], [4, 1], [3, 1, 4], []), dtype if is_cast_back else inside)
        y = g(op_type, *[y, vector][:: g.pick(1, -1)])
    return y


def gelu(g):
    x, number = g.input(g.sizes()), np.float32
    if g.pick(True, False):
        squashed = g("Erf", g("Div", x, number(g.pick(2**0.5, 1.41))))
    else:
        cube = g("Mul", g("Pow", x, number(g.pick(3, 2))), number(g.pick(0.044715, 0.04)))
        squashed = g("Tanh", g("Mul", number((2 / np.pi) ** 0.5), g("Add", x, cube)))
    gate, other = g("Add", squashed, number(g.pick(1, 1, 2))), g.pick(x, x, g("Neg", x))
    a, b, c = g.draw(st.permutations([gate, other, np.full(g.pick((), (1, 1, 1, 1)), 0.5, "f")]))
    return g("Mul", g("Mul", a, b), c)


def rotary_embedding(g):
    x = g.input([2, 2, 3, 4])
    angles = g.input(g.pick([2, 3, 2], [1, 3, 2], [2, 1, 2]))
    both = g("Concat", angles, g.pick(angles, angles, g("Neg", angles)), axis=-1)
    cos, sin = (g("Unsqueeze", g(name, both), [1]) for name in ("Cos", "Sin"))
    cut, end = g.pick(2, 2, 1), g.pick(4, 2**63 - 1)
    low, high = g("Slice", x, [0], [cut], [3], [1]), g("Slice", x, [cut], [end], [-1])
    low, high = (low, high) if g.pick(True, True, False) else (high, low)
    return g("Add", g("Mul", x, cos), g("Mul", g("Concat", g("Neg", high), low, axis=-1), sin))


def repeated_heads(g):
    def repeated():
        heads = g("Unsqueeze", g.input([1, 2, 3, 4], may_be_dynamic=False), [g.pick(2, 2, 1)])
        return g("Reshape", g("Expand", heads, [1, 2, 2, 3, 4]), [1, 4, 3, 4])

    return g("Attention", g.input([1, 4, 2, 4], may_be_dynamic=False), repeated(), repeated())


def zeroed_rows(g):
    heads = g("MatMul", g.input([2, 2, 2, 3]), g.input([2, 2, 3, 2], may_be_dynamic=False))
    rows = g.input(g.pick([2, 1, 2, 1], [2, 1], [1, 1, 1, 1], [2, 2, 2, 1], [2, 2, 1]))
    zeroed = g("Where", g("Less", rows, np.float32(0)), np.float32(0), heads)
    merged = g("Transpose", zeroed, perm=g.pick([0, 2, 1, 3], [0, 1, 3, 2]))
    return g("Reshape", merged, g.pick([2, 2, 4], [-1, 4], [0, 0, 0, 2], [4, 2, 2]))


def normalized_layer(g):
    dtype, kind = g.pick(np.float32, np.float16), g.pick("Conv", "ConvTranspose", "Gemm")
    offset = [g.values([4], dtype)] if g.pick(True, False) else []
    if kind == "Gemm":
        options = {"alpha": g.pick(1.0, -2.0), "beta": g.pick(1.0, 0.5), "transB": g.pick(0, 1)}
        y = g(kind, g.input([3, 4], dtype), g.values([4, 4], dtype), *offset, **options)
    else:
        group = g.pick(1, 2, 4)
        y = g(
            kind,
            g.input([1, 4, 3], dtype),
            g.values([4, 4 // group, 2], dtype),
            *offset,
            group=group,
        )
    scale, shift, mean = (g.values([4], dtype) for _ in range(3))
    variance = np.array([1, 0.25, 4, g.pick(9, 0)], dtype)
    normal = g(
        "BatchNormalization", y, scale, shift, mean, variance, epsilon=g.pick(1e-5, 1e-12, 0.5)
    )
    return g("Add", normal, y) if g.pick(False, False, True) else normal


ATTACKS = {
    "cast_constant_of_shape_rule": cast_any_filler,
    "cast_constant_of_shape_without_value_rule": cast_zeros,
    "collapse_slice_rule": sliced,
    "collapse_slice2_rule": sliced,
    "materialize_reshape_shape_rule": reshaped_like,
    "reshape_reshape_rule": reshaped_twice,
    "squeeze_reshape_1d_rule": squeezed_then_flat,
    "successive_relu_rule": two_relus,
    "no_op_transpose_rule": transposed,
    "transpose_transpose_rule": lambda g: transposed(g, transposed(g)),
    "no_op_static_scatter_nd_rule": scattered_static,
    "no_op_dynamic_scatter_nd_rule": scattered_dynamic,
    "fuse_pad_into_conv_rule": padded_convolution,
    "remove_optional_bias_from_conv_rule": with_bias("Conv"),
    "remove_optional_bias_from_conv_transpose_rule": with_bias("ConvTranspose"),
    "remove_optional_bias_from_gemm_rule": gemm_with_bias,
}
# These round at other places than the ops that they replace.
FUSIONS = (norm, gelu, rotary_embedding, repeated_heads, normalized_layer)


def run(model, feeds):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    return new_session(proto.SerializeToString()).run(None, feeds)[0]


def attack(build, rewrite):
    fired = []

    @settings(max_examples=80)
    @given(st.data())
    def holds(data):
        graph = Graph(data.draw)
        result = build(graph)
        try:
            model = graph.model(result)
            want = run(model, graph.feeds)
        except Exception:  # The draw is no valid graph to begin with.
            assume(False)
        fired.append(rewrite(model))
        remove_unused_nodes(model)
        got = run(model, graph.feeds)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if build in FUSIONS:
            rounding = 8 * np.finfo(want.dtype).eps
            size = np.abs(want[np.isfinite(want)]).max(initial=1)
            np.testing.assert_allclose(got, want, rtol=rounding, atol=rounding * size)
        else:
            assert got.tobytes() == want.tobytes()

    holds()
    assert any(fired), "The attack never reached the rule."


@pytest.mark.parametrize("rule", PROVEN_RULES, ids=lambda rule: rule.name)
def test_a_rule_changes_no_value(rule):
    attack(ATTACKS[rule.name], lambda model: apply_rules(model, [rule]))


@pytest.mark.parametrize(
    ("build", "rewrite"),
    [
        (norm, FuseNorms()),
        (gelu, FuseGelu()),
        (rotary_embedding, FuseRotaryEmbeddings()),
        (repeated_heads, ShareAttentionHeads()),
        (zeroed_rows, ZeroRowsLast()),
        (unsqueezed_twice, MergeUnsqueezes()),
    ],
    ids=lambda given: getattr(given, "__name__", ""),
)
def test_our_own_rewrite_changes_no_value(build, rewrite):
    attack(build, lambda model: rewrite(model).modified)


def test_folding_a_batch_norm_changes_no_value():
    attack(normalized_layer, lambda model: FoldBatchNorm()(model).modified)

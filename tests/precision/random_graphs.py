"""Random ONNX graphs, with the forms that other tools write. Every activation is [N, 8]."""

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

WIDTH = 8
_UNARY = ["Relu", "Tanh", "Sigmoid", "Softmax", "Neg", "Abs", "Identity"]


def _rows(name, shape=("N", WIDTH), dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


class Builder:
    """Writes one graph. A body is a builder that also sees the values of those around it."""

    def __init__(self, draw, opset, outer=None):
        self.draw, self.opset, self.root = draw, opset, outer.root if outer else self
        self.depth = outer.depth + 1 if outer else 0
        self.values = list(outer.values) if outer else ["x"]
        self.shared = list(outer.shared) if outer else []
        self.nodes, self.weights, self.count = [], {}, 0

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def name(self, stem):
        self.root.count += 1
        return f"{stem}{self.root.count}"

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [self.name("v") for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, self.name("n"), **attributes))
        return names[0] if outputs == 1 else names

    def stored(self, array):
        if self.pick(False, False, False, True):
            return self.op("Constant", value=numpy_helper.from_array(np.asarray(array)))
        self.weights[name := self.name("w")] = np.asarray(array)
        return name

    def normal(self, *shape, scale=1.0):
        random = np.random.default_rng(self.root.count)
        return self.stored(random.normal(0, scale, shape).astype("f"))

    def matrix(self):
        if not self.shared or self.pick(True, False):
            self.shared.append(self.normal(WIDTH, WIDTH, scale=WIDTH**-0.5))
        return self.pick(*self.shared[::-1])

    def mean(self, x):
        if self.opset < 18:
            return self.op("ReduceMean", x, axes=[1])
        return self.op("ReduceMean", x, self.stored(np.int64([1])))

    def grow(self, most):
        steps = [
            *[self.linear, self.unary, self.binary, self.wide, self.norm, self.loud, self.split],
            *[self.select, self.reshape, self.lookup],
            *[self.dequantized] * (self.opset >= 10),
            *[self.sequence] * (self.opset >= 11),
            *[self.branch, self.loop, self.scan] * (self.depth < 2),
        ]
        for _ in range(self.draw(st.integers(1, most))):
            self.values.append(self.pick(*steps)(self.values[-1]))
        return self.values[-1]

    def linear(self, x):
        if self.pick(True, False):
            return self.op("MatMul", x, self.matrix())
        return self.op("Gemm", x, self.matrix(), self.normal(WIDTH), transB=self.pick(0, 1))

    def unary(self, x):
        return self.op(self.pick(*_UNARY), x)

    def binary(self, x):
        other = self.pick(*self.values, None) or self.stored(np.float32(self.pick(0.5, 3)))
        return self.op(self.pick("Add", "Mul", "Max"), self.linear(x), other)

    def wide(self, x):
        """Its weights are large enough to stay in their file while the model is lowered."""
        hidden = self.op("Relu", self.op("MatMul", x, self.normal(WIDTH, 160, scale=0.3)))
        return self.op("MatMul", hidden, self.normal(160, WIDTH, scale=0.1))

    def norm(self, x):
        gain, form = self.normal(WIDTH), self.pick("whole", "layer", "rms")
        if form == "whole" and self.opset >= 17:
            return self.op("LayerNormalization", x, gain, epsilon=1e-2)
        x = x if form == "rms" else self.op("Sub", x, self.mean(x))
        variance = self.mean(self.op("Pow", x, self.stored(np.float32(2))))
        spread = self.op("Sqrt", self.op("Add", variance, self.stored(np.float32(1e-2))))
        return self.op("Add", self.op("Mul", self.op("Div", x, spread), gain), self.normal(WIDTH))

    def loud(self, x):
        """A sum that outgrows float16, which `rescale` is for."""
        first, second = (self.op("MatMul", x, self.normal(WIDTH, WIDTH, scale=6e3)) for _ in "ab")
        between = self.pick(None, self.split, self.reshape, *[self.sequence] * (self.opset >= 11))
        return self.norm(self.op("Add", between(first) if between else first, second))

    def split(self, x):
        count = {"num_outputs": 2} if self.opset >= 18 else {}
        return self.op("Concat", *self.op("Split", x, outputs=2, axis=1, **count)[::-1], axis=1)

    def select(self, x):
        zero = self.stored(np.float32(0))
        return self.op("Where", self.op("Greater", x, zero), x, self.op("Tanh", x))

    def reshape(self, x):
        folded = self.op("Reshape", x, self.stored(np.int64([-1, 2, WIDTH // 2])))
        return self.op("Reshape", self.op("Transpose", folded, perm=[0, 2, 1]), self.op("Shape", x))

    def lookup(self, x):
        return self.op("Add", x, self.op("Gather", self.matrix(), self.stored(np.int64([3]))))

    def dequantized(self, x):
        codes = np.random.default_rng(self.root.count).integers(-99, 99, (WIDTH, WIDTH), np.int8)
        weight = self.op("DequantizeLinear", self.stored(codes), self.stored(np.float32(0.005)))
        return self.op("MatMul", x, weight)

    def sequence(self, x):
        pair = self.op("SequenceConstruct", x, self.op("Neg", x))
        return self.op("SequenceAt", pair, self.stored(np.int64(self.pick(0, 1))))

    def graph(self, name, inputs, outputs):
        weights = [numpy_helper.from_array(array, key) for key, array in self.weights.items()]
        return helper.make_graph(self.nodes, name, inputs, outputs, weights)

    def branch(self, x):
        bodies = {}
        for name in ("then_branch", "else_branch"):
            body = Builder(self.draw, self.opset, self)
            bodies[name] = body.graph(name, [], [_rows(body.grow(2))])
        return self.op("If", "flag", **bodies)

    def loop(self, x):
        body = Builder(self.draw, self.opset, self)
        trip, goes_on, state = (self.name(stem) for stem in ("trip", "goes_on", "state"))
        body.values.append(state)
        result = body.op("Tanh", body.grow(2))
        again = body.op("Less", trip, body.stored(np.int64(1)))
        inputs = [_rows(trip, (), TensorProto.INT64), _rows(goes_on, (), TensorProto.BOOL)]
        outputs = [_rows(again, (), TensorProto.BOOL), _rows(result)]
        graph = body.graph("loop", [*inputs, _rows(state)], outputs)
        condition = self.stored(np.array(True)) if self.pick(True, False) else ""
        return self.op("Loop", self.stored(np.int64(4)), condition, x, body=graph)

    def scan(self, x):
        body, state, row = Builder(self.draw, self.opset, self), self.name("s"), self.name("row")
        body.values.append(state)
        result = body.op("Tanh", body.op("Add", body.grow(1), row))
        graph = body.graph("scan", [_rows(state), _rows(row, [WIDTH])], [_rows(result)])
        return self.op("Scan", x, self.normal(2, WIDTH), body=graph, num_scan_inputs=1)


@st.composite
def graphs(draw):
    """Some weights are inputs or outputs too, and some inner values and inputs are outputs."""
    builder = Builder(draw, opset := draw(st.integers(9, 23)))
    builder.values.append(builder.linear("x"))
    result = builder.grow(6)

    def described(name):
        array = builder.weights[name]
        return _rows(name, array.shape, helper.np_dtype_to_tensor_dtype(array.dtype))

    def some(names):
        return draw(st.lists(st.sampled_from(names), unique=True, max_size=3)) if names else []

    floats = [name for name, array in builder.weights.items() if array.dtype == np.float32]
    inputs = [_rows("x"), _rows("flag", (), TensorProto.BOOL), *map(described, some(floats))]
    outputs = [*map(_rows, [result, *some(builder.values[:-1])]), *map(described, some(floats))]
    graph = builder.graph("random", draw(st.permutations(inputs)), outputs)
    imports = [helper.make_opsetid("", opset)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    onnx.checker.check_model(model, full_check=True)
    return model

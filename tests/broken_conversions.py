"""Small float32 files that onnxconverter-common turns into ones that onnxruntime cannot load."""

import numpy as np
import onnx
from helpers import normal, parse_graph

WEIGHTS = {
    "w": normal(8, 8) / 3,
    "zero": np.float32(0),
    "trips": np.int64(3),
    "first": np.int64(0),
    "yes": np.bool_(True),
    "codes": np.int8(normal(8, 8) * 20),
    "step": np.float32(0.02),
    "order": np.int64([3, 1, 0, 2]),
    "depth": np.int64(8),
}
_BRANCH = "{0} () => (float[4,8] {0}_y) {{ {1} }}"
_LOOP = "(int64 i, bool on, float[4,8] s) => (bool more, float[4,8] t)"
_COUNT = "more = Identity(on) f = Cast<to=1>(i) t = Add(s, f)"


def _if(then, otherwise="e_y = Neg(a)"):
    branches = _BRANCH.format("t", then), _BRANCH.format("e", otherwise)
    return "b = If(flag) <then_branch = {}, else_branch = {}>".format(*branches)


# Each makes `b` from the activations `a`, a `mask` like them, and a `flag`.
KINDS = {
    "a mask cast to float": "m = Cast<to=1>(mask) b = Mul(a, m)",
    "a size cast to float": "n = Size(a) f = Cast<to=1>(n) r = Sqrt(f) b = Div(a, r)",
    "a cast that changes nothing": "f = Cast<to=1>(a) b = Add(f, a)",
    "a detour through float64": "d = Cast<to=11>(a) e = Mul(d, d) f = Cast<to=1>(e) b = Add(f, a)",
    "a cast that feeds a matmul": "m = Cast<to=1>(mask) p = MatMul(m, w) b = Add(p, a)",
    "a cast that is joined": "m = Cast<to=1>(mask) j = Concat<axis=0>(a, m) b = Gather(j, order)",
    "a cast in a Where": "m = Cast<to=1>(mask) b = Where(mask, a, m)",
    "a cast in a comparison": "m = Cast<to=1>(mask) g = Less(a, m) b = Where(g, a, zero)",
    "a constant as value_float": "c = Constant<value_float=0.5>() b = Mul(a, c)",
    "a constant as value_floats": "c = Constant<value_floats=[0.5]>() b = Mul(a, c)",
    "a fill with the default value": "s = Shape(a) z = ConstantOfShape(s) b = Add(a, z)",
    "an identity matrix": "e = EyeLike<dtype=1>(a) b = Add(a, e)",
    "dequantized weights": "d = DequantizeLinear(codes, step) b = MatMul(a, d)",
    "a window": "h = HannWindow(depth) b = Mul(a, h)",
    "an empty sequence": "s = SequenceEmpty() t = SequenceInsert(s, a) b = SequenceAt(t, first)",
    "a split into a sequence": "s = SplitToSequence(a) b = ConcatFromSequence<axis=0>(s)",
    "a cast in a branch": _if("m = Cast<to=1>(mask) t_y = Mul(a, m)"),
    "a constant in a branch": _if("c = Constant<value_float=0.5>() t_y = Mul(a, c)"),
    "a counter in a loop": f"b = Loop(trips, yes, a) <body = l {_LOOP} {{ {_COUNT} }}>",
}


def original(kind):
    text = f"a = MatMul(x, w) {KINDS[kind]} y = MatMul(b, w)"
    weights = {name: array for name, array in WEIGHTS.items() if name in text}
    interface = "(float[4,8] x, bool[4,8] mask, bool flag) => (float[4,8] y)"
    model = parse_graph(f"g {interface} {{ {text} }}", 17, 8, **weights)
    for number, node in enumerate(model.graph.node):
        node.name = f"n{number}"
    return onnx.shape_inference.infer_shapes(model)


def feeds(seed, flag=True):
    return {
        "x": normal(4, 8, seed=seed),
        "mask": normal(4, 8, seed=seed + 9) > 0,
        "flag": np.array(flag),
    }

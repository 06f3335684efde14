"""`lower_precision` on ONNX models. The oracle is the original on onnxruntime."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from helpers import (
    CPU,
    WEBGPU,
    casts,
    on_onnxruntime,
    operand_dtypes,
    parse_graph,
    relative_error,
)
from torch import nn

import torch_dtype_passes as tdp
from benchmarks import large_files, stripped_models
from torch_dtype_passes.onnx.files import weights
from torch_dtype_passes.runtime.strict_runner import StrictRunner

HALF = torch.float16
RANDOM = np.random.default_rng(0)


def noise(*shape, scale=1.0):
    return RANDOM.standard_normal(shape, "f") * np.float32(scale)


X, W = noise(8, 16), noise(16, 16, scale=0.25)


def graph(nodes, opset=18, head="(float[N,16] x) => (float[N,16] y)", **weights):
    return parse_graph(f"g {head} {{ {nodes} }}", opset, 8, **{"w": W} | weights)


def error_of(program, original, **feeds):
    """With true rounding, of a graph that is valid and that onnxruntime runs as it is."""
    onnx.checker.check_model(program.model_proto, full_check=True)
    runner = StrictRunner(program.model)
    given = {v.name: np.asarray(feeds[v.name], v.dtype.numpy()) for v in runner.inputs}
    on_onnxruntime(program, **given)
    pairs = zip(
        runner(*map(torch.tensor, given.values())), on_onnxruntime(original, **feeds), strict=True
    )
    return max(relative_error(got, want) for got, want in pairs)


def lowered(model, tolerance=5e-3, feeds=None, **options):
    feeds, before = feeds or {"x": X}, getattr(model, "SerializeToString", str)()
    program = tdp.lower_precision(model, HALF, [feeds], tolerance, **options)
    assert error_of(program, model, **feeds) <= tolerance
    assert getattr(model, "SerializeToString", str)() == before
    return program


def dtypes_of_weights(program):
    weights = (v for part in program.model.graphs() for v in part.initializers.values())
    return {value.name: value.dtype.name for value in weights}


def half_products(program):
    products = (n for n in program.model.graph.all_nodes() if n.op_type in ("MatMul", "Gemm"))
    return [node.inputs[0].dtype == ir.DataType.FLOAT16 for node in products]


class Stream(nn.Module):
    """A residual stream that outgrows float16, and a norm that reads it."""

    def __init__(self, norm):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(16, 64), nn.Linear(64, 16), nn.Linear(16, 4)
        self.down.weight.data *= 1e6
        self.norm = norm

    def forward(self, x):
        return self.head(self.norm(x + self.down(self.up(x).relu())))


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def saved(model, path, opset=14):
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "opset_version": opset}
    torch.onnx.export(model.eval(), (torch.from_numpy(X),), path, dynamo=False, **options)
    return path


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("norm", "opset"), [(rms_norm, 9), (nn.LayerNorm(16), 11), (nn.LayerNorm(16), 17)]
)
def test_a_stream_that_outgrows_half(norm, opset, tmp_path):
    path = saved(Stream(norm), tmp_path / "m.onnx", opset)
    plain, scaled = lowered(path), lowered(path, rescale=True)
    assert (half_products(plain), half_products(scaled)) == ([True, False, True], [True] * 3)
    assert "down" in tdp.explain(plain).kept_float32 and tdp.explain(plain).lowering.would_scale
    assert tdp.verify(path, scaled, samples=[{"x": X}]).ok
    again = lowered(path, plan=tdp.explain(scaled).plan)
    assert again.model_proto.graph == scaled.model_proto.graph


def test_names_axes_metadata_and_tied_weights_stay():
    model = graph(
        "[one] a = MatMul(x, w) [two] r = Relu(a) t = Transpose(w) [three] y = MatMul(r, t)", 11
    )
    onnx.helper.set_model_props(model, {"license": "MIT"})
    program = lowered(model)
    result = program.model_proto
    assert (list(result.graph.input), list(result.graph.output)) == (
        list(model.graph.input),
        list(model.graph.output),
    )
    assert {"one", "two", "three"} <= {node.name for node in result.graph.node}
    assert (result.opset_import[0].version, program.model.metadata_props["license"]) == (11, "MIT")
    assert dtypes_of_weights(program) == {"w": "FLOAT16"} and casts(program) == ["precision"] * 2


@pytest.mark.parametrize(
    "pins",
    [["Gemm"], ["/head/*"], tdp.Opmath(ops=["Gemm"]), tdp.Opmath(modules=["head"]), "/head/Gemm"],
)
def test_keep_float32_by_op_type_and_name(pins):
    model = graph('a = MatMul(x, w) ["/head/Gemm"] y = Gemm(a, v)', v=W)
    program = lowered(model, keep_float32=pins)
    assert half_products(program) == [True, False]
    assert tdp.explain(program).kept_float32 == {"head": ["keep_float32 selects it"]}


def test_lower_io_and_a_metric():
    head, seen = "(float[N,16] x) => (float[N,16] y, float[N,16] z)", []

    def metric(got, want):
        seen.append((got["z"].shape, got[0].dtype))
        return (got["z"] - want["z"]).abs().max()

    model = graph("y = MatMul(x, w) z = MatMul(y, w)", head=head)
    program = lowered(model, 0.02, lower_io=["x", "y"], metric=metric)
    ends = (*program.model.graph.inputs, *program.model.graph.outputs)
    assert [(v.name, v.dtype.itemsize) for v in ends] == [("x", 2), ("y", 2), ("z", 4)]
    assert set(seen) == {(X.shape, torch.float32)} and len(casts(program)) == 1


def test_the_search_finds_the_op_that_does_the_harm():
    layers = " ".join(f"h{i + 1} = MatMul(h{i}, w)" for i in range(6))
    model = graph(
        f"h0 = Tanh(x) {layers} [shift] s = Add(h6, c) b = Sub(s, c) y = MatMul(b, w)",
        c=np.float32(300),
    )
    program = lowered(model)
    assert all(half_products(program)) and "shift" in tdp.explain(program).kept_float32


BODIES = {
    "If": """y = If<then_branch = t () => (float[N,16] a) { a = MatMul(x, w) },
        else_branch = e () => (float[N,16] b) { n = Neg(x) b = MatMul(n, w) }>(c)""",
    "Loop": """y = Loop<body = b (int64 i, bool on, float[N,16] h) => (bool go, float[N,16] n) {
        go = Identity(on) p = MatMul(h, w) n = Tanh(p) }>(three, c, x)""",
    "Scan": """last, y = Scan<num_scan_inputs = 1, scan_input_directions = [1],
        body = b (float[16] h, float[16] row) => (float[16] next, float[16] out) {
        s = Add(h, row) next = MatMul(s, w) out = Relu(next) }>(start, x)""",
}


@pytest.mark.parametrize("op", BODIES)
def test_bodies_are_lowered(op):
    head = "(float[N,16] x, bool c) => (float[N,16] y)"
    model = graph(BODIES[op], head=head, three=np.int64(3), start=X[0])
    samples = [{"x": X, "c": np.array(flag)} for flag in (True, False)]
    program = tdp.lower_precision(model, HALF, samples, 5e-3)
    assert all(half_products(program)) and dtypes_of_weights(program)["w"] == "FLOAT16"
    assert max(error_of(program, model, **sample) for sample in samples) < 5e-3
    assert tdp.verify(model, program, samples=samples).ok


def test_a_branch_that_no_sample_took_stays_in_float32():
    model = graph(BODIES["If"], head="(float[N,16] x, bool c) => (float[N,16] y)")
    assert half_products(lowered(model, feeds={"x": X, "c": np.array(True)})) == [True, False]


def test_the_scales_of_a_resize_stay_exact():
    """In half, 1.1 is 1.0996, and 10 times that is no longer 11."""
    nodes = """a = Conv(x, w) s = Concat<axis=0>(ones, grow)
        r = Resize<mode="linear">(a, , s) y = Conv(r, w)"""
    weights = {"w": noise(2, 2, 1, 1), "ones": np.float32([1, 1]), "grow": np.float32([1.1, 1.1])}
    model = graph(nodes, head="(float[1,2,10,10] x) => (float[1,2,11,11] y)", **weights)
    assert operand_dtypes(lowered(model, feeds={"x": noise(1, 2, 10, 10)}), "Resize") == {"FLOAT16"}


@pytest.mark.parametrize(("dtype", "opset"), [("int8", 13), ("int4", 21)])
def test_quantized_weights_stay(dtype, opset):
    codes = RANDOM.integers(-8, 8, (16, 16)).astype(ir.DataType[dtype.upper()].numpy())
    nodes = "v = DequantizeLinear(q, s) a = MatMul(x, v) y = MatMul(a, w)"
    program = lowered(graph(nodes, opset, q=codes, s=np.float32(0.125)))
    assert all(half_products(program)) and dtypes_of_weights(program)["q"] == dtype.upper()


def test_contrib_ops_and_weights_in_constants():
    model = graph(
        "a = com.microsoft.FusedMatMul(x, v) g = com.microsoft.BiasGelu(a, b) y = MatMul(g, w)",
        b=X[0],
    )
    model.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["v"], value=onnx.numpy_helper.from_array(W))
    )
    program = lowered(model)
    assert set(dtypes_of_weights(program).values()) == {"FLOAT16"} and len(casts(program)) == 2


def test_the_mask_of_attention_stays_finite():
    tensor = "float[1,1,8,16]"
    head = f"({tensor} x, float[8,8] m) => ({tensor} y)"
    model = graph("q = MatMul(x, w) a = Attention(q, q, q, m) y = MatMul(a, w)", 23, head)
    program = lowered(model, feeds={"x": X[None, None], "m": np.zeros((8, 8), "f")})
    (padded,) = StrictRunner(program.model)(torch.tensor(X[None, None]), torch.full((8, 8), -1e9))
    assert operand_dtypes(program, "Attention") == {"FLOAT16"} and padded.isfinite().all()


def test_an_alignment_is_no_growing_sum():
    head = "(float[N,16] x, float[T,N] a) => (float[T,16] y)"
    model = graph("h = MatMul(x, w) p = MatMul(a, h) y = MatMul(p, w)", head=head)
    picks, sums = np.eye(8, dtype="f")[[0, 0, 3, 7]], np.ones((4, 8), "f")
    assert half_products(lowered(model, feeds={"x": X, "a": picks})) == [True] * 3
    assert half_products(lowered(model, feeds={"x": X, "a": sums})) == [True, False, False]


def test_random_numbers_are_no_error():
    model = graph("a = MatMul(x, w) n = RandomNormalLike(a) s = Add(a, n) y = MatMul(s, w)")
    program = tdp.lower_precision(model, HALF, [{"x": X}], 3e-3)
    assert all(half_products(program)) and operand_dtypes(program, "RandomNormalLike")
    assert tdp.verify(model, program, samples=[{"x": X}]).random_ops


def test_a_half_file_is_repaired():
    text = """g (float16[2,8] x) => (float16[2,8] y) {
        s = Mul(x, x) m = ReduceMean<axes=[1]>(s) r = Sqrt(m) n = Div(x, r) y = MatMul(n, w) }"""
    model, x = parse_graph(text, 14, 8, w=np.eye(8, dtype="e")), torch.full((2, 8), 400.0).half()
    assert not StrictRunner(ir.from_proto(model))(x)[0].any()
    program = tdp.lower_precision(model, HALF, [{"x": x.numpy()}])
    torch.testing.assert_close(StrictRunner(program.model)(x)[0], torch.ones(2, 8).half())
    assert half_products(program) == [True] and dtypes_of_weights(program) == {"w": "FLOAT16"}
    assert tdp.verify(model, program, samples=[{"x": x}]).ok


def test_bfloat16_on_a_runner():
    model = graph("a = MatMul(x, w) y = MatMul(a, w)")
    program = tdp.lower_precision(model, torch.bfloat16, [X], 2e-2, runner=CPU)
    assert dtypes_of_weights(program) == {"w": "BFLOAT16"}
    assert 0 < tdp.explain(program).lowering.runner_error < 2e-2


def test_a_target_that_sums_in_half():
    weights = {"w": noise(16, 4096, scale=0.25), "v": noise(4096, 16, scale=0.02)}
    model = graph("a = MatMul(x, w) r = Tanh(a) y = MatMul(r, v)", **weights)
    program = lowered(model, 3e-3, target=WEBGPU)
    assert (
        half_products(program) == [True, False] and tdp.explain(program).lowering.weight_share == 1
    )
    assert tdp.verify(model, program, samples=[X], target=WEBGPU).ok


@pytest.mark.parametrize(
    "sample", [X.astype("d"), (torch.from_numpy(X),), {"x": X.tolist()}, {"arr_0": X}]
)
def test_samples_as_users_pass_them(sample):
    model = graph("y = MatMul(x, w)")
    errors = (
        tdp.explain(tdp.lower_precision(model, HALF, [s])).lowering.error
        for s in (sample, {"x": X})
    )
    assert len(set(errors)) == 1


@pytest.mark.parametrize(
    ("nodes", "sample", "options", "message"),
    [
        ("y = MatMul(x, w)", {"z": X}, {}, r"inputs are \['x'\], but sample 0 has \['z'\]"),
        ("y = MatMul(x, w)", {"x": X[:, :3]}, {}, r"sample 0.*'x' is float32\[N,16\]"),
        ("y = MatMul(x, w)", X, {"opset_version": 9}, "can only raise"),
        ("y = MatMul(x, w)", X, {"rules": {"op": "rule"}}, "is for a PyTorch model"),
        ("y = MatMul(x, w)", X, {"fuse": True}, "ops that only onnxruntime has"),
        ("[root] y = Sqrt(x)", X, {}, "not finite in float32 .* node 'root'"),
        ("[add] y = Add(x, w)", X, {}, "fails on sample 0 at Add .node 'add'"),
        ("y = Bernoulli(x)", X, {}, "other numbers in each run"),
    ],
)
def test_bad_input_is_named(nodes, sample, options, message):
    with pytest.raises((ValueError, tdp.DtypeError), match=message.replace(" node", ".node")):
        tdp.lower_precision(graph(nodes), HALF, [sample], **options)


def test_large_weights_are_converted_as_they_are_written(tmp_path, monkeypatch):
    ir.save(
        large_files.residual_blocks(2, 64, 64), tmp_path / "m.onnx", external_data="m.onnx.data"
    )
    monkeypatch.setattr(weights, "LARGEST_IN_MEMORY", 0)
    feeds = {"x": noise(4, 64)}
    (want,) = on_onnxruntime(tmp_path / "m.onnx", **feeds)
    program = tdp.lower_precision(tmp_path / "m.onnx", HALF, [feeds])
    assert isinstance(program.model.graph.initializers["up0"].const_value, ir.LazyTensor)
    program.save(tmp_path / "m.onnx", external_data=True)  # Over the file that it reads from.
    assert 0 < relative_error(on_onnxruntime(tmp_path / "m.onnx", **feeds)[0], want) < 3e-3


@pytest.mark.filterwarnings("ignore")
def test_a_transformer_without_metadata(tmp_path):
    _, *errors, share = stripped_models.lowered("llama", tmp_path)
    assert max(errors) < 3e-3 and float(share[:-1]) > 99

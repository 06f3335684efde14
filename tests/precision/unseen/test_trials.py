"""Inputs that are made from the samples, and the ops that they show to be at fault."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import module_of, normal, on_onnxruntime, parse_graph, relative_error
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.precision.unseen.made_inputs import longer, shifted, signals_in

ROWS = "g (float[N,8] x) => (float[N,8] y)"
W = normal(8, 8)


def lowered_and_right(model, sample, other):
    half = tdp.lower_precision(model, torch.float16, [{"x": sample}], progress=False)
    got, want = tdp.Session(half).run(None, {"x": other})[0], on_onnxruntime(model, x=other)[0]
    assert relative_error(torch.tensor(got), torch.tensor(want)) < 2e-2
    return tdp.explain(half)


def test_an_epsilon_in_an_attribute_of_clip():
    steps = "a = MatMul(x, w) n = Abs(a) d = Clip<min=1e-10>(n) b = Log(d) y = MatMul(b, w)"
    model = parse_graph(f"{ROWS} {{ {steps} }}", 10, w=W)
    report = lowered_and_right(model, normal(4, 8), np.zeros((1, 8), "f"))
    assert report.lowering.matmul_share == 1 and all(t.holds for t in report.lowering.trials)
    assert "1000 times quieter; 4 times louder; silent; twice as long" in str(report)


def test_an_epsilon_in_a_where():
    def forward(self, x):
        size = self.a(x).abs()
        return self.b(torch.where(size > 1e-10, size, 1e-10).log())

    model, silence = (
        module_of(forward, a=nn.Linear(8, 8, False), b=nn.Linear(8, 8)),
        torch.zeros(4, 8),
    )
    program = tdp.export(tdp.lower_precision(model, torch.float16, [torch.randn(4, 8)]))
    assert relative_error(tdp.Session(program)(silence)[0], model(silence)) < 2e-2
    assert "b" not in tdp.explain(program).kept_float32


@pytest.mark.parametrize("bank", ["Identity(power)", "MatMul(power, mel)"])
def test_the_power_spectrum_of_quiet_audio(bank):
    angles = np.outer(np.arange(64), np.arange(1, 32)) * 2 * np.pi / 64
    text = f"""g (float[N,64] x) => (float[N,8] y) {{ [re] re = MatMul(x, c) [im] im = MatMul(x, s)
        a = Mul(re, re) b = Mul(im, im) sum = Add(a, b) size = Sqrt(sum) power = Pow(size, two)
        bands = {bank} floored = Max(bands, tiny) l = Log(floored) [last] y = MatMul(l, w) }}"""
    weights = {"c": np.cos(angles) / 8, "s": np.sin(angles) / 8, "w": normal(31, 8) / 5}
    weights |= {"two": 2, "tiny": 1e-12, "mel": np.eye(31) + np.eye(31, k=1)}
    model = parse_graph(text, 16, **{name: np.float32(w) for name, w in weights.items()})
    report = lowered_and_right(model, normal(50, 64) / 5, normal(50, 64, seed=1) * 1e-4)
    assert report.kept_float32.keys().isdisjoint({"re", "im", "last"})


def test_a_sigmoid_that_saturates_on_loud_input():
    steps = "a = MatMul(x, w) s = Sigmoid(a) r = Sub(one, s) l = Log(r) y = MatMul(l, w)"
    model = parse_graph(f"{ROWS} {{ {steps} }}", w=W / 3, one=np.float32(1))
    report = lowered_and_right(model, normal(16, 8), normal(16, 8, seed=1) * 3)
    assert report.lowering.matmul_share == 1


def test_a_variance_as_a_difference_of_means():
    text = """{ a = MatMul(x, w) m = ReduceMean<axes=[1]>(a) s = Mul(a, a)
        q = ReduceMean<axes=[1]>(s) mm = Mul(m, m) d = Sub(q, mm) v = Max(d, zero) e = Add(v, eps)
        r = Sqrt(e) c = Sub(a, m) n = Div(c, r) y = MatMul(n, w) }"""
    model = parse_graph(
        ROWS + text, 17, w=np.eye(8, dtype="f"), zero=np.float32(0), eps=np.float32(1e-6)
    )
    assert lowered_and_right(model, normal(4, 8), normal(4, 8) + 20).lowering.matmul_share == 1


def test_a_layer_is_not_given_up_and_the_limit_is_reported():
    model = parse_graph(ROWS + "{ a = MatMul(x, w) y = MatMul(a, w) }", w=W / 30)
    report = tdp.explain(tdp.lower_precision(model, torch.float16, [normal(4, 8) / 50]))
    outcomes = {trial.inputs: trial.holds for trial in report.lowering.trials}
    assert report.lowering.matmul_share == 1
    assert not outcomes["1000 times quieter"] and outcomes["30 times quieter"]
    assert "Limit: the error is" in str(report)


@pytest.mark.filterwarnings("ignore:lower_precision runs nothing")
@pytest.mark.parametrize(
    "total",
    [
        """s = Shape(u) i = ConstantOfShape<value=int64[1]{0}>(s)
            r = ScatterElements<reduction="add">(z, i, u)""",
        """k = Scan<num_scan_inputs=1, body=b (float[1,8] p, float[8] row) => (float[1,8] q) {
            q = Add(p, row) }>(z, u) r = Identity(k)""",
    ],
    ids=["scatter", "scan"],
)
def test_a_sum_over_a_dynamic_axis_however_it_is_spelled(total):
    steps = f"a = MatMul(x, w) u = Abs(a) {total} y = MatMul(r, w)"
    text = f"g (float[N,8] x) => (float[1,8] y) {{ {steps} }}"
    model = parse_graph(text, 18, w=W, z=np.zeros((1, 8), "f"))
    lowered_and_right(model, normal(40, 8), normal(50000, 8))


def test_an_alignment_written_with_einsum_is_no_growing_sum():
    def forward(self, weights, x):
        return self.b(torch.einsum("ij,jk->ik", weights, self.a(x)))

    model = module_of(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    samples = [(torch.eye(length)[:4], torch.randn(length, 8)) for length in (5, 9)]
    assert (
        tdp.explain(tdp.lower_precision(model, torch.float16, samples)).lowering.matmul_share == 1
    )


def test_masks_settings_and_caches_are_no_signals():
    feeds = {
        "audio": torch.randn(1, 8),
        "mask": torch.tensor([[0, -1e9]]),
        "speed": torch.rand(3),
        "past_key": torch.randn(2, 8),
        "ids": torch.arange(9),
    }
    assert signals_in(list(feeds.values()), [ir.val(name) for name in feeds]) == {0}


def test_axes_of_one_name_grow_together():
    shapes = {"ids": ["batch", "length"], "mask": ["batch", "length"], "image": [None, "length"]}
    inputs = [ir.val(name, ir.DataType.FLOAT, shape) for name, shape in shapes.items()]
    made = longer([torch.ones(2, 5), torch.ones(2, 5), torch.ones(3, 5)], inputs)
    assert [[tuple(x.shape) for x in each.feeds] for each in made] == [
        [(4, 5), (4, 5), (3, 5)],
        [(2, 10), (2, 10), (3, 10)],
        [(2, 5), (2, 5), (6, 5)],
    ]


def test_only_a_signals_axes_of_time_and_space_are_shifted():
    shapes = {"image": ["batch", 3, "width"], "features": ["batch", 20]}
    inputs = [ir.val(name, ir.DataType.FLOAT, shape) for name, shape in shapes.items()]
    image, features = torch.randn(2, 3, 20), torch.randn(2, 20)
    first, *_ = shifted([image, features], inputs, {0, 1})
    assert torch.equal(first.feeds[0], image.roll(3, 2)) and first.feeds[1] is features
    assert not list(shifted([image, features], inputs, {1}))

"""State that is fed back is judged over a stream."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from helpers import module_of, normal, parse_graph, relative_error
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.precision.calibration import Sample
from torch_dtype_passes.precision.unseen.state import fed_back


def leaky(bias):
    text = """g (float[1,32] x, float[1,32] state) => (float[1,32] y, float[1,32] next) {
        a = MatMul(x, w) t = Tanh(a) b = MatMul(x, v) c = Add(b, bias) forget = Sigmoid(c)
        [keep] kept = Mul(forget, state) next = Add(kept, t) y = MatMul(next, w) }"""
    weights = {"w": normal(32, 32) * 0.18, "v": normal(32, 32, seed=1) * 0.02}
    return parse_graph(text, 16, bias=np.float32(bias), **weights)


def stream(session, steps):
    state, calls, results = np.zeros((1, 32), "f"), [], []
    for x in normal(steps, 1, 32):
        calls.append({"x": x, "state": state})
        y, state = session.run(None, calls[-1])
        results.append(y)
    return calls, torch.tensor(np.stack(results))


@pytest.mark.parametrize(("bias", "drifts"), [(8.5, True), (0, False)])
def test_only_a_state_that_drifts_stays_in_float32(bias, drifts):
    calls, want = stream(onnxruntime.InferenceSession(leaky(bias).SerializeToString()), 2000)
    half = tdp.lower_precision(leaky(bias), torch.float16, calls[::100], progress=False)
    assert relative_error(stream(tdp.Session(half), 2000)[1], want) < 1e-2
    report = tdp.explain(half)
    assert ("keep" in report.kept_float32) == drifts and report.lowering.matmul_share == 1
    assert report.lowering.trials[-1].inputs == "a stream of 512 steps"


def test_a_buffer_that_a_program_updates():
    def forward(self, x):
        self.average.mul_(0.9998).add_(self.layer(x))
        return self.layer(self.average)

    model = module_of(forward, layer=nn.Linear(8, 8))
    model.register_buffer("average", torch.zeros(1, 8))
    with torch.no_grad():
        samples = list(torch.randn(4, 1, 8))
        session = tdp.Session(tdp.export(tdp.lower_precision(model, torch.float16, samples)))
        state = model.average.zero_().clone()
        for x in torch.randn(1000, 1, 8):
            (got, state), want = session(x, state), model(x)
    assert relative_error(got, want) < 1e-2


def test_a_cache_that_is_only_written_to_stays_in_half():
    text = """g (float[1,8] x, float[4,8] cache) => (float[4,8] y, float[4,8] cache_next) {
        k = MatMul(x, w) rest = Slice(cache, one, four) cache_next = Concat<axis=0>(rest, k)
        y = MatMul(cache_next, w) }"""
    model = parse_graph(text, w=normal(8, 8), one=np.int64([1]), four=np.int64([4]))
    half = tdp.lower_precision(model, torch.float16, [(normal(1, 8), normal(4, 8))], lower_io=True)
    assert not len(tdp.explain(half)) and "stream" not in str(tdp.explain(half))


@pytest.mark.parametrize(
    ("inputs", "outputs", "pairs"),
    [
        ("input state", "output stateN", {1: 1}),
        ("input h c", "probs cn hn", {1: 2, 2: 1}),
        ("x h0 c0", "y add mul", {1: 1, 2: 2}),
        ("x steps", "steps.next y", {1: 0}),
        ("x rnn_state_in", "rnn_state_out y", {1: 0}),
        ("image_in", "image_out", {}),
        ("hidden_states mask", "last_hidden_state attentions", {}),
        ("state", "action", {}),
    ],
)
def test_which_outputs_are_plainly_next_values(inputs, outputs, pairs):
    given, made = ([ir.val(name) for name in names.split()] for names in (inputs, outputs))
    sample = Sample([torch.ones(2)] * len(given), [torch.ones(2)] * len(made), [], [])
    assert fed_back(ir.Graph(given, made, nodes=[]), [sample]) == pairs


def test_samples_that_follow_each_other_show_it_whatever_the_names():
    graph, values = ir.Graph([ir.val("a")], [ir.val("b"), ir.val("d")], nodes=[]), torch.randn(4, 2)
    samples = [Sample([values[i]], [values[3], values[i + 1]], [], []) for i in range(2)]
    assert fed_back(graph, samples) == {0: 1}

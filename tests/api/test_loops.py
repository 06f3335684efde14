"""Models in loops and in parts: `Session`, `record_samples` and `substitute`."""

import numpy as np
import pytest
import torch
import transformers
from helpers import CPU, WEBGPU, parse_graph, relative_error
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime import strict_runner

HALF = torch.float16
SQUARES = "g (float16[N] x) => (float16[N] y, float16[N] p) { p = Mul(x, x) y = Sqrt(p) }"


def test_a_session_rounds_like_a_gpu_and_looks_like_onnxruntimes():
    session, feeds = tdp.Session(parse_graph(SQUARES)), {"x": np.float16([400, 3])}
    assert [(v.name, v.type, v.shape) for v in session.get_inputs()] == [
        ("x", "tensor(float16)", ["N"])
    ]
    assert [value.name for value in session.get_outputs()] == ["y", "p"]
    assert [y.tolist() for y in session.run(None, feeds)] == [[np.inf, 3], [np.inf, 9]]
    assert session.run(["p"], feeds)[0].dtype == np.float16
    with tdp.Session(parse_graph(SQUARES), runner=CPU) as real:
        assert real.run(["y"], feeds)[0][1] == 3


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"z": np.float16([1])}, r"takes \['x'\]"),
        (["q"], {"x": np.float16([1])}, "no output 'q'"),
        (None, {"x": np.float32([1])}, "is float16"),
    ],
)
def test_a_session_names_a_bad_call(names, feeds, message):
    with pytest.raises(ValueError, match=message):
        tdp.Session(parse_graph(SQUARES)).run(names, feeds)


@pytest.mark.parametrize("target", [None, WEBGPU])
def test_a_session_gives_the_same_whether_or_not_it_keeps_the_weights(target, monkeypatch):
    x = torch.randn(2, 256).half()
    program = tdp.export(nn.Sequential(nn.Linear(256, 64), nn.GELU()).half().eval(), (x,))
    (kept,) = tdp.Session(program, target=target)(x)
    monkeypatch.setattr(strict_runner, "LARGEST_IN_MEMORY", 0)
    assert relative_error(kept, tdp.Session(program, target=target)(x)[0]) < (
        1e-2 if target else 3e-4
    )


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)
        self.eval()

    def forward(self, x, *, rate, power=1):
        return {"next": x + rate * self.mix(x).tanh() ** power}

    def decode(self, z):
        return self.mix(z)


def loop(step, rows=4, **options):
    x = torch.linspace(-1, 1, rows * 8).reshape(rows, 8)
    for n in range(6):
        x = step(x, rate=torch.tensor(n / 10), **options)["next"]
    return x.detach()


def test_a_loop_gives_its_samples_and_then_runs_on_the_file():
    step = Step()
    with tdp.record_samples(step) as samples:
        want = [loop(step, rows) for rows in (3, 5)]
    assert len(samples) == 12 and not samples[-1].args[0].requires_grad
    program = tdp.export(tdp.lower_precision(step, HALF, samples))
    assert list(map(str, program.model.graph.inputs[0].shape)) == ["batch", "8"]
    with tdp.substitute(step, program):
        assert 0 < relative_error(loop(step, 5), want[1]) < 1e-2
        assert loop(step, 7).shape == (7, 8)
    assert torch.equal(loop(step, 3), want[0]) and "forward" not in vars(step)


def test_past_the_limit_a_spread_and_the_largest_stay():
    model = nn.Identity()
    with tdp.record_samples(model, limit=8) as samples:
        for time in range(200):
            model(torch.full((50 if time == 77 else 2,), float(time)))
    times = [int(args[0][0]) for args, _ in samples]
    assert len(times) == 8 and 77 in times and max(np.diff([0, *times, 199])) < 60


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda step: loop(step, 5), "must be dynamic"),
        (lambda step: loop(step, power=2), "holds power fixed at 1, and the call has 2"),
        (lambda step: step(torch.ones(4, 8), rate=torch.ones(()), power=torch.ones(())), "takes"),
    ],
)
def test_a_call_that_does_not_fit_leaves_the_module_restored(call, message):
    step = Step()
    program = tdp.export(step, (torch.ones(4, 8),), kwargs={"rate": torch.ones(())})
    with pytest.raises(ValueError, match=message), tdp.substitute(step, program):
        call(step)
    assert "forward" not in vars(step)


def test_a_half_file_from_the_stock_exporter_stands_in_for_a_float32_module():
    step = Step()
    args, rate = (torch.ones(4, 8).half(),), {"rate": torch.ones(()).half()}
    want, twin = loop(step), Step().half()
    twin.load_state_dict(step.state_dict())
    program = torch.onnx.export(twin, args, kwargs=rate, input_names=["a", "b"], verbose=False)
    with tdp.substitute(step, program.model_proto):
        got = loop(step)
    assert got.dtype == torch.float32 and 0 < relative_error(got, want) < 1e-2


def test_a_method_works_wherever_a_module_does():
    step, z = Step(), torch.randn(4, 8)
    with tdp.record_samples(step.decode) as samples:
        want = step.decode(z)
    assert tdp.verify(step.decode, tdp.export(step.decode, (z,)), z).ok
    program = tdp.export(tdp.lower_precision(step.decode, HALF, samples))
    assert {cast.module for cast in tdp.explain(program)} == {"mix"}
    with tdp.substitute(step.decode, program):
        assert 0 < relative_error(step.decode(z), want) < 1e-2


@pytest.mark.parametrize("shapes", [({0: torch.export.Dim("rows")},), {"input": {0: "rows"}}])
def test_the_names_of_axes_survive_lowering(shapes, tmp_path):
    lowered = tdp.lower_precision(
        nn.Linear(8, 8).eval(), HALF, [torch.randn(4, 8)], dynamic_shapes=shapes
    )
    torch.export.save(lowered, tmp_path / "m.pt2")
    graph = tdp.export(torch.export.load(tmp_path / "m.pt2")).model.graph
    assert str(graph.inputs[0].shape[0]) == str(graph.outputs[0].shape[0]) == "rows"


def test_readable_names_are_given_on_request():
    call = {"args": (torch.ones(4, 8),), "kwargs": {"rate": torch.ones(())}}
    plain, readable = (tdp.export(Step(), **call, readable_names=asked) for asked in (None, True))
    assert [program.model.graph.outputs[0].name for program in (plain, readable)] == ["add", "next"]


def names_of(values):
    return [value.name for value in values]


def test_a_cache_goes_in_and_out_with_no_wrapper():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 3))
    first = tdp.export(model, (ids,))
    assert names_of(first.model.graph.outputs) == ["logits", "present.0.key", "present.0.value"]
    with torch.no_grad():
        cache = (
            model(ids).past_key_values
            if hasattr(model(ids), "past_key_values")
            else model(ids).cache
        )
    later = tdp.export(model, (ids, cache))
    assert names_of(later.model.graph.inputs)[1].endswith(".0.key")
    assert tdp.verify(model, later, (ids, cache)).ok and cache.get_seq_length() == 3


def test_an_encoder_and_a_decoder_write_the_same_text():
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    model = transformers.T5ForConditionalGeneration(config).eval()

    def write(*shape):
        ids = torch.arange(2, 2 + shape[0] * shape[1]).reshape(shape)
        return model.generate(ids, max_new_tokens=3, decoder_start_token_id=0).tolist()

    with tdp.record_samples(model.decoder) as steps:
        write(2, 4), write(3, 5)
    want, program = write(1, 7), tdp.export(tdp.lower_precision(model.decoder, HALF, steps))
    assert tdp.verify(model.decoder, program, samples=steps[:2]).ok
    with tdp.substitute(model.decoder, program):
        assert write(1, 7) == want


def test_the_share_of_weights_leaves_out_unused_ones():
    model = nn.Linear(64, 64).eval()
    model.unused = nn.Linear(64, 64)
    assert (
        tdp.explain(tdp.lower_precision(model, HALF, [torch.randn(4, 64)])).lowering.weight_share
        == 1
    )

"""Samples, metrics, runners and lowered graphs, as users pass them."""

import collections
import copy
import json

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Overflowing, exported, first_axis_dynamic, ints, randn
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.cli.files import load_inputs


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 8), nn.Linear(8, 5)
        self.eval()

    def forward(self, input_ids, attention_mask):
        return {"logits": self.head(self.embed(input_ids) * attention_mask[..., None])}


IDS, MASK = ints([1, 5, 7]), ints([1, 1, 0])
FORMS = [
    (IDS, MASK),
    [IDS, MASK],
    (IDS.numpy(), MASK.numpy()),
    {"attention_mask": MASK, "input_ids": IDS},
    collections.UserDict(input_ids=IDS, attention_mask=MASK),  # As a tokenizer returns it.
    ((IDS,), {"attention_mask": MASK}),
    ((), {"attention_mask": MASK, "input_ids": IDS}),
    (IDS, {"attention_mask": MASK}),
]


@pytest.mark.parametrize(
    ("as_program", "call"),
    [(True, FORMS[5]), (True, (FORMS[0], {})), (False, FORMS[6]), (False, (FORMS[0], {}))],
)
def test_every_form_of_a_sample_gives_the_same_error(as_program, call, tmp_path):
    model = Encoder().half()
    program = tdp.export(model, call[0], tmp_path / "m.onnx", kwargs=call[1])
    given = torch.export.export(model, *call) if as_program else model
    error = tdp.verify(given, program, IDS, {"attention_mask": MASK}).outputs[0].error
    for graph in (program, tmp_path / "m.onnx"):
        verdict = tdp.verify(given, graph, samples=iter(FORMS))
        assert (verdict.ok, verdict.samples, verdict.outputs[0].error) == (True, len(FORMS), error)


def test_lower_precision_reads_the_same_forms():
    lowered = tdp.lower_precision(exported(Encoder(), IDS, MASK), torch.float16, iter(FORMS))
    assert lowered.state_dict["head.weight"].dtype == torch.float16


def test_a_mapping_that_is_itself_the_argument():
    class Model(nn.Module):
        def forward(self, batch):
            return batch["x"] * 2

    model, batch = Model().eval(), {"x": randn(3)}
    program = torch.export.export(model, (batch,))
    for given in (model, program):
        assert tdp.verify(given, tdp.export(program), samples=[batch, (batch,)]).ok


@pytest.mark.parametrize("as_program", [False, True])
@pytest.mark.parametrize(
    "sample", [IDS, (IDS, MASK, MASK), {"ids": IDS}, (IDS.float(), MASK), "text"]
)
def test_a_sample_that_does_not_fit_shows_the_expected_call(as_program, sample):
    program = exported(model := Encoder(), IDS, MASK)
    with pytest.raises(ValueError, match=r"sample 1 do not fit.*model\(input_ids.*attention_mask"):
        tdp.verify(
            program if as_program else model, tdp.export(program), samples=[FORMS[0], sample]
        )


def test_a_sample_that_only_the_graph_does_not_take_is_named():
    program = tdp.export(model := Encoder(), (IDS, MASK))
    with pytest.raises(ValueError, match=r"sample 1 do not fit.*'input_ids' is int64\[1,3\]"):
        tdp.verify(model, program, samples=[FORMS[0], (IDS[:, :2], MASK[:, :2])])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"samples": []}, ValueError, "no samples"),
        ({"samples": IDS}, TypeError, r"samples=\[sample\]"),
        ({"samples": FORMS, "args": FORMS[0]}, ValueError, "either samples, or args"),
        ({"metric": 0.5}, TypeError, r"function of \(got, want\)"),
        ({"metric": lambda got, want: got["logits"]}, TypeError, "one number"),
        ({"target": "coreml"}, ValueError, "Unknown target"),
    ],
)
def test_bad_options(options, error, message):
    program = exported(Encoder(), IDS, MASK)
    with pytest.raises(error, match=message):
        tdp.verify(program, tdp.export(program), **options)


def test_the_worst_sample_is_reported_though_the_loader_reuses_its_tensor():
    model, x = Overflowing().half(), randn(2, 5, 8)
    for block in model.blocks.values():
        block.project.bias.data.zero_()

    def loader():
        buffer = x.clone()
        yield from (buffer.copy_(x * scale) for scale in (1e-3, 1, 2e-3))

    verdict = tdp.verify(model, tdp.export(model, (x,)), samples=loader())
    assert (verdict.ok, verdict.failed_samples, verdict.worst_sample) == (False, 1, 1)
    assert "2 of 3 samples pass" in str(verdict)
    assert verdict.remedy.opmath == tdp.Opmath(modules=["blocks.loud"])


def test_samples_of_several_sizes():
    model, args = Function(F.silu), (randn(3),)
    program = tdp.export(model, args, dynamic_shapes=first_axis_dynamic(args))
    assert tdp.verify(model, program, samples=[randn(size) for size in (1, 7, 3)]).ok


def test_a_metric_replaces_the_measure():
    def changed_tokens(got, want):
        return (got["logits"].argmax(-1) != want["logits"].argmax(-1)).float().mean()

    model, louder = Encoder().half(), Encoder().half()
    louder.load_state_dict({k: v * 2 if "head" in k else v for k, v in model.state_dict().items()})
    program = tdp.export(louder, FORMS[0])
    assert not tdp.verify(model, program, FORMS[0]).ok
    assert tdp.verify(model, program, FORMS[0], metric=changed_tokens, tolerance=0).ok
    assert not tdp.verify(model, program, FORMS[0], metric=lambda *_: np.nan, tolerance=1).ok

    def distance(got, want):
        return F.mse_loss(got["logits"], want["logits"])

    assert tdp.verify(model, tdp.export(model, FORMS[0]), FORMS[0], metric=distance).ok
    verdict = tdp.verify(model, program, FORMS[0], metric=distance)
    assert (verdict.ok, verdict.outputs[-1].name) == (False, "metric")
    assert verdict.first_divergence.module == "head"


def on_onnxruntime(path, feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)


def on_openvino(path, feeds):
    openvino = pytest.importorskip("openvino")
    return openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feeds)


@pytest.mark.parametrize("runner", [on_onnxruntime, on_openvino])
def test_a_real_backend_stands_beside_the_simulation(runner, tmp_path):
    model = Encoder().half()
    program = tdp.export(model, FORMS[0], tmp_path / "m.onnx")
    for graph in (program, tmp_path / "m.onnx"):
        verdict = tdp.verify(model, graph, FORMS[0], runner=runner)
        assert verdict.ok
        assert 0 < verdict.outputs[0].runner_error < 1e-3
    assert "on the runner" in str(verdict) and "On the runner" in verdict.to_html()

    ties, x = Function(lambda x: x.topk(9)), (randn(8, 99) * 3).round()
    assert tdp.verify(ties, tdp.export(ties, (x,)), (x,), runner=runner).ok


def test_a_backend_that_hides_an_overflow_does_not_make_it_pass():
    model, args = Overflowing().half(), (randn(2, 5, 8),)
    output = tdp.verify(model, tdp.export(model, args), args, runner=on_onnxruntime).outputs[0]
    assert not output.ok
    assert output.runner_error <= output.limit < output.error


@pytest.mark.parametrize(
    ("runner", "text"),
    [
        (lambda path, feeds: [-feeds["args_0"]], "departs"),
        (lambda path, feeds: [], "returned 0 outputs"),
        (lambda path, feeds: [feeds["args_0"][:1]], "but eager returns"),
        (on_onnxruntime, "The runner failed"),
    ],
)
def test_a_backend_that_is_wrong_or_fails_fails_the_verdict(runner, text):
    model, args = Function(lambda x: x @ x), (randn(3, 3, dtype=torch.bfloat16),)
    verdict = tdp.verify(model, tdp.export(model, args), args, runner=runner)
    assert not verdict.ok
    assert "not on the runner" in verdict.headline and text in str(verdict)
    assert json.loads(verdict.to_json())["outputs"][0]["runner_error"] is not None


@pytest.mark.parametrize("lower_io", [False, True])
def test_a_lowered_graph_is_judged_by_the_tolerance_that_it_records(lower_io, tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval(), torch.randn(4, 8)
    lowered = tdp.lower_precision(exported(model, x), torch.float16, [x], 0.02, lower_io=lower_io)
    torch.export.save(lowered, tmp_path / "m.pt2")
    tdp.export(torch.export.load(tmp_path / "m.pt2"), f=tmp_path / "m.onnx")
    for graph in (tmp_path / "m.onnx", torch.onnx.export(lowered, verbose=False)):
        verdict = tdp.verify(model, graph, samples=[x, x.half()])
        assert (verdict.ok, verdict.outputs[0].limit) == (True, 0.02)
    assert not tdp.verify(model, tmp_path / "m.onnx", x, tolerance=1e-5).ok


def test_a_half_export_against_its_float32_model():
    for model, args in ((nn.Linear(8, 8).eval(), (torch.randn(4, 8),)), (Encoder(), FORMS[0])):
        halves = tuple(x.half() if x.is_floating_point() else x for x in args)
        program = tdp.export(copy.deepcopy(model).half(), halves)
        verdict = tdp.verify(model, program, args)
        assert verdict.ok and verdict.outputs[0].limit < 1e-2
        assert "float16 graph, against a float32 model" in str(verdict)
        next(model.parameters()).data *= 1.05
        assert not tdp.verify(model, program, args).ok


def test_a_half_output_of_a_float32_graph_is_a_mismatch():
    args = (torch.randn(3),)
    program = tdp.export(Function(lambda x: x.tanh().half()), args)
    assert tdp.verify(Function(torch.tanh), program, args).first_divergence.kind == "mismatch"


@pytest.mark.parametrize(
    ("saved", "dtype", "is_read"),
    [
        (np.array([0.1, -np.inf]), torch.float16, True),
        (np.array([0.1, 2], ">f8"), torch.bfloat16, True),
        (np.array([1, 2], np.int32), torch.int64, True),
        (np.array([1, 2], np.uint16), torch.int32, True),
        (np.array([1.0, 0.0]), torch.bool, True),
        (np.array([1, 2]), torch.float32, True),
        (np.array([1, 2**31]), torch.int32, False),
        (np.array([1, -1]), torch.uint8, False),
        (np.array([1, 2]), torch.bool, False),
        (np.array([1, 2.5]), torch.int64, False),
        (np.array([1, 2049]), torch.float16, False),
        (np.array([1, 1e6]), torch.float16, False),
        (np.array([1, 1j]), torch.float32, False),
        (np.array(["a", "b"]), torch.int64, False),
    ],
)
def test_the_arrays_of_an_npz_file_are_converted_without_loss(tmp_path, saved, dtype, is_read):
    np.savez(tmp_path / "x.npz", saved)
    program = exported(torch.clone, torch.ones(2, dtype=dtype))
    if is_read:
        (got,), _ = load_inputs(tmp_path / "x.npz", program)
        assert torch.equal(got, torch.tensor(saved.tolist()).to(dtype))
    else:
        with pytest.raises(ValueError, match=r"array 'args_0' in .*x\.npz.*Save"):
            load_inputs(tmp_path / "x.npz", program)


def test_drift_is_blamed_on_the_op_that_adds_the_most():
    layers = torch.nn.Embedding(50, 64), torch.nn.Linear(64, 64), Function(lambda x: (x + 8) - 8)
    model, ids = torch.nn.Sequential(*layers).eval(), torch.randint(50, (4, 8))
    program = tdp.export(tdp.lower_precision(model, torch.float16, [ids]))
    assert tdp.verify(model, program, ids, tolerance=1e-4).first_divergence.module == "2"


def test_a_pass_prints_a_few_lines_however_many_outputs_there_are():
    model, x = Function(lambda x: [x * n for n in range(2, 40)]), torch.randn(4).half()
    text = str(tdp.verify(model, tdp.export(model, (x,)), x))
    assert len(text.splitlines()) <= 8 and "Of 38 outputs" in text

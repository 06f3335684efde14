"""`lower_precision` with the user's metric, ops, names and files."""

import json
import sys
import weakref

import onnx
import onnxscript
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    OLDEST_TORCH,
    Function,
    casts,
    exported,
    first_axis_dynamic,
    op_types,
    operand_dtypes,
)
from torch import nn

import torch_dtype_passes as tdp
from benchmarks.measures import strict_error
from torch_dtype_passes.runtime.strict_runner import StrictRunner

HALF = torch.float16


def test_the_search_meets_a_metric_that_is_not_smooth():
    def changed(got, want):
        return (got.argmax(-1) != want.argmax(-1)).float().mean()

    model = nn.Sequential(
        nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32), nn.Linear(32, 50)
    ).eval()
    model[3].bias.data -= 30  # bfloat16 has few digits left for the differences.
    x = torch.randn(500, 32)

    def changed_by(**options):
        program = tdp.export(tdp.lower_precision(model, torch.bfloat16, [x], 0.02, **options))
        return changed(StrictRunner(program.model)(x)[0], model(x)), program

    assert changed_by()[0] > 0.1
    share, program = changed_by(metric=changed)
    record = tdp.explain(program).lowering
    assert share <= 0.02
    assert (record.metric, record.error, record.matmul_share > 0.9) == ("changed", share, True)
    assert tdp.verify(model, program, x, metric=changed).outputs[-1].limit == 0.02


MISSHAPEN_STATES = pytest.mark.xfail(
    OLDEST_TORCH, raises=tdp.DtypeError, reason="torch 2.9 captures its states with a wrong shape."
)


@pytest.mark.parametrize("kind", [pytest.param(nn.LSTM, marks=MISSHAPEN_STATES), nn.GRU])
def test_a_recurrent_layer_is_lowered(kind):
    model, x = nn.Sequential(kind(8, 8, 2, bidirectional=True)).eval(), torch.randn(5, 2, 8)
    program = tdp.export(tdp.lower_precision(model, HALF, [x]))
    assert operand_dtypes(program, kind.__name__) == {"FLOAT16"}
    assert tdp.explain(program).lowering.weight_share == 1
    assert strict_error(program.model, (x,), model(x)[0]) <= 1e-2


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)
        self.eval()

    def forward(self, x):
        return torch.cond(x.sum() > 0, self.left, lambda x: self.right(x).relu(), (x,))


def test_subgraphs_are_lowered_with_their_weights():
    model, x = Branching(), torch.rand(4, 8)
    lowered = tdp.lower_precision(model, HALF, [x, -x])
    program = tdp.export(lowered)
    assert operand_dtypes(program, "Gemm") == {"FLOAT16"}
    assert {weight.dtype for weight in lowered.state_dict.values()} == {HALF}
    assert max(strict_error(program.model, (v,), model(v)) for v in (x, -x)) <= 1e-2
    report = tdp.explain(tdp.lower_precision(model, HALF, [x]))
    assert report.lowering.weight_share == pytest.approx(1 / 3)
    assert "no sample took" in str(report.kept_float32)


@pytest.mark.parametrize("tolerance", [1e-2, 4e-4])
def test_random_ops_draw_the_same_numbers_in_both_runs(tolerance):
    noisy = Function(lambda x: x + torch.randn_like(x))
    model, x = nn.Sequential(nn.Linear(8, 8), noisy, nn.Linear(8, 8)).eval(), torch.randn(64, 8)
    program = exported(model, x)
    state = torch.get_rng_state()
    record = tdp.explain(tdp.lower_precision(program, HALF, [x], tolerance)).lowering
    assert record.was_run and record.error <= tolerance
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: nn.functional.dropout(x, 0.5, training=True),
        lambda x: x * torch.bernoulli(x.sigmoid().round() * 0 + 0.5),
        lambda x: x + torch.randint(0, 3, (8,)),
    ],
)
def test_random_ops_that_eager_cannot_follow_are_no_error(noise):
    model = nn.Sequential(nn.Linear(8, 8), Function(noise), nn.Linear(8, 8)).eval()
    lowered = tdp.lower_precision(model, HALF, [torch.randn(64, 8)])
    assert 0 < tdp.explain(lowered).lowering.error < 2e-3
    assert operand_dtypes(tdp.export(lowered), "Gemm") == {"FLOAT16"}


def test_a_complex_input_is_read():
    model = nn.Sequential(Function(torch.abs), nn.Linear(8, 8)).eval()
    z = torch.randn(4, 8, dtype=torch.complex64)
    lowered = tdp.lower_precision(model, HALF, [z])
    torch.testing.assert_close(lowered.module()(z), model(z), atol=1e-2, rtol=0)


@torch.library.custom_op("lowering_test::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
CUBE = torch.ops.lowering_test.cube.default


def test_the_last_check_uses_the_users_ops():
    model, x = (
        nn.Sequential(nn.Linear(8, 8), Function(cube), nn.Linear(8, 8)).eval(),
        torch.randn(4, 8),
    )
    from onnxscript import opset18 as op

    for options in (
        {"decompositions": {CUBE: lambda x: x * x * x}},
        {"custom_translation_table": {CUBE: lambda x: op.Mul(op.Mul(x, x), x)}},
    ):
        options["rules"] = {CUBE: tdp.Rule(("x",))}
        lowered = tdp.lower_precision(model, HALF, [x], **options)
        assert tdp.explain(lowered).lowering.was_run
        assert operand_dtypes(tdp.export(lowered, **options), "Mul") == {"FLOAT16"}


def as_a_plugin(x):
    schema = onnx.defs.OpSchema(
        "Cube",
        "acme",
        1,
        inputs=[onnx.defs.OpSchema.FormalParameter("x", "T")],
        outputs=[onnx.defs.OpSchema.FormalParameter("y", "T")],
        type_constraints=[("T", ["tensor(float)", "tensor(float16)"], "")],
    )
    return onnxscript.values.Op(onnxscript.values.Opset("acme", 1), "Cube", schema)(x)


@pytest.mark.parametrize("tolerance", [1e-2, 6e-4])
@pytest.mark.parametrize(
    "options",
    [{}, {"rules": {CUBE: tdp.Rule(("x",))}}, {"custom_translation_table": {CUBE: as_a_plugin}}],
    ids=["no translation", "a rule", "a plugin"],
)
def test_an_op_that_onnxruntime_cannot_run_is_run_by_its_aten_op(options, tolerance):
    model = nn.Sequential(nn.Linear(8, 8), Function(cube), nn.Linear(8, 8), nn.Linear(8, 8)).eval()
    x = torch.randn(64, 8) * 2
    lowered = tdp.lower_precision(model, HALF, [x], tolerance, **options)
    report = tdp.explain(lowered)
    error = ((lowered.module()(x) - model(x)).norm() / model(x).norm()).item()
    assert report.lowering.error == pytest.approx(error, rel=0.3)
    assert report.lowering.was_run and report.lowering.error <= tolerance
    if "rules" not in options:
        assert "has no rule" in report.kept_float32["1"][0]
    elif tolerance == 1e-2:
        assert report.kept_float32 == {}


def test_an_aten_op_without_a_translation_keeps_its_options_and_its_results():
    def function(x):
        return torch.linalg.eigh(x @ x.T, UPLO="U")[0] + torch.linalg.eigh(x, UPLO="L")[0]

    model, x = nn.Sequential(nn.Linear(4, 4), Function(function)).eval(), torch.randn(4, 4)
    assert 0 < tdp.explain(tdp.lower_precision(model, HALF, [x])).lowering.error < 1e-2


@pytest.mark.filterwarnings("ignore:.*decides the length")
def test_a_graph_that_the_target_refuses_has_no_tolerance_to_report():
    model, x = nn.Sequential(nn.Linear(8, 8), Function(lambda x: x[x > 0])).eval(), torch.randn(8)
    with pytest.raises(tdp.DtypeError, match=r"'tensorrt-rtx' has no exact way to run NonZero"):
        tdp.lower_precision(model, HALF, [x], target="tensorrt-rtx")


def test_without_onnxruntime_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"lower_precision needs onnxruntime.*\[cpu\] extra"):
        tdp.lower_precision(nn.Linear(2, 2).eval(), HALF, [torch.ones(2)])


def test_a_write_through_a_view_of_a_dynamic_tensor():
    def function(x):
        x[:, :2].mul_(2)
        return x

    model = nn.Sequential(nn.Conv2d(3, 8, 3), Function(function), nn.Conv2d(8, 4, 1)).eval()
    x, auto = torch.randn(2, 3, 10, 10), torch.export.Dim.AUTO
    lowered = tdp.lower_precision(model, HALF, [x], dynamic_shapes=({2: auto, 3: auto},))
    assert strict_error(tdp.export(lowered).model, (x,), model(x)) <= 1e-2


def test_an_op_without_a_derivative_is_ranked_by_forward_runs():
    noisy = Function(lambda x: (x + 300) - 300)
    layers = nn.Linear(8, 8), noisy, nn.Linear(8, 8), Function(cube), nn.Linear(8, 8)
    lowered = tdp.lower_precision(nn.Sequential(*layers).eval(), HALF, [torch.randn(64, 8)], 3e-3)
    assert tdp.explain(lowered).kept_float32.keys() == {"1", "3"}


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        self.eval()

    def forward(self, x, past_values, step):
        present = [torch.cat([past, self.value(x)]) for past in past_values]
        mixed = F.scaled_dot_product_attention(x, *present)
        return {"logits": self.head(mixed), "present": present, "step": step + 1}


DECODER_ARGS = torch.randn(1, 8), [torch.randn(3, 8), torch.randn(3, 8)], torch.tensor(3)


@pytest.mark.parametrize(
    ("lower_io", "halves"),
    [
        (False, "......"),
        (True, "hhhhhh"),
        (["past_*", "present"], ".hh.hh"),
        ("logits", "...h.."),
        (["past_values.1", "cat"], "..h.h."),
    ],
)
def test_lower_io_takes_names_and_outputs_keep_theirs(lower_io, halves):
    program = exported(Decoder(), *DECODER_ARGS)
    lowered = tdp.lower_precision(program, HALF, [DECODER_ARGS], lower_io=lower_io)
    before, after = (tdp.export(p).model.graph for p in (program, lowered))
    floats = [v for v in (*after.inputs, *after.outputs) if v.dtype.is_floating_point()]
    assert "".join(".h"[value.dtype.name == "FLOAT16"] for value in floats) == halves
    assert lowered.graph_signature.user_outputs == program.graph_signature.user_outputs
    assert [value.name for value in after.outputs] == [value.name for value in before.outputs]
    assert lowered.module()(*lowered.example_inputs[0])["step"] == 4


@pytest.mark.parametrize("name", ["cache", "step"])
def test_a_name_that_is_no_float_input_or_output_is_an_error(name):
    with pytest.raises(ValueError, match=rf"'{name}'.*'logits'.*'past_values'"):
        tdp.lower_precision(Decoder(), HALF, [DECODER_ARGS], lower_io=["logits", name])


def test_samples_are_streamed():
    alive, most = weakref.WeakSet(), []

    def samples():
        for rows in range(2, 12):
            most.append(len(alive))
            alive.add(x := torch.randn(rows, 4))
            yield x

    model = nn.Sequential(Function(torch.tanh), nn.Linear(4, 4)).eval()
    shapes = first_axis_dynamic([None])[0]
    program = tdp.export(tdp.lower_precision(model, HALF, samples(), dynamic_shapes=shapes))
    assert max(most) <= 2
    assert (casts(program), op_types(program).count("Gemm")) == (["precision"] * 2, 1)


def test_explain_gives_what_was_reached_from_saved_files_too(tmp_path):
    model, x = (
        nn.Sequential(nn.Linear(8, 24, False), nn.Linear(24, 24, False)).eval(),
        torch.randn(4, 8),
    )
    lowered = tdp.lower_precision(model, HALF, [x], keep_float32=tdp.Opmath(modules=["0"]))
    torch.export.save(lowered, tmp_path / "m.pt2")
    program = tdp.export(torch.export.load(tmp_path / "m.pt2"), f=tmp_path / "m.onnx")
    for source in (lowered, torch.export.load(tmp_path / "m.pt2"), tmp_path / "m.onnx"):
        record = json.loads(tdp.explain(source).to_json())["lowering"]
        assert (record["matmul_share"], record["weight_share"]) == (0.75, 0.6)
        assert record["error"] == pytest.approx(strict_error(program.model, (x,), model(x)))
        assert "75.0% of the matmul work and 60.0% of the weight bytes" in str(tdp.explain(source))

"""`lower_precision` with the user's metric, ops, names and files."""

import json
import weakref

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
from torch_dtype_passes.backends.strict_runner import StrictRunner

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


@torch.library.custom_op("lowering_test::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
CUBE = torch.ops.lowering_test.cube.default


def test_the_last_check_uses_the_users_ops_or_says_that_it_cannot():
    model, x = (
        nn.Sequential(nn.Linear(8, 8), Function(cube), nn.Linear(8, 8)).eval(),
        torch.randn(4, 8),
    )
    with pytest.warns(UserWarning, match=r"simulation only.*cube"):
        report = tdp.explain(tdp.lower_precision(model, HALF, [x]))
    assert not report.lowering.was_run and "in a simulation only" in str(report)
    assert "has no rule" in report.kept_float32["1"][0]

    from onnxscript import opset18 as op

    for options in (
        {"decompositions": {CUBE: lambda x: x * x * x}},
        {"custom_translation_table": {CUBE: lambda x: op.Mul(op.Mul(x, x), x)}},
    ):
        options["rules"] = {CUBE: tdp.Rule(("x",))}
        lowered = tdp.lower_precision(model, HALF, [x], **options)
        assert tdp.explain(lowered).lowering.was_run
        assert operand_dtypes(tdp.export(lowered, **options), "Mul") == {"FLOAT16"}


def test_the_last_check_is_for_the_target():
    model, x = nn.Sequential(nn.Linear(8, 8), Function(lambda x: x[x > 0])).eval(), torch.randn(8)
    with pytest.warns(UserWarning, match=r"simulation only.*'tensorrt-rtx'"):
        tdp.lower_precision(model, HALF, [x], target="tensorrt-rtx")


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

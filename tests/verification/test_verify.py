import json
import math
import weakref

import pytest
import torch
from helpers import Function, Overflowing, assert_same, exported, half, inside, ints, randn
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.strict_runner import StrictRunner


def stock(model, args, **options):
    return torch.onnx.export(model, args, verbose=False, **options)


def test_the_runner_rounds_after_each_op_and_adds_in_float32():
    program = tdp.export(Function(lambda x: (x * x).view(-1) / x), (half(300),))
    assert StrictRunner(program.model)(half(300))[0].item() == math.inf
    ones = torch.ones(4096, dtype=torch.bfloat16)
    assert StrictRunner(tdp.export(Function(torch.sum), (ones,)).model)(ones)[0].item() == 4096


def test_the_runner_lets_go_of_intermediates():
    def chain(x):
        for _ in range(150):
            x = x.sin()
        return x

    x, seen = randn(4), []
    runner = StrictRunner(tdp.export(Function(chain), (x,)).model)
    assert_same(runner.watch([x], lambda probe, value: seen.append(weakref.ref(value))), chain(x))
    assert len(seen) == 150
    assert not any(reference() is not None for reference in seen)
    assert len(runner._segments) > 1


@pytest.mark.parametrize("export", [tdp.export, stock])
def test_an_overflow_is_named_and_its_remedy_works(export):
    model, args = Overflowing().half(), (randn(2, 5, 8),)
    program = export(model, args)
    assert_same(program(*args), model(*args))  # Plain onnxruntime hides it.

    verdict = tdp.verify(model, program, args)
    found = verdict.first_divergence
    assert not verdict.ok
    assert (found.kind, found.module, found.onnx_op) == ("overflow", "blocks.loud", "MatMul")
    assert found.op == "aten.scaled_dot_product_attention.default"
    assert "helpers.py" in found.source
    assert found.value_range[1] > 65504
    assert found.remedy in str(verdict)
    remedy = eval(f"dict({found.remedy})", {"Opmath": tdp.Opmath})
    fixed = tdp.verify(model, tdp.export(model, args, **remedy), args)
    assert fixed.ok
    assert fixed.first_divergence is None


@pytest.mark.parametrize(
    ("function", "x", "kind"),
    [
        (lambda x: x * 1e5, half(1e-3, 2e-3), "overflow"),
        (lambda x: x * 1e-8, half(2e4, 3e4), "underflow"),
        (lambda x: x / (x.abs().sum() + 1e-9), torch.zeros(2), "nan"),
        (lambda x: x * 0.1, torch.ones(2, dtype=torch.float64), "drift"),
    ],
)
def test_the_faults_of_a_stock_graph_are_found(function, x, kind):
    model = inside(function)
    found = tdp.verify(model, stock(model, (x,)), (x,)).first_divergence
    assert (found.kind, found.module) == (kind, "1")
    assert tdp.verify(model, tdp.export(model, (x,)), (x,)).ok


def test_a_division_by_a_flushed_value_is_an_underflow():
    model, x = (
        inside(lambda x: nn.functional.rms_norm(x, (2,), eps=1e-12)),
        half([1e-4, 1e-4], [1, 2]),
    )
    program = tdp.export(model, (x,), opmath=tdp.Opmath(safety=False))
    assert tdp.verify(model, program, (x,)).first_divergence.kind == "underflow"


def test_a_wrong_output_dtype_fails():
    model, x = Function(torch.sum), randn(3)
    verdict = tdp.verify(model, tdp.export(Function(lambda x: x.sum().float()), (x,)), (x,))
    assert verdict.first_divergence.kind == "mismatch"
    assert "is float32[], but eager returns float16[]" in str(verdict)


def test_a_masks_infinity_is_no_alarm():
    def function(scores, keep):
        lowest = (1 - keep.half()) * torch.finfo(torch.float16).min
        masked = scores.masked_fill(~keep, -math.inf)
        return (scores * 20 + lowest).softmax(-1), masked.softmax(-1), masked, scores * 20 + lowest

    model, args = Function(function), (randn(4, 4), torch.ones(4, 4, dtype=torch.bool).tril())
    verdict = tdp.verify(model, tdp.export(model, args), args)
    assert verdict.ok
    assert verdict.eager_is_finite


def test_it_says_when_eager_is_not_finite():
    model, args = inside(lambda x: x * x / x), (half(300, 1),)
    verdict = tdp.verify(model, tdp.export(model, args), args)
    assert not verdict.ok
    assert "Eager itself is not finite" in str(verdict)
    assert (verdict.first_divergence.kind, verdict.first_divergence.module) == ("overflow", "1")


def test_a_tolerance_replaces_the_default_limit():
    model, args = nn.Linear(8, 8).half().eval(), (randn(4, 8),)
    program = tdp.export(model, args)
    assert not tdp.verify(model, program, args, tolerance=1e-6).ok
    assert tdp.verify(model, program, args, tolerance=1e-2).ok


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.eval()

    def forward(self, pair, power, *, a, b):
        self.calls += 1
        pair["x"].mul_(2)
        return {"y": (pair["x"] - pair["y"][0]) ** power * a / b, "index": a.argmax()}


def test_kwargs_nested_inputs_and_files(tmp_path):
    model, x = Nested(), randn(3)
    args, kwargs = ({"x": x.clone(), "y": [randn(3)]}, 2), {"a": randn(3), "b": randn(3) + 5}
    program = tdp.export(model, args, tmp_path / "m.onnx", kwargs=kwargs)
    for graph in (program, tmp_path / "m.onnx"):
        assert tdp.verify(model, graph, args, dict(reversed(kwargs.items()))).ok
    assert model.calls == 0
    assert torch.equal(args[0]["x"], x)


def test_inputs_that_do_not_fit_are_named():
    program = exported(torch.neg, randn(3))
    graph = tdp.export(program)
    for args in ((randn(4),), (torch.randn(3),), (randn(3), randn(3))):
        with pytest.raises(ValueError, match="do not fit"):
            tdp.verify(program, graph, args)
    with pytest.raises(
        ValueError, match=r"ONNX input 'args_0' is float16\[3\], but got int64\[1\]"
    ):
        tdp.verify(Function(torch.neg), graph, (ints(1),))


def test_the_report(tmp_path):
    model, args = Overflowing("<b>x").half(), (randn(2, 5, 8),)
    verdict = tdp.verify(model, tdp.export(model, args), args)
    page = verdict.to_html(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == page
    assert (page.count("<svg"), page.count(">first divergence<")) == (2, 2)
    assert "blocks.&lt;b&gt;x" in page
    assert not any(text in page for text in ("<b>", "<script", "http", "src="))
    assert "<svg" in verdict._repr_html_()
    data = json.loads(verdict.to_json(), parse_constant=pytest.fail)
    assert (data["first_divergence"]["module"], data["outputs"][0]["error"]) == (
        "blocks.<b>x",
        "inf",
    )

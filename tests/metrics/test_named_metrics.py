import numpy as np
import onnx
import pytest
import torch
from helpers import normal, parse_graph, shell

import torch_dtype_passes as tdp
from torch_dtype_passes.metrics.named import METRICS, cosine, psnr, top1


def test_each_is_the_usual_figure_as_an_error():
    want = torch.randn(3, 50)
    got = want + torch.randn(3, 50) / 2
    assert cosine(got, want) == pytest.approx(
        1 - torch.cosine_similarity(got, want).min().item(), rel=1e-4
    )
    decibels = 10 * (want.abs().max() ** 2 / (got - want).square().mean()).log10().item()
    assert psnr(got, want) == pytest.approx(10 ** (-decibels / 20), rel=1e-4)
    assert top1({"logits": got, "n": 2}, {"logits": want, "n": 2}) == pytest.approx(
        (got.argmax(1) != want.argmax(1)).float().mean().item()
    )
    masked = torch.tensor([[1, 0, -torch.inf], [0, 0, 0]])
    assert [metric(masked, masked) for metric in METRICS.values()] == [0, 0, 0]


@pytest.mark.parametrize("name", METRICS)
def test_by_name_in_python_and_in_the_shell(name, tmp_path):
    text = "g (float[N,8] x) => (float[N,8] y, float[N,8] z) { y = MatMul(x, w) z = Tanh(y) }"
    onnx.save(parse_graph(text, w=normal(8, 8)), model := tmp_path / "m.onnx")
    np.save(samples := tmp_path / "x.npy", normal(6, 8))
    half = tdp.lower_precision(model, torch.float16, samples, metric=name)
    half.save(tmp_path / "h.onnx")
    assert tdp.explain(half).lowering.metric == name
    result = shell("verify", model, tmp_path / "h.onnx", "--samples", samples, "--metric", name)
    assert result.returncode == 0 and "metric" in result.stdout


def test_a_tolerance_in_one_metric_is_not_taken_for_another():
    model, x = torch.nn.Linear(8, 8).eval(), torch.randn(6, 8)
    lowered = tdp.lower_precision(model, torch.float16, [x], 0.25, metric="top1")
    program, plan = tdp.export(lowered), tdp.explain(lowered).plan
    assert tdp.verify(model, program, x, metric="top1").outputs[-1].limit == 0.25
    verdict = tdp.verify(model, program, x, metric="cosine")
    assert verdict.ok and verdict.outputs[-1].limit < 1e-2
    with pytest.raises(ValueError, match="tolerance is in top1"):
        tdp.lower_precision(model, torch.float16, [x], metric="cosine", plan=plan)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match="'cosine', 'psnr', 'top1'"):
        tdp.lower_precision(torch.nn.Tanh().eval(), torch.float16, [torch.ones(2)], metric="ssim")

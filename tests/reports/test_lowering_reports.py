"""A lowering's report says first what was gained, and stays short."""

import json
import sys

import onnx
import pytest
import torch
from helpers import normal, parse_graph
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.reports.explanation import Cast, Explanation

X = normal(4, 64)


def layers(count):
    body = " ".join(f'["/layers.{n}/MatMul"] h{n + 1} = MatMul(h{n}, w{n})' for n in range(count))
    text = f"g (float[N,64] x) => (float[N,64] y) {{ h0 = Relu(x) {body} y = Tanh(h{count}) }}"
    return parse_graph(text, **{f"w{n}": normal(64, 64, seed=n) / 8 for n in range(count)})


def test_sizes_are_those_of_the_files_and_times_those_of_the_runner(tmp_path):
    onnx.save(layers(2), given := tmp_path / "m.onnx")
    half = tdp.lower_precision(given, torch.float16, [X], runner="onnxruntime-cpu")
    half.save(result := tmp_path / "h.onnx")
    report = tdp.explain(result)
    record, lines = report.lowering, str(report).splitlines()
    assert record.size_before == pytest.approx(given.stat().st_size, rel=0.03)
    assert record.size_after == pytest.approx(result.stat().st_size, rel=0.03)
    assert record.seconds_before > 0 and record.seconds_after > 0
    assert [line.split(":")[0].strip() for line in lines[:4]] == [
        "Lowered to float16", "Size", "In half", "Time"
    ]  # fmt: skip
    assert list(json.loads(report.to_json()))[:2] == ["format", "lowering"]


def test_a_program_has_them_too(tmp_path):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256)).eval(), torch.randn(2, 256)
    lowered = tdp.lower_precision(model, torch.float16, [x])
    record = tdp.explain(lowered).lowering
    for size, program in ((record.size_before, model), (record.size_after, lowered)):
        assert size == pytest.approx(tdp.export(program, (x,)).model_proto.ByteSize(), rel=0.05)
    assert record.kernels == {"LayerNormalization": 1} and record.seconds_after is None


def test_repeated_layers_are_one_row_with_the_samples_bytes(monkeypatch):
    half = tdp.lower_precision(layers(40), torch.float16, [X], keep_float32=["/layers.*[02468]/*"])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    lines = str(report := tdp.explain(half)).splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 80
    assert "- keep_float32 selects it: layers.* (20 times)" in lines
    assert {cast.bytes for cast in report} == {X.size * 6}


def test_a_table_fits_a_narrow_terminal_and_stays_whole_in_a_pipe(monkeypatch):
    module, source = "encoder." * 7 + "norm", "model.py:3: " + "x = f(x); " * 9
    casts = [Cast("safety", *pair, "", module, source, 8) for pair in (("a", "b"), ("b", "a"))]
    report = Explanation(tuple(casts), {})
    assert str(report).count(source.strip()) == str(report).count(module) == 2
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    *_, heading, place, first, second = lines = str(report).splitlines()
    assert heading == module and max(map(len, lines)) <= 80
    assert place.startswith("at model.py:3: x = f(x);") and place.endswith("...")
    assert first.startswith("  safety | a ") and second.startswith("  safety | b ")


def test_modules_that_are_kept_for_their_values_show_the_range_of_those():
    kept = {
        name: [f"values reach {size}, too near"] for name, size in (("a", "9e+09"), ("b", "2e+04"))
    }
    assert Explanation((), kept).kept_by_reason == {"values reach 2e+04 to 9e+09, too near": "a, b"}


def test_the_page_plots_what_the_search_tried_and_where_the_error_grows():
    report = tdp.explain(tdp.lower_precision(layers(8), torch.float16, [X], 8e-4))
    record, page = report.lowering, report.to_html()
    assert report.to_dict()["lowering"].keys() - report.summary()["lowering"].keys() == {
        "tried",
        "error_growth",
    }
    (least, smallest), *_, (most, largest) = record.tried
    assert least < most == 1 and smallest < record.tolerance < largest
    assert [module for module, _ in record.error_growth] == [f"layers.{n}" for n in range(8)]
    assert record.error_growth[0][1] < record.error_growth[-1][1]
    assert page.count("<circle") == len(record.tried) + 1 + 8

"""What was released still works: its interface, its examples and the files that it wrote."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, assert_right, on_onnxruntime, run_examples
from released import write_plan
from released.write_files import describe_commands, describe_signature

import torch_dtype_passes as tdp
from torch_dtype_passes.cli.arguments import build_parser

FOLDER = Path(write_plan.__file__).parent
PROGRAMS = ["promoted", "lowered", "overflowing"]


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


# The numbers that were wrong when the files were written. Each has a test of its right value.
WRONG_THEN = {
    "promoted.verify": {"layers.9.eager_error", "layers.12.error", "layers.12.eager_error"},
    "lowered.verify": {"outputs.0.error", "outputs.0.eager_error", "outputs.0.limit"}
    | {
        f"layers.{len(stored('lowered.verify')['layers']) - 1}.{k}"
        for k in ("error", "eager_error")
    },
}


def load(name):
    return torch.export.load(FOLDER / f"{name}.pt2")


INTERFACE = stored("interface")
_, *_SECTIONS = re.split(r"^## (.*)", (FOLDER / "examples.md").read_text("utf-8"), flags=re.M)
EXAMPLES = dict(zip(_SECTIONS[::2], _SECTIONS[1::2], strict=True))


def differences(now, then, path=()):
    """Where a report is not the stored one. It may gain keys, but keeps those that it had."""
    if isinstance(then, dict | list):
        assert isinstance(then, dict) or len(now) == len(then), path
        keys = then if isinstance(then, dict) else range(len(then))
        return {found for key in keys for found in differences(now[key], then[key], (*path, key))}
    if path[-1] == "remedy" and then:  # Advice in prose, which names the same way out.
        is_same = "use lower_precision" in now and "use lower_precision" in then
    else:  # Errors near zero depend on the CPU's order of addition.
        is_same = now == (pytest.approx(then, rel=0.05, abs=1e-5) if type(then) is float else then)
    return set() if is_same else {".".join(map(str, path))}


NONE_MEANS_THE_OLD_DEFAULT = {
    "export": ["target"],
    "lower_precision": ["tolerance", "lower_io", "target"],
}


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_a_released_call_still_binds(name):
    then, now = INTERFACE["signatures"][name], describe_signature(getattr(tdp, name))
    optional = NONE_MEANS_THE_OLD_DEFAULT.get(name, ())
    then = [[name, kind, "None" if name in optional else usual] for name, kind, usual in then]
    positional = [parameter for parameter in then if parameter[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert [parameter for parameter in then if parameter not in now] == []
    assert [new for new in now if new not in then and new[2] is None] == []


def test_the_error_is_still_a_runtime_error():
    assert issubclass(tdp.DtypeError, RuntimeError)


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_a_released_command_line_still_parses(command):
    then, now = INTERFACE["commands"][command], describe_commands(build_parser())[command]
    for flag, (*form, choices) in then.items():
        form[2] = "None" if flag in ("--lower-io", "--target") else form[2]
        became_optional = form[:2] == [None, True] and now[flag][:3] == ["?", False, form[2]]
        assert now[flag][:3] == form or became_optional, flag
        assert set(choices or ()) <= set(now[flag][3] or ()), flag
    assert [flag for flag in now if flag not in then and now[flag][1]] == []


def test_results_keep_their_attributes():
    verdict = tdp.verify(load("overflowing"), FOLDER / "overflowing.onnx")
    explanation = tdp.explain(FOLDER / "promoted.onnx")
    parts = verdict.first_divergence, verdict.outputs[0], verdict.layers[0], explanation.casts[0]
    for result in (verdict, explanation, *parts):
        assert set(INTERFACE["results"][type(result).__name__]) <= set(dir(result))


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_released_examples_run(page, tmp_path):
    assert run_examples(EXAMPLES[page], tmp_path)["tdp"] is tdp


@pytest.mark.parametrize("name", PROGRAMS)
def test_stored_files_give_the_stored_reports(name):
    graph = FOLDER / f"{name}.onnx"
    reports = {
        "pt2.explain": tdp.explain(load(name)),
        "onnx.explain": tdp.explain(graph),
        "verify": tdp.verify(load(name), graph),
    }
    for kind, report in reports.items():
        found = differences(json.loads(report.to_json()), stored(f"{name}.{kind}"))
        assert found == WRONG_THEN.get(f"{name}.{kind}", set())


def test_a_half_result_is_paired_with_eagers_half_one():
    layers = tdp.verify(load("promoted"), FOLDER / "promoted.onnx").layers
    assert layers[9].eager_error == pytest.approx(layers[9].error, rel=0.05)
    assert (layers[12].error, layers[12].eager_error) == pytest.approx(
        [layers[13].error] * 2, rel=0.05
    )


def test_results_below_the_range_of_half_are_not_taken_for_masks():
    program = load("lowered")
    (x,), weights = program.example_inputs[0], [w.double() for w in program.parameters()]
    exact = F.linear(F.linear(x.double(), *weights[:2]).relu(), *weights[2:])
    error = ((program.module()(x) - exact).norm() / exact.norm()).item()
    verdict = tdp.verify(program, FOLDER / "lowered.onnx")
    for entry in (verdict.outputs[0], verdict.layers[-1]):
        assert (entry.error, entry.eager_error) == pytest.approx((error, error), rel=0.05)
    assert verdict.outputs[0].limit == pytest.approx(3 * error + 2**-10, rel=0.05)


def test_the_record_of_a_lowering_that_has_no_plan():
    for report in (tdp.explain(load("recorded")), tdp.explain(FOLDER / "recorded.onnx")):
        assert not differences(report.to_dict()["lowering"], stored("recorded.lowering"))
        assert report.plan is None


@pytest.mark.parametrize("name", ["promoted", "lowered"])
def test_a_stored_program_exports_with_its_reasons(name):
    program = load(name)
    args, _ = program.example_inputs
    graph = tdp.export(program, target=CPU)
    assert_right(graph, program.module()(*args), args, plain=name == "promoted")
    then = stored(f"{name}.onnx.explain")
    assert tdp.explain(graph).by_reason.keys() == then["by_reason"].keys()
    assert tdp.explain(graph).kept_float32 == then["kept_float32"]


def test_a_stored_plan_gives_the_stored_file():
    source, samples = FOLDER / "unplanned.onnx", write_plan.SAMPLES
    again = tdp.lower_precision(source, torch.float16, samples, plan=FOLDER / "planned.plan.json")
    x = write_plan.ROWS.half().numpy()
    assert (on_onnxruntime(again, x=x)[0] == on_onnxruntime(FOLDER / "planned.onnx", x=x)[0]).all()
    for file in (again, FOLDER / "planned.onnx"):
        assert tdp.explain(file).plan.to_dict() == stored("planned.plan")
        assert tdp.verify(source, file, samples=samples).ok


def test_a_stored_plan_of_a_module_applies():
    model, plan = write_plan.loud_module(), FOLDER / "module.plan.json"
    lowered = tdp.lower_precision(model, torch.float16, [write_plan.ROWS], plan=plan)
    assert tdp.explain(lowered).plan.to_dict().items() >= stored("module.plan").items()
    assert tdp.verify(model, tdp.export(lowered), write_plan.ROWS).ok

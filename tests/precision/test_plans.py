"""A plan is saved, reviewed, edited and applied again with no search."""

import copy
import itertools
import json
from pathlib import Path

import pytest
import torch
from released import write_plan
from torch import nn

import torch_dtype_passes as tdp
from benchmarks.measures import strict_error
from torch_dtype_passes.errors import InputError
from torch_dtype_passes.precision import planning

HALF = torch.float16
SAMPLES = [torch.randn(32, 16, generator=torch.Generator().manual_seed(0))]


class Stream(nn.Module):
    """A residual stream that outgrows float16."""

    def __init__(self, width=64):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(16, width), nn.Linear(width, 16), nn.Linear(16, 4)
        self.down.weight.data *= 1e6
        self.eval()

    def forward(self, x):
        x = x + self.down(self.up(x).relu())
        return self.head(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def lower(model, *args, **options):
    return tdp.lower_precision(model, HALF, SAMPLES, *args, progress=False, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Stream(), tmp_path_factory.mktemp("plans") / "plan.json"
    tdp.explain(lower(model, 3e-3)).plan.save(path)
    return model, path


def edited(path, folder, change, encoding="utf-8"):
    data = json.loads(path.read_text(encoding="utf-8"))
    change(data)
    (folder / "edited.json").write_text(json.dumps(data, sort_keys=True), encoding=encoding)
    return folder / "edited.json"


@pytest.mark.parametrize("options", [{}, {"rescale": True}, {"lower_io": ["x"]}], ids=str)
def test_a_plan_gives_the_same_program_with_no_search(options, tmp_path, monkeypatch):
    model, paths = Stream(), (tmp_path / "first.json", tmp_path / "second.json")
    first = lower(model, 3e-3, **options)
    tdp.explain(first).plan.save(paths[0])
    monkeypatch.setattr(planning, "Search", pytest.fail)
    again = lower(model, plan=paths[0])
    assert str(again.graph) == str(first.graph)
    torch.testing.assert_close(again.state_dict, first.state_dict, rtol=0, atol=0)
    assert tdp.explain(again).lowering.scales == tdp.explain(first).lowering.scales
    tdp.explain(again).plan.save(paths[1])
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_a_plan_is_read_from_saved_files_too(saved, tmp_path):
    model, path = saved
    lowered = lower(model, plan=path)
    torch.export.save(lowered, tmp_path / "m.pt2")
    tdp.export(lowered, f=tmp_path / "m.onnx")
    for source in (torch.export.load(tmp_path / "m.pt2"), tmp_path / "m.onnx"):
        assert tdp.explain(source).plan.to_dict() == json.loads(path.read_bytes())


def test_after_fine_tuning_it_is_checked_again(saved):
    model, path = copy.deepcopy(saved[0]), saved[1]
    model.head.weight.data *= 1.01
    lowered = tdp.lower_precision(model, HALF, [torch.randn(5, 16)], plan=path)
    assert tdp.explain(lowered).kept_float32.keys() == {"down", ""}
    model.head.weight.data *= 1e7
    with pytest.raises(tdp.DtypeError, match=r"no longer holds.*module 'head'.*values reach"):
        lower(model, plan=path)


def test_drift_beyond_the_plans_tolerance_names_the_module(saved):
    model, path = copy.deepcopy(saved[0]), saved[1]
    model.up.weight.data[1::2] = model.up.weight[::2] * 1.002
    model.up.bias.data.zero_()
    model.down.weight.data[:, 1::2] = -model.down.weight[:, ::2]
    with pytest.raises(tdp.DtypeError, match=r"tolerance of 0.003\. Most of it .* module 'up'"):
        lower(model, plan=path)


@pytest.mark.parametrize("other", [lambda: Stream(32), lambda: nn.Linear(16, 4).eval()])
def test_another_models_plan_is_refused(saved, other):
    with pytest.raises(ValueError, match="made for another model"):
        lower(other(), plan=saved[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: plan.pop("float32"), "damaged.*has no 'float32'"),
        (lambda plan: plan.update(format="torch_dtype_passes.plan/2"), "this release reads"),
        (lambda plan: plan.update(scales=[{"exponent": "-5"}]), "'exponent' cannot be '-5'"),
        (lambda plan: plan["float32"].update(up=["linear#1"]), "'up' cannot be"),
        (lambda plan: plan["float32"].update(up={"linear#2": ""}), r"ops \['linear#1'\]"),
        (lambda plan: plan["float32"].update(haed={"*": ""}), r"modules \['head'\]"),
        (lambda plan: plan.update(dtype="bfloat16"), "is for bfloat16, not float16"),
        (lambda plan: plan.update(metric="recall"), "tolerance is in recall"),
    ],
)
def test_a_plan_that_does_not_fit_says_why(saved, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        lower(saved[0], plan=edited(saved[1], tmp_path, change))


@pytest.mark.parametrize("content", [b"", b'{"format": "torch_dt', b"[]", b"\x89PNG\xff"])
def test_a_damaged_file_is_refused(saved, tmp_path, content):
    (tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"plan\.json is damaged, or is no plan"):
        lower(saved[0], plan=tmp_path / "plan.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_that_was_edited_by_hand(saved, tmp_path, encoding):
    def change(plan):
        plan["float32"]["head"] = {"*": "reviewed: the logits are compared"}
        plan["note"] = plan.pop("scales")

    lowered = lower(saved[0], plan=edited(saved[1], tmp_path, change, encoding))
    assert tdp.explain(lowered).kept_float32["head"] == ["reviewed: the logits are compared"]
    assert lowered.state_dict["head.weight"].dtype == torch.float32


@pytest.mark.parametrize(("given", "dtype"), [({}, HALF), ({"lower_io": False}, torch.float32)])
def test_lower_io_overrides_a_plan(given, dtype):
    model = nn.Linear(16, 8).eval()
    again = lower(model, plan=tdp.explain(lower(model, lower_io=True)).plan, **given)
    assert again.example_inputs[0][0].dtype == dtype


JUNK = [None, True, -1, 0, 1e999, float("nan"), 10**400, "", "x", [], [1], [[]], {}, {"x": 1}]
NAMES = ["input#1", "output#1", "*", "MatMul#1", "Add#1", "Tanh#1", "Norm#1", "linear#1"]


def junk_in(plan):
    yield from ({key: junk} for key in plan for junk in JUNK)
    yield from ({"scales": [{"exponent": junk, "ops": {"block": ["Add#1"]}}]} for junk in JUNK)
    yield from ({"scales": [{"exponent": -4, "ops": junk}]} for junk in JUNK)


def other_ops():
    """Each of some names in each list of ops."""
    for module, name in itertools.product(["", "block", "head", "0"], NAMES):
        ops = {module: [name]}
        yield from ({"half_weights": ops}, {"compensated_sums": ops})
        yield from (
            {"float32": {module: {name: "why"}}},
            {"scales": [{"exponent": 60, "ops": ops}]},
        )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_file", [True, False])
def test_an_edited_plan_is_applied_or_refused(is_file, tmp_path):
    folder = Path(write_plan.__file__).parent
    plan = json.loads((folder / f"{'planned' if is_file else 'module'}.plan.json").read_text())
    program = torch.export.export(write_plan.loud_module(), (write_plan.ROWS,))
    model = folder / "unplanned.onnx" if is_file else program
    outcomes = set()
    for edit in (*other_ops(), *(junk_in(plan) if is_file else ())):  # One reader serves both.
        (path := tmp_path / "plan.json").write_text(json.dumps(plan | edit))
        try:
            lowered = tdp.lower_precision(model, HALF, [write_plan.ROWS], plan=path)
            outcomes.add(tdp.explain(lowered).lowering.was_run)
        except (InputError, tdp.DtypeError):
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


class InPlace(Stream):
    """Its ops have other ids once they are functional."""

    def forward(self, x):
        x = x.clone()
        x += self.down(self.up(x).relu_())
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.head(((x + 300).add_(-300)).tanh())


def dtypes_of(program):
    nodes = (node for node in program.model.graph if node.op_type not in ("Cast", "Constant"))
    return sorted((node.op_type, node.outputs[0].dtype.name) for node in nodes)


@pytest.mark.parametrize("rescale", [False, True])
@pytest.mark.parametrize("kind", [Stream, InPlace])
def test_a_programs_plan_applies_to_its_export(kind, rescale, tmp_path, monkeypatch):
    model, path = kind(), tmp_path / "plan.json"
    lowered = lower(model, 3e-3, rescale=rescale, keep_float32=tdp.Opmath(modules=["up"]))
    tdp.explain(lowered).plan.save(path)
    tdp.export(model, (SAMPLES[0],), tmp_path / "m.onnx")
    monkeypatch.setattr(planning, "Search", pytest.fail)
    file = lower(tmp_path / "m.onnx", plan=path)
    assert dtypes_of(file) == dtypes_of(tdp.export(lowered))
    assert tdp.explain(file).kept_float32["up"] == ["keep_float32 selects it"]
    assert len(tdp.explain(file).lowering.scales) == rescale
    assert tdp.verify(model, file, SAMPLES[0]).ok


def test_in_an_export_the_plan_keeps_an_attentions_mask_safe():
    class Attention(nn.Linear):
        def forward(self, x, mask):
            q = super().forward(x)[None, None]
            return nn.functional.scaled_dot_product_attention(q, q, q, mask)

    model, x, mask = Attention(8, 8).eval(), torch.randn(4, 8), torch.zeros(4, 4)
    plan = tdp.explain(tdp.lower_precision(model, HALF, [(x, mask)])).plan
    file = tdp.lower_precision(tdp.export(model, (x, mask)), HALF, [(x, mask)], plan=plan)
    padded = x, mask - 1e9 * torch.eye(4)[0, :, None]
    assert strict_error(file.model, padded, model(*padded)) < 1e-2


def test_a_plan_does_not_apply_to_another_programs_export(saved):
    with pytest.raises(ValueError, match="made for another model"):
        lower(tdp.export(InPlace(), (SAMPLES[0],)), plan=saved[1])

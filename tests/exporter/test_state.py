"""What a call writes to is an input, and an output `<name>.next`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check_drop_in, check_export, exported, module_of
from torch import nn

import torch_dtype_passes as tdp


def interface(program):
    graph = program.model.graph
    return [[value.name for value in values] for values in (graph.inputs, graph.outputs)]


def in_place(self, x):
    self.level.mul_(0.5).add_(self.a(x))
    self.calls += 1
    return self.level * 2


def assigned(self, x):
    self.level = self.level * 0.5 + self.a(x)
    return self.level


def delayed(self, x):
    """The output reads one buffer, whose next value reads the other."""
    result = self.level * x
    self.level.copy_(self.calls)
    self.calls.add_(self.a(x).sum())
    return result


def filter_of(forward):
    members = {"a": nn.Linear(4, 4), "level": torch.ones(4), "calls": torch.zeros(())}
    return module_of(forward, **members).requires_grad_(False)


@pytest.mark.parametrize(
    ("forward", "state"),
    [(in_place, ["level"]), (assigned, ["level"]), (delayed, ["level", "calls"])],
)
def test_a_buffer_that_an_output_reads_is_carried(forward, state):
    model = filter_of(forward)
    program = tdp.export(model, (torch.randn(4),), output_names=["y"])
    assert interface(program) == [["x", *state], ["y", *(f"{name}.next" for name in state)]]
    carried = [model.get_buffer(name).clone() for name in state]
    for x in torch.randn(4, 4):
        got, *carried = program(x, *carried)
        assert_same((got, carried), (model(x), [model.get_buffer(name) for name in state]))


def test_a_buffer_whose_old_value_shows_nowhere_changes_nothing():
    def forward(self, x):
        self.level.copy_(x)
        return self.norm(x + self.level)

    model = module_of(forward, level=torch.zeros(5, 4), norm=nn.BatchNorm1d(4)).train()
    with pytest.warns(UserWarning, match="training mode"):
        program = tdp.export(model, (x := torch.randn(5, 4),))
    assert list(map(len, interface(program))) == [1, 1]
    assert_same(program(x), model(x))


def cached(self, x, cache, position):
    cache.index_copy_(0, position, self.a(x))
    return cache.sum(0)


def test_an_argument_that_is_written_has_the_name_that_the_user_gave():
    model = module_of(cached, a=nn.Linear(8, 8))
    args = torch.randn(1, 8), torch.randn(4, 8), torch.tensor([2])
    shapes = None, {0: "length"}, None
    program = tdp.export(model, args, input_names=["x", "kv"], dynamic_shapes=shapes)
    assert interface(program)[1][1:] == ["kv.next"]
    assert program.model.graph.outputs[1].shape[0].value == "length"
    assert tdp.verify(model, program, args).ok
    with torch.no_grad():
        assert_same(program(*args), (model(*args), args[1]))


@pytest.mark.parametrize("form", ["module", "program", "functional"])
def test_verify_checks_the_next_values(form):
    def wrong(self, x):
        result = in_place(self, x)
        self.level.neg_()
        return result

    model, x = filter_of(in_place), torch.randn(4)
    other = filter_of(wrong)
    other.load_state_dict(model.state_dict())
    reference = model if form == "module" else exported(model, x)
    reference = reference.run_decompositions({}) if form == "functional" else reference
    assert tdp.verify(reference, tdp.export(model, (x,)), (x,)).ok
    verdict = tdp.verify(reference, tdp.export(other, (x,)), (x,))
    assert [output.name for output in verdict.outputs if not output.ok] == ["level.next"]
    assert model.level.tolist() == [1] * 4


@pytest.mark.parametrize("forward", [in_place, assigned, delayed])
def test_substitute_writes_a_buffer_back(forward):
    model, steps = filter_of(forward), torch.randn(4, 4)
    eager, program = copy.deepcopy(model), tdp.export(model, (steps[0],))
    with tdp.substitute(model, program):
        assert_same([model(x).clone() for x in steps], [eager(x).clone() for x in steps])
    assert_same(model.level, eager.level)


@torch.no_grad()
def test_a_lowered_graph_writes_an_argument_back():
    model = module_of(cached, a=nn.Linear(8, 8))

    def loop():
        cache = torch.zeros(4, 8)
        return [model(torch.ones(1, 8), cache, torch.tensor([i])) for i in range(4)][-1], cache

    with tdp.record_samples(model) as samples:
        want = loop()
    program = tdp.export(tdp.lower_precision(model, torch.float16, samples))
    assert tdp.verify(model, program, samples=samples).ok
    with tdp.substitute(model, program):
        torch.testing.assert_close(loop(), want, rtol=1e-2, atol=1e-2)


def test_lowering_holds_a_buffer_to_the_tolerance():
    model, samples = filter_of(in_place), list(torch.randn(3, 4))
    program = tdp.export(tdp.lower_precision(model, torch.float16, samples))
    assert interface(program)[0] == ["x", "level"]
    assert tdp.verify(model, program, samples=samples).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "norm",
    [
        lambda x, mean, variance: F.instance_norm(x, mean, variance, momentum=0.3),
        lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True, momentum=0.3),
    ],
)
def test_running_statistics_are_written_though_no_schema_says_so(norm, dtype):
    def function(x):
        mean, variance = x.new_zeros(3), x.new_ones(3)
        return norm(x, mean, variance), mean + 0, variance + 0

    x = torch.randn(2, 3, 5).to(dtype) + 4
    check_export(function, x)
    check_drop_in(function, x, opmath=True)


def test_promote_types_keeps_a_norms_update():
    model, x = nn.BatchNorm1d(3).half(), torch.randn(8, 3).half() + 2
    promoted = tdp.promote_types(
        torch.export.export(copy.deepcopy(model), (x,)), opmath=True
    ).module()
    assert_same(promoted(x), model(x))
    assert_same(dict(promoted.named_buffers()), dict(model.named_buffers()))


def grown(self, x):
    self.level = torch.cat([self.level, x])
    return self.level.sum()


def swapped(self, x):
    self.level.data = self.level + x
    return self.level * 2


@pytest.mark.parametrize("forward", [grown, swapped])
def test_an_update_that_torch_cannot_record_is_refused(forward):
    with pytest.raises(tdp.DtypeError, match=r"replaces its buffer 'level'.*copy_"):
        tdp.export(filter_of(forward), (torch.randn(4),))


@pytest.mark.parametrize("is_nested", [False, True])
def test_buffers_that_trade_places(is_nested):
    def forward(self, x):
        old, self.a, self.b = self.a, self.b, self.a + x
        return old

    model = module_of(forward, a=torch.ones(4), b=torch.zeros(4))
    model = nn.Sequential(model).eval() if is_nested else model
    program, carried = tdp.export(model, (torch.ones(4),)), list(model.buffers())
    for x in torch.randn(4, 4):
        got, *carried = program(x, *carried)
        assert_same((got, carried), (model(x), list(model.buffers())))

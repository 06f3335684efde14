import pytest
import torch
from helpers import KEY, assert_same, aten, exported, half, ints, randn
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.infra.pass_base import PassBase
from torch.fx.passes.infra.pass_manager import PassManager

import torch_dtype_passes as tdp


def reasons(module):
    graphs = [m.graph for m in module.modules() if isinstance(m, fx.GraphModule)]
    labels = (node.meta.get("custom", {}).get(KEY) for graph in graphs for node in graph.nodes)
    return [label for label in labels if label]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).half()
        self.unused = nn.Parameter(torch.ones(1))
        self.register_buffer("total", torch.zeros(3).half())
        self.register_buffer("offset", torch.ones(3), persistent=False)

    def forward(self, x, *, counts):
        self.total.add_(counts)
        return {"y": self.inner(x) + counts, "z": self.total + self.offset}


def test_an_exported_module_keeps_its_call_and_state_and_is_left_untouched():
    model, x, counts = Block(), randn(3), ints(1, 2, 3)
    module = torch.export.export(model, (x,), {"counts": counts}).module()
    code = module.code
    promoted, modified = tdp.PromoteTypes(tdp.Opmath(modules=["inner.1"]))(module)
    assert modified
    assert set(reasons(promoted)) == {"promotion", "opmath"}
    assert (module.code, reasons(module)) == (code, [])
    assert promoted.state_dict().keys() == module.state_dict().keys()
    assert promoted.get_parameter("inner.0.weight") is module.get_parameter("inner.0.weight")
    twin = Block()
    twin.load_state_dict(model.state_dict())
    for _ in range(2):
        assert_same(promoted(x, counts=counts), twin(x, counts=counts))


def mixed(x, n):
    return (x + n) / 1e5, (x * x).var(), torch.cond(n.sum() > 0, torch.mul, torch.add, (x, n))


ARGS = half(20, 30), ints(1000, 2000)


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_a_make_fx_graph(mode, pre_dispatch):
    def function(x, n):
        return (x + n) / 1e5 * torch.tensor(2.0), x.softmax(0) > n

    module = make_fx(function, tracing_mode=mode, pre_dispatch=pre_dispatch)(*ARGS)
    promoted = tdp.PromoteTypes()(module).graph_module
    assert set(reasons(promoted)) == {"promotion", "safety"}
    assert_same(promoted(*ARGS), function(*ARGS))


def test_it_casts_as_promote_types_does_in_subgraphs_too():
    program = exported(mixed, *ARGS)
    promoted = tdp.PromoteTypes()(program.module()).graph_module
    assert reasons(promoted) == reasons(tdp.promote_types(program).graph_module)
    assert_same(promoted(*ARGS), mixed(*ARGS))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("through_aot", [False, True])
def test_as_a_compile_backend(through_aot, dynamic):
    linear, seen = nn.Linear(2, 2), []

    def function(x, n):
        with torch.autocast("cpu", dtype=torch.float16):
            y = linear(x)
        return (y + n).div_(1e5) * x.shape[0], x.mul(n).sum()

    def backend(module, _):
        seen.append(tdp.PromoteTypes()(module).graph_module)
        return seen[-1]

    torch.compiler.reset()
    chosen = aot_autograd(fw_compiler=backend) if through_aot else backend
    with torch.no_grad():
        got = torch.compile(function, backend=chosen, dynamic=dynamic, fullgraph=True)(*ARGS)
    assert_same(got, function(*ARGS))
    assert {"promotion", "safety"} <= set(reasons(seen[0]))


def test_in_a_pass_manager_it_reaches_a_fixed_point():
    calls = []

    class Counting(tdp.PromoteTypes):
        def call(self, module):
            calls.append(super().call(module))
            return calls[-1]

    assert issubclass(tdp.PromoteTypes, PassBase)
    manager = PassManager([Counting(opmath=True)], steps=5, run_checks_after_each_pass=True)
    result = manager(exported(mixed, *ARGS).module())
    assert result.modified
    assert [call.modified for call in calls] == [True, False]
    assert_same(result.graph_module(*ARGS), mixed(*ARGS))


def test_it_holds_no_workaround_for_the_stock_exporter():
    def function(x, y, z):
        return x.sum(), y + 1e-9, y.clone().copy_(y[0]), z * torch.scalar_tensor(0.1, dtype=z.dtype)

    module = exported(function, randn(2), torch.ones(2), torch.ones(2).double()).module()
    assert tdp.PromoteTypes()(module) == (module, False)


def test_rules_and_decompositions_are_passed_on():
    module = exported(torch.tanh, randn(2)).module()
    widening = tdp.PromoteTypes(rules={aten.tanh: tdp.Rule("self", hazard="step")})
    assert reasons(widening(module).graph_module) == ["safety"] * 2
    replaced = tdp.PromoteTypes(decompositions={aten.tanh: lambda x: x.sinh() / x.cosh()})(module)
    assert "sinh" in replaced.graph_module.code


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="opmath="):
        tdp.PromoteTypes("yes")
    with pytest.raises(TypeError, match=r"GraphModule, not ExportedProgram.*module\(\)"):
        tdp.PromoteTypes()(exported(torch.neg, randn(2)))
    with pytest.raises(tdp.DtypeError, match=r"no recorded values.*make_fx"):
        tdp.PromoteTypes()(fx.symbolic_trace(nn.Linear(2, 2)))

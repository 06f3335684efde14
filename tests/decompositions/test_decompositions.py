import inspect

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    DYNAMIC,
    HALVES,
    assert_right,
    assert_same,
    aten,
    casts,
    check_export,
    exported,
    fx_casts,
    op_types,
    randn,
)

import torch_dtype_passes as tdp
from torch_dtype_passes.decompositions.registry import decompositions_with
from torch_dtype_passes.rules.table import RULES


def losses(x, y):
    p, t = x.sigmoid(), y.sigmoid()
    return (
        *(
            loss(x, y)
            for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss)
        ),
        F.huber_loss(x, y, "sum", delta=0.3),
        F.smooth_l1_loss(x, y, reduction="none", beta=0.3),
        F.margin_ranking_loss(x, y, x.sign(), 0.3),
        F.poisson_nll_loss(x, t * 3, full=True),
        F.binary_cross_entropy(p, t, weight=t),
        F.binary_cross_entropy_with_logits(x, t, pos_weight=t[0]),
    )


def activations(x, y):
    plain = (
        F.logsigmoid,
        F.softshrink,
        F.hardshrink,
        F.hardtanh,
        F.softplus,
        F.mish,
        F.selu,
        F.hardswish,
        F.hardsigmoid,
    )
    return *(f(x) for f in plain), F.threshold(x, 0.3, 0.1), F.leaky_relu(x, 0.1), F.elu(x, 0.3)


def elementwise(x, y):
    small = x * 1e-3
    return (
        small.log1p(),
        small.expm1(),
        torch.logaddexp(x * 20, y),
        torch.logaddexp2(x, y),
        torch.lerp(x, y, 0.3),
        torch.lerp(x, y, y.sigmoid()),
        torch.addcmul(x, x, y),
        torch.add(x, y, alpha=0.3),
        torch.hypot(x * 300, y),
        torch.atan2(x, y),
        x % y,
        x.nan_to_num(),
    )


def statistics(x, y):
    wide = x * 100 + 1000
    return (
        *torch.var_mean(wide, 1),
        *torch.std_mean(x * 300),
        x.var(0, unbiased=False, keepdim=True),
        (x * 100).norm(3),
        torch.linalg.vector_norm(x, 0.5, 1),
        torch.dist(x, y),
        F.pairwise_distance(x * 30, y, 5),
        F.rms_norm(x * 300, (8,), y[0]),
        F.normalize(x * 300),
    )


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64])
@pytest.mark.parametrize("family", [losses, activations, elementwise, statistics])
def test_a_family_matches_eager_without_upcasts(family, dtype):
    program = check_export(family, randn(4, 8, dtype=dtype), randn(4, 8, dtype=dtype))
    allowed = {"target", "safety"} if family is statistics else {"target"}
    assert set(casts(program)) <= allowed


@pytest.mark.parametrize("opmath", [False, True])
@pytest.mark.parametrize("family", [losses, activations, statistics])
def test_the_table_works_alone(family, opmath):
    args = randn(4, 8), randn(4, 8)
    decomposed = exported(family, *args).run_decompositions(tdp.decomposition_table(opmath))
    assert_same(decomposed.module()(*args), family(*args))
    expected = {"opmath"} if opmath else {"safety"} if family is statistics else set()
    assert {reason for reason, *_ in fx_casts(decomposed)} == expected


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_table_rounds_as_promote_types_does(dynamic):
    def function(a, b):
        return a.div(b, rounding_mode="trunc"), a // b, torch.hstack([a, b]), a.std()

    args = randn(4096, scale=9), randn(4096)
    model = torch.nn.Module()
    model.forward = function
    program = exported(model, *args, dynamic_shapes=[{0: DYNAMIC}] * 2 if dynamic else None)
    decomposed = program.run_decompositions(tdp.decomposition_table())
    graph = tdp.legalize(torch.onnx.export(decomposed, verbose=False), CPU)
    assert_right(graph, function(*args), args)
    assert torch.equal(graph(*args)[0], function(*args)[0])
    assert {c[0] for c in fx_casts(decomposed)} == {
        c[0] for c in fx_casts(tdp.promote_types(program))
    }


def test_a_function_of_the_table_takes_real_tensors():
    x, y, table = randn(4), torch.randn(4), tdp.decomposition_table()
    assert_same(table[aten.mse_loss.default](x, y), F.mse_loss(x, y))
    assert table[aten.add.Tensor](x, y) is NotImplemented


def test_the_table_promotes_and_selects_by_module():
    model = torch.nn.ModuleDict({"first": torch.nn.MSELoss(), "second": torch.nn.MSELoss()})
    model.forward = lambda x, y: (
        model.first(x, x.flip(0)),
        model.second(x, x.flip(0)),
        F.l1_loss(x, y),
    )
    args = randn(4), torch.randn(4)
    decomposed = exported(model, *args).run_decompositions(
        tdp.decomposition_table(tdp.Opmath(modules=["second"]))
    )
    assert {(c.module, c.reason) for c in tdp.explain(decomposed)} == {
        ("second", "opmath"),
        ("", "promotion"),
    }
    assert_same(decomposed.module()(*args), model(*args))


def test_ops_with_an_onnx_counterpart_stay_whole():
    table = tdp.decomposition_table()
    whole = {
        aten.layer_norm.default,
        aten.gelu.default,
        aten.softmax.int,
        aten.scaled_dot_product_attention.default,
    }
    assert whole.isdisjoint(table)
    program = check_export(lambda x: F.gelu(F.layer_norm(x, (8,))).softmax(-1), randn(2, 8))
    assert op_types(program) == ["LayerNormalization", "Gelu", "Softmax"]


def test_every_decomposition_has_a_rule_and_takes_its_ops_arguments():
    for op, entries in decompositions_with(opset=18).items():
        assert op in RULES or all(entry.dtypes is None for entry in entries)
        arguments = op._schema.arguments
        for entry in entries:
            positional = [None for a in arguments if not a.kwarg_only]
            inspect.signature(entry.function).bind(
                *positional, **{a.name: None for a in arguments if a.kwarg_only}
            )

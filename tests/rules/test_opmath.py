import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same,
    aten,
    casts,
    check_drop_in,
    check_export,
    exported,
    fx_casts,
    half,
    operand_dtypes,
    randn,
)
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes import Opmath

STAY_IN_HALF = {
    "attention": lambda x, y: F.scaled_dot_product_attention(x, y, y, attn_mask=x[0, 0]),
    "tanh": lambda x, y: x.tanh(),
    "comparisons": lambda x, y: (x > y, x == 0.1, x <= 2),
    "abs": lambda x, y: x.abs(),
    "sum": lambda x, y: (x.abs().sum(), x.abs().sum(1)),
    "amax": lambda x, y: x.amax(1),
    "isinf": lambda x, y: x.isinf(),
    "mse_loss": F.mse_loss,
}


@pytest.mark.parametrize("name", STAY_IN_HALF)
def test_with_opmath_off_there_is_no_cast(name):
    assert casts(check_export(STAY_IN_HALF[name], randn(1, 2, 4, 4), randn(1, 2, 4, 4))) == []


def test_there_is_no_cast_without_the_optimizer_either():
    program = check_export(
        lambda x: (x * 2).clamp(0, 1).masked_fill(x > 0.1, 3), randn(4), optimize=False
    )
    assert casts(program) == []


def test_legalize_removes_the_upcasts_of_the_stock_pass():
    assert (
        casts(
            check_drop_in(
                lambda x, y: (x > y, x == 0.1, x.abs().sum(), x.amax(0)), randn(4), randn(4)
            )
        )
        == []
    )


def test_with_opmath_on_each_op_computes_in_float32_and_rounds():
    program = check_export(lambda x, y: (x * y).tanh() @ y, randn(4, 4), randn(4, 4), opmath=True)
    assert set(casts(program)) == {"opmath"}
    assert [operand_dtypes(program, op) for op in ("Mul", "Tanh", "MatMul")] == [{"FLOAT"}] * 3
    check_export(lambda x: x * x / x, half(300.0), opmath=True, target="onnx")  # inf, as in eager.


class MyNorm(nn.LayerNorm):
    pass


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = MyNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(self.norm(x)).softmax(-1)


def two_blocks():
    model = nn.Sequential()
    model.layers = nn.Sequential(Block(), Block())
    return model.half()


@pytest.mark.parametrize(
    ("opmath", "modules"),
    [
        (Opmath(modules=["layers.*.norm"]), {"layers.0.norm", "layers.1.norm"}),
        (Opmath(modules=[nn.LayerNorm]), {"layers.0.norm", "layers.1.norm"}),
        (Opmath(modules="layers.1"), {"layers.1", "layers.1.norm", "layers.1.linear"}),
        (Opmath(ops=[aten.softmax]), {"layers.0", "layers.1"}),
        (
            Opmath(ops=[aten.softmax.int], modules=["layers.0.norm"]),
            {"layers.0", "layers.1", "layers.0.norm"},
        ),
        (Opmath(), set()),
    ],
)
@pytest.mark.parametrize("decomposed", [False, True])
def test_selectors(opmath, modules, decomposed):
    model, x = two_blocks(), randn(2, 4)
    program = exported(model, x)
    promoted = tdp.promote_types(program.run_decompositions() if decomposed else program, opmath)
    assert set(tdp.explain(promoted).by_module) == modules
    assert_same(promoted.module()(x), model(x))


@pytest.mark.parametrize(
    "opmath", [Opmath(modules=["nowhere"]), Opmath(ops=[aten.cos]), Opmath(modules=[nn.GELU])]
)
def test_a_selector_that_matches_nothing_warns(opmath):
    with pytest.warns(UserWarning, match="matches nothing") as caught:
        tdp.promote_types(exported(two_blocks(), randn(2, 4)), opmath)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "options",
    [{"ops": ["tanh"]}, {"ops": [torch.tanh]}, {"modules": [nn.GELU()]}, {"safety": "no"}],
)
def test_a_bad_selector_is_refused(options):
    with pytest.raises(TypeError, match="Opmath"):
        Opmath(**options)


def test_a_bad_toggle_is_refused():
    with pytest.raises(TypeError, match="False, True or an Opmath"):
        tdp.promote_types(exported(torch.tanh, randn(2)), "yes")


def test_without_safety_nothing_is_upcast():
    program = exported(lambda x: (x / 1e5, x // 3, x.var(), x.norm(3)), randn(4))
    assert {reason for reason, *_ in fx_casts(tdp.promote_types(program))} == {"safety"}
    assert casts(tdp.export(program, opmath=Opmath(safety=False))) == []


def test_opmath_does_not_lose_a_running_statistics_update():
    x = randn(8, 3) + 5
    model, twin = nn.BatchNorm1d(3).half(), nn.BatchNorm1d(3).half()
    runnable = tdp.promote_types(torch.export.export(model, (x,)), True).module()
    assert_same(runnable(x), twin(x))
    assert_same(runnable.running_mean, twin.running_mean)


def test_each_operand_of_a_long_stack_is_replaced():
    def function(x):
        parts = [(x + step).sin() for step in range(70)]
        return torch.stack([*parts, parts[3], x]), parts[5]

    x = randn(3)
    promoted = tdp.promote_types(exported(function, x), True)
    promoted.graph.lint()
    (stack,) = promoted.graph.find_nodes(op="call_function", target=aten.stack.default)
    assert set(stack.all_input_nodes) == set(stack.args[0])
    assert all(stack in operand.users for operand in stack.args[0])
    assert_same(promoted.module()(x), function(x))

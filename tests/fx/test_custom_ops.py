import pytest
import torch
from helpers import assert_same, casts, check_export, exported, fx_casts, ints, op_types, randn
from onnxscript import opset18

import torch_dtype_passes as tdp


@torch.library.custom_op("tests::blend", mutates_args=())
def blend(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a * 2 + b


blend.register_fake(lambda a, b: a * 2 + b)
BLEND = torch.ops.tests.blend.default
ARGS = (randn(3), ints(1, 2, 3))
RULES = {BLEND: tdp.Rule(("a", "b"))}


def test_an_op_without_a_rule_passes_through():
    program = exported(blend, *ARGS)
    assert str(tdp.promote_types(program, True).graph) == str(program.graph)


def test_a_rule_applies_to_one_call_only():
    program = exported(blend, *ARGS)
    assert fx_casts(tdp.promote_types(program, rules=RULES)) == [("promotion", "int64", "float16")]
    assert fx_casts(tdp.promote_types(program)) == []


def test_a_rule_with_a_translation():
    table = {BLEND: lambda a, b: opset18.Sum(a, a, b)}
    program = check_export(blend, *ARGS, rules=RULES, custom_translation_table=table, opmath=True)
    assert "Sum" in op_types(program)
    assert set(casts(program)) == {"promotion", "opmath"}


def test_a_decomposition_is_promoted_in_turn():
    decompositions = {BLEND: lambda a, b: torch.add(b, a, alpha=2)}
    assert casts(check_export(blend, *ARGS, decompositions=decompositions)) == ["promotion"]
    table = tdp.decomposition_table(decompositions=decompositions)
    assert_same(exported(blend, *ARGS).run_decompositions(table).module()(*ARGS), blend(*ARGS))


def test_a_decomposition_may_decline_or_call_its_own_op():
    program = exported(blend, *ARGS)
    for function in (lambda a, b: NotImplemented, lambda a, b: blend(a, b.half())):
        promoted = tdp.promote_types(program, decompositions={BLEND: function})
        assert len(promoted.graph.find_nodes(op="call_function", target=BLEND)) == 1


def test_a_users_translation_wins_over_our_decomposition():
    table = {torch.ops.aten.log1p.default: lambda x: opset18.Log(opset18.Add(x, 1.0))}
    assert op_types(check_export(torch.log1p, torch.ones(2), custom_translation_table=table)) == [
        "Add",
        "Log",
    ]


def test_mistakes_are_named():
    program = exported(blend, *ARGS)
    with pytest.raises(ValueError, match=r"names \['x'\].*\['a', 'b'\]"):
        tdp.promote_types(program, rules={BLEND: tdp.Rule(("x",))})
    with pytest.raises(TypeError, match="rules="):
        tdp.promote_types(program, rules={"blend": RULES[BLEND]})
    with pytest.raises(tdp.DtypeError, match=r"returns torch\.float32"):
        tdp.promote_types(program, decompositions={BLEND: lambda a, b: a.float() + b})

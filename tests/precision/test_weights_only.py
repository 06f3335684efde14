"""``weights_only=True``: half weights, and float32 arithmetic."""

import pytest
import torch
from helpers import relative_error
from torch import nn

import torch_dtype_passes as tdp


def model_and_input():
    layers = nn.Embedding(50, 64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)
    return nn.Sequential(*layers).eval(), torch.randint(50, (4, 8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_a_file", [False, True])
def test_the_weights_are_half_and_no_op_is(dtype, is_a_file):
    model, x = model_and_input()
    given = tdp.export(model, (x,)) if is_a_file else model
    lowered = tdp.lower_precision(given, dtype, [x], weights_only=True)
    program = lowered if is_a_file else tdp.export(lowered)
    computing = (node for node in program.model.graph if node.op_type not in ("Cast", "Transpose"))
    assert {node.outputs[0].dtype.name for node in computing} == {"FLOAT"}
    report = tdp.explain(program)
    assert relative_error(program(x)[0], model(x)) == pytest.approx(report.lowering.error, rel=0.01)
    assert report.lowering.weight_share > 0.98
    assert report.lowering.loaded_weight_bytes == sum(w.nbytes for w in model.parameters())
    assert f"and {report.lowering.loaded_weight_bytes:,} once loaded" in str(report)
    again = tdp.lower_precision(given, dtype, [x], plan=report.plan)
    assert tdp.explain(again).lowering.weight_bytes == report.lowering.weight_bytes


def test_the_tolerance_and_the_range_keep_some_weights_in_float32():
    model, x = model_and_input()
    tight = tdp.explain(tdp.lower_precision(model, torch.float16, [x], 3e-4, weights_only=True))
    assert tight.lowering.error <= 3e-4 and 0 < tight.lowering.weight_share < 0.9
    model[3].weight.data *= 1e7
    lowered = tdp.lower_precision(model, torch.float16, [x], weights_only=True)
    assert lowered.state_dict["3.weight"].dtype == torch.float32
    assert lowered.state_dict["1.weight"].dtype == torch.float16


def test_options_for_half_ops_are_refused():
    model, x = model_and_input()
    with pytest.raises(ValueError, match="every op in float32, so lower_io="):
        tdp.lower_precision(model, torch.float16, [x], weights_only=True, lower_io=True)

"""Small real architectures in every half mode."""

import onnx
import pytest
import torch
from helpers import CPU, REASONS, casts

import torch_dtype_passes as tdp
from benchmarks import models
from benchmarks.measures import relative_error, strict_error


@pytest.mark.parametrize("mode", models.HALF_MODES)
@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in models.TINY), ("tiny-llama", True)]
)
@torch.no_grad()
@pytest.mark.sweep
def test_a_model_is_valid_loads_and_verifies(name, dynamic, mode):
    exact, exact_args, _ = models.build(name, "fp32", layers=1)
    model, args, options = models.build(name, mode, dynamic, layers=1)
    portable = tdp.export(model, args, **options)
    onnx.checker.check_model(portable.model_proto, full_check=True)
    program = tdp.legalize(portable, CPU)
    assert set(casts(program)) <= REASONS - {"opmath"}

    if dynamic:
        args = exact_args = tuple(arg[:1, :11] for arg in args)
    reference, eager, (output,) = exact(*exact_args), model(*args), program(*args)
    assert output.dtype == eager.dtype
    limit = 2.5 * relative_error(eager, reference)
    assert relative_error(output, reference) <= limit
    assert strict_error(program.model, args, reference) <= limit
    assert tdp.verify(model, program, args).ok

import pytest
import torch
from torch import nn

import torch_dtype_passes as tdp
from benchmarks.measures import strict_error


class Tied(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.table, self.layer = dtype, nn.Embedding(300, 128), nn.Linear(128, 128)

    def forward(self, ids):
        with torch.autocast("cpu", self.dtype):
            return nn.functional.linear(self.layer(self.table(ids)), self.table.weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_weight_that_autocast_reads_only_in_half_is_stored_in_half(dtype):
    model, ids = Tied(dtype).eval(), torch.arange(6).view(2, 3)
    program = tdp.export(model, (ids,))
    weights = [value.const_value for value in program.model.graph.initializers.values()]
    assert {t.size: t.dtype.itemsize for t in weights if t.size > 9} == {
        300 * 128: 4,
        128**2: 2,
        128: 2,
    }
    assert strict_error(program.model, (ids,), model(ids)) < 2 * torch.finfo(dtype).eps
    assert tdp.verify(model, program, (ids,)).ok
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}

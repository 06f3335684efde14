import pytest
import torch
from helpers import relative_error

import torch_dtype_passes as tdp

SAMPLES = [torch.randn(n, 4) for n in (5, 1, 3)]


class WithShortcut(torch.nn.Linear):
    def __init__(self, factor):
        super().__init__(4, 4)
        self.factor = factor

    def forward(self, x):
        y = super().forward(x)
        return y * self.factor if x.shape[0] == 1 else y.softmax(0) * y


def test_a_shortcut_for_one_row_does_not_refuse_that_sample():
    model = WithShortcut(1).eval()
    program = tdp.export(tdp.lower_precision(model, torch.float16, SAMPLES))
    assert relative_error(program(SAMPLES[1])[0], model(SAMPLES[1])) < 3e-3


def test_another_result_for_one_row_does():
    with pytest.raises(ValueError, match=r"assumed when the model was captured.*Leave that sample"):
        tdp.lower_precision(WithShortcut(2).eval(), torch.float16, SAMPLES)

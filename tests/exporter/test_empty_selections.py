"""What a filter leaves can be nothing, as when a detector finds no object."""

import pytest
import torch
import torch.nn.functional as F
from helpers import OLDEST_TORCH, Function, check_calls, check_export, op_types, randn

import torch_dtype_passes as tdp

USES = {
    "means": lambda x: (x.mean(), x.mean(0), x.mean(1), x.var(0), F.mse_loss(x, x * 2)),
    "cross entropy": lambda x: F.cross_entropy(x, x.argmax(1)),
    "nll loss": lambda x: F.nll_loss(x, x.argmax(1)),
    "medians": lambda x: (x.median(), x.nanmedian()),
    "histograms": lambda x: (x.float().histc(3), x.float().histc(3, -1, 1)),
    "positions": lambda x: (torch.nonzero_static(x > 0, size=3), F.pdist(x.float())),
    "group norm": lambda x: F.group_norm(x.view(-1, 2, 4), 1, x.new_full((2,), 3)),
}
BEYOND_THE_OLDEST = {"cross entropy", "histograms", "positions"}
UNTRACED = pytest.mark.xfail(
    OLDEST_TORCH, reason="torch 2.9 cannot trace these at a size from data."
)


@pytest.mark.parametrize(
    "use", [pytest.param(use, marks=[UNTRACED] * (use in BEYOND_THE_OLDEST)) for use in USES]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_nothing_left_gives_eagers_answer(use, dtype):
    x = randn(6, 8, dtype=dtype)
    calls = [(x, torch.arange(6) < count) for count in (4, 2, 0)]
    check_calls(lambda x, mask: USES[use](x[mask]), *calls)


def test_a_histogram_of_nothing():
    check_export(lambda x: x.histc(2), torch.zeros(5, 0))


def test_only_a_mean_over_what_a_filter_left_is_guarded():
    x, mask = randn(6, 8), torch.arange(6) < 4
    assert "Where" not in op_types(check_export(lambda x, mask: x[mask].mean(1), x, mask))
    assert op_types(check_calls(lambda x: x.mean(0), x, x[:3])) == ["ReduceMean"]

    model = Function(lambda x, mask: x[mask].mean(0))
    assert tdp.verify(model, tdp.export(model, (x, mask)), (x, mask)).ok


def test_windows_of_no_images():
    check_calls(lambda x: F.unfold(x, 2, 2, (1, 2), (1, 3)), randn(0, 2, 5, 5), randn(0, 2, 8, 11))

"""Adaptive pooling, sampling a volume, and the projected LSTM."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import HALVES, OLDEST_TORCH, aten, check_calls, check_export, op_types, randn
from torch import nn


@pytest.mark.parametrize(
    ("dtype", "shapes"),
    [
        *((d, [(5, 7, 8)]) for d in (*HALVES, torch.float64)),
        (torch.float32, [(5, 7, 8), (2, 9, 3)]),
    ],
)
@pytest.mark.sweep
def test_uneven_pools(dtype, shapes):
    def function(x):
        flat = F.adaptive_max_pool1d(x[0, 0], 3, True), F.adaptive_max_pool2d(x[0], (3, 11), True)
        volumes = F.adaptive_max_pool3d(x, (2, 3, 4), True), F.adaptive_avg_pool3d(x, (2, 3, 4))
        return *flat, *volumes, F.interpolate(x, size=(3, 8, 2), mode="area")

    calls = [torch.randint(1, 4, (1, 2, *shape)).to(dtype) for shape in shapes]  # With many ties.
    check_calls(function, *calls)


def test_an_infinity_stays_in_its_own_windows():
    x = torch.rand(1, 3, 5, 7) + 1
    x[0, 0, 0, 0], x[0, 1] = math.inf, -math.inf
    check_export(lambda x: (F.adaptive_avg_pool2d(x, 3), F.adaptive_max_pool2d(x, 3, True)), x)


@pytest.mark.parametrize(("opset", "padding"), [(18, 0), (18, 1), (18, 2), (20, 2)])
def test_sampling_a_volume(opset, padding):
    def function(x, grid):
        options = (0, False), (0, True), (1, False)
        return [aten.grid_sampler_3d(x, grid, mode, padding, aligned) for mode, aligned in options]

    sizes = (3, 4, 5), (2, 6, 3)
    calls = [
        (torch.rand(2, 3, *size) + 1, torch.rand(2, 2, size[0], 4, 3) * 5 - 2.5) for size in sizes
    ]
    program = check_calls(function, *calls[: 2 if padding == 2 else 1], opset_version=opset)
    assert ("GridSample" in op_types(program)) == (opset >= 20)


class FromState(nn.LSTM):
    def forward(self, x, state, cell):
        return super().forward(x, (state, cell))


@pytest.mark.skipif(OLDEST_TORCH, reason="It captures the final states with a wrong shape.")
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("options", "states", "dtype"),
    [
        ({}, 1, torch.float16),
        ({"num_layers": 2, "bidirectional": True, "batch_first": True}, 4, torch.float32),
        ({"num_layers": 2, "bias": False, "dropout": 0.5}, 2, torch.float32),
    ],
)
def test_a_projected_lstm(options, states, dtype):
    model = FromState(3, 5, proj_size=2, **options).to(dtype).requires_grad_(False)
    calls = [
        tuple(randn(*s, dtype=dtype) for s in (x, (states, n, 2), (states, n, 5)))
        for n in (3, 1)
        for x in [(n, 4, 3) if model.batch_first else (4, n, 3)]
    ]
    assert op_types(check_calls(model, *calls)).count("LSTM") == states

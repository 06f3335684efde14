import logging

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    HALVES,
    as_module,
    assert_right,
    casts,
    check_drop_in,
    check_export,
    exported,
    randn,
)
from torch import nn

import torch_dtype_passes as tdp


def under_autocast(*layers, dtype=torch.float16):
    model = nn.Sequential(*layers)
    model.forward = torch.autocast("cpu", dtype=dtype)(lambda x: nn.Sequential.forward(model, x))
    return model


@pytest.mark.parametrize("check", [check_export, check_drop_in])
@pytest.mark.parametrize("dtype", HALVES)
def test_nested_and_disabled_regions(check, dtype):
    other = HALVES[dtype == torch.float16]

    def function(a, b):
        with torch.autocast("cpu", dtype=dtype):
            product = torch.einsum("qd,kd->qk", a, b)
            with torch.autocast("cpu", enabled=False):
                exact = a @ b.T
                with torch.autocast("cpu", dtype=other):
                    inner = exact @ product
            return (
                product,
                exact,
                inner,
                F.l1_loss(product, product * 2),
                torch.tensordot(a, b),
                a.double() @ b.double().T,
            )

    check(function, randn(3, 4).abs().float(), randn(3, 4).abs().float())


@pytest.mark.parametrize("drop_in", [False, True])
def test_export_called_inside_autocast(drop_in):
    def function(rates, positions):
        with torch.autocast("cpu", enabled=False):
            angle = (rates @ positions.float()).cos() * 1.0
        return angle, rates.mT @ rates, torch.einsum("bij,bik->bjk", rates, rates)

    args = (torch.rand(1, 4, 1), torch.arange(6).view(1, 1, 6))
    with torch.autocast("cpu", dtype=torch.float16):
        want = function(*args)
        if drop_in:
            with pytest.raises(tdp.DtypeError, match="would autocast it again"):
                tdp.promote_types(program := exported(function, *args))
        else:
            program = tdp.export(as_module(function), args, target=CPU)
        assert torch.is_autocast_enabled("cpu")
    if drop_in:
        program = tdp.promote_types(program)
        program = tdp.legalize(torch.onnx.export(program, verbose=False), CPU)
    assert_right(program, want, args)


def test_a_strict_export_that_ignored_a_disabled_region_is_refused():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x

    with torch.autocast("cpu", dtype=torch.float16):
        program = exported(function, torch.randn(2, 2), strict=True)
    recorded = program.graph.output_node().args[0][0].meta["val"].dtype
    if recorded == torch.float32:  # This torch recorded it rightly.
        assert len(tdp.explain(tdp.promote_types(program))) == 0
    else:
        with pytest.raises(tdp.DtypeError, match="strict=False"):
            tdp.promote_types(program)


def test_autocasts_casts_are_told_from_the_models():
    def function(a, b):
        with torch.autocast("cpu", dtype=torch.float16):
            return (a @ b.half()).float()

    args = randn(2, 2).float(), randn(2, 2).float()
    assert sorted(casts(check_export(function, *args, target="onnx"))) == [
        "autocast",
        "model",
        "model",
    ]
    decomposed = tdp.promote_types(exported(function, *args).run_decompositions())
    # Once the region is decomposed, `b.half()` looks like the cast that autocast would make.
    assert tdp.explain(decomposed).by_reason == {"model": 1, "autocast": 2}


@pytest.mark.parametrize("opset", [18, 20, 21, 23])
def test_norms_with_half_input_and_float32_parameters(opset):
    batch_norm = nn.BatchNorm2d(4)
    batch_norm.running_var.fill_(1e6)  # Beyond float16.
    norms = [
        batch_norm,
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True),
        nn.LayerNorm(3),
        nn.RMSNorm(3, eps=1e-6),
    ]
    model = nn.ModuleList(norms)
    model.forward = lambda x: [norm(x) for norm in norms]
    check_export(model, randn(2, 4, 3, 3), opset_version=opset)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("check", [check_export, check_drop_in])
def test_conv_and_batch_norm_survive_the_optimizer(check, dtype):
    check(
        under_autocast(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), dtype=dtype), torch.randn(1, 3, 5, 5)
    )


@pytest.mark.parametrize("check", [check_export, check_drop_in])
def test_casts_that_no_recorded_dtype_shows(check):
    @torch.autocast("cpu", dtype=torch.float16)
    def function(x, weight):
        y = F.conv2d(x, weight)
        return torch.fft.rfft2(y, norm="ortho").abs().half(), F.pad(
            y, (1, 1, 1, 1), "reflect"
        ).half()

    check(function, torch.randn(1, 2, 4, 4), torch.randn(2, 2, 1, 1))


def test_reflection_padding_gives_float32():
    padded = torch.autocast("cpu", dtype=torch.float16)(lambda x: F.pad(x, (1,) * 4, "reflect"))
    assert casts(check_export(padded, randn(1, 2, 4, 4))) == ["autocast"]


def test_linear_and_layer_norm():
    check_export(under_autocast(nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(2, 8))


def test_trying_an_op_without_autocast_logs_no_traceback(caplog, monkeypatch):
    def function(x):
        with torch.autocast("cpu", dtype=torch.float16):
            return torch.matmul(x, x.half())

    monkeypatch.setattr(
        logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler]
    )
    check_export(function, torch.randn(2, 3, 3))
    assert not any(record.exc_info for record in caplog.records)

"""`promote_types` hands plain `torch.onnx.export` a program that it cannot get wrong."""

import math

import onnx
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # Defines the quantization ops.
import torch.nn.functional as F
from helpers import (
    CPU,
    as_module,
    assert_same,
    casts,
    copies,
    exported,
    module_of,
    op_types,
    randn,
)
from torch import nn

import torch_dtype_passes as tdp

F32, BF16, AUTO = torch.float32, torch.bfloat16, torch.export.Dim.AUTO


def through_stock(model, *calls, opset=None):
    """Valid as stock leaves it, and right on every call. Only missing kernels are made up for."""
    module, calls = (
        as_module(model),
        [call if isinstance(call, tuple) else (call,) for call in calls],
    )
    shapes = torch.export.ShapesCollection()
    for first, *others in zip(*calls, strict=True):
        shapes[first] = {
            d: AUTO for d in range(first.ndim) for x in others if x.size(d) != first.size(d)
        }
    promoted = tdp.promote_types(
        exported(module, *calls[0], dynamic_shapes=shapes), opset_version=opset
    )
    assert str(tdp.promote_types(promoted, opset_version=opset).graph) == str(promoted.graph)
    program = torch.onnx.export(promoted, opset_version=opset, verbose=False)
    onnx.checker.check_model(program.model_proto, full_check=True)
    is_plain = all(x.dtype == F32 for x in calls[0])
    runnable = program if is_plain else tdp.legalize(program, CPU)
    for args in calls:
        assert_same(runnable(*copies(args)), module(*copies(args)))
    return program


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / (x.std() + 1e-8),
        lambda x: x / x.sum().add_(1e-9),
        lambda x: x / (x + torch.full((), 1e-5) ** 2),
        lambda x: x.clamp(0, 1).clamp(2, 3),
        lambda x: (x + 2).clamp(0, 3).clone().clamp(1, 5).clamp_(4, 6),
        lambda x: x.clamp(-3, -1).relu(),
        lambda x: F.relu6(x).clamp(torch.tensor(7.0), torch.tensor(8.0)),
        lambda x: x[x > 100].mean(),
        lambda x: torch.linalg.norm(x + 1, keepdim=True),
        lambda x: torch.linspace(x[0], 4, 1),
        lambda x: torch.mvlgamma(x + 3, 3),
        lambda x: torch.linalg.solve_ex(torch.eye(3) * 2, x + 1)[0],
        lambda x: F.pixel_unshuffle(x[:0].reshape(1, 0, 1, 1), 1),
        lambda x: torch.squeeze_copy(x, 0),
        lambda x: torch.linalg.lu_factor(torch.eye(3) + x)[0],
    ],
)
def test_what_its_optimizer_or_its_translations_would_change(function):
    through_stock(function, torch.zeros(3))


def test_clamps_that_meet_are_still_merged():
    assert op_types(through_stock(lambda x: x.clamp(-1, 2).clamp(0, 3), torch.randn(9))) == ["Clip"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.chunk(2),
        lambda x: x.split([x.shape[0] - 2, 2]),
        lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=0) * 2, x.shape[0], dim=0),
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x.T), x.T.shape, norm="ortho"),
        lambda x: torch.fft.ifftshift(x),
        lambda x: x[: math.floor(x.shape[0] * 0.5)],
    ],
)
def test_dynamic_sizes(function):
    through_stock(function, *(torch.randn(n, 4) for n in (8, 6, 7)))


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (nn.Conv1d(2, 2, 3).bfloat16(), BF16),
        (nn.Sequential(nn.GroupNorm(1, 2), nn.ELU(inplace=True), nn.MaxPool1d(2)).bfloat16(), BF16),
        (lambda x: (x.cos(), x.sort().values, torch.einsum("bij,bkj->bik", x, x)), BF16),
        (lambda x: (x.min(), x.aminmax(dim=1), x @ x.mT), torch.int16),
        (lambda x: F.cosine_similarity(x[0], x.transpose(0, 1), -1), BF16),
        (lambda x: F.max_pool2d(x, 2), torch.int16),
        (lambda x: x.heaviside(x.flip(0)), torch.bool),
        (lambda x: (-x, x.relu(), x.sum(1, dtype=x.dtype)), torch.uint8),
        (lambda x: (x.max(1).values, x.clamp(x.flip(0)), x.prod(1, dtype=x.dtype)), torch.bool),
    ],
)
def test_a_dtype_that_the_onnx_op_lacks(model, dtype):
    x = torch.randn(1, 2, 8) * 3
    through_stock(model, (x if dtype == BF16 else (x * 20).long() // 50 * 50).to(dtype))


def test_a_later_opset_needs_no_cast():
    model, x = nn.Conv1d(2, 2, 3).bfloat16(), randn(1, 2, 8, dtype=BF16)
    assert casts(through_stock(model, x, opset=22)) == []
    promoted = tdp.promote_types(exported(model, x), opset_version=21)
    assert set(tdp.explain(promoted).by_reason) == {"target"}
    with pytest.raises(ValueError, match="opset_version is a number"):
        tdp.promote_types(promoted, opset_version="22")


@pytest.mark.parametrize("pool", [nn.AvgPool2d, nn.MaxPool2d])
@pytest.mark.parametrize("sides", [(2, 2), (2, 6), (6, 2), (6, 6)])
def test_a_window_that_starts_in_the_padding(pool, sides):
    through_stock(pool(3, 3, 1, ceil_mode=True), torch.randn(1, 3, *sides))


def test_half_constants_are_added_up_in_float32():
    model = module_of(
        lambda self, x: x + self.w.sum(0) + self.w.T @ self.w[:, 0],
        w=torch.full((3000, 2), 1.0).half(),
    )
    assert casts(through_stock(model, randn(2))) == []


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_a_half_batch_norm_with_a_tiny_eps(dtype):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, eps=1e-8)).to(dtype)
    model[1].running_var.zero_()
    through_stock(model, randn(3, 4, dtype=dtype), opset=22)


def rms_norm(x, scale):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * scale


def rotary(x, angles):
    both = torch.cat([angles, angles], -1)
    turned = torch.cat([-x[..., 4:], x[..., :4]], -1)
    return x * both.cos().unsqueeze(1) + turned * both.sin().unsqueeze(1)


@pytest.mark.parametrize(
    ("function", "shape", "fused"),
    [
        (rms_norm, (8,), "RMSNormalization"),
        (rms_norm, (5, 2, 3, 5, 8), None),
        (rotary, (2, 5, 4), "RotaryEmbedding"),
        (rotary, (1, 5, 4), None),
    ],
)
def test_only_what_does_not_broadcast_is_fused(function, shape, fused):
    program = through_stock(function, (torch.randn(2, 3, 5, 8), torch.randn(shape)), opset=23)
    assert {"RMSNormalization", "RotaryEmbedding"} & set(op_types(program)) == {fused} - {None}


@pytest.mark.parametrize("dtype", [F32, torch.float16])
def test_quantization_keeps_its_scale_and_range(dtype):
    quantize = torch.ops.quantized_decomposed.quantize_per_tensor
    through_stock(lambda x: quantize(x, 0.0123, 0, -127, 127, torch.int8), randn(500, dtype=dtype))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x.long()[None], 2),
        lambda x: x.sum().argwhere(),
        lambda x: x[: math.trunc(x.shape[0] * 0.7)],
        lambda x: torch.view_as_real(torch.fft.fft(x).to(torch.complex128)),
        lambda x: F.max_pool2d(
            x.reshape(-1, 1, 2, 6), 3, 3, 1, ceil_mode=True, return_indices=True
        ),
    ],
)
def test_the_rest_names_export(function):
    program = exported(function, torch.randn(10, 12), dynamic_shapes=(({0: AUTO},),))
    with pytest.raises(
        tdp.DtypeError, match=r"plain torch.onnx.export .* Use torch_dtype_passes.export"
    ):
        tdp.promote_types(program)


@pytest.mark.parametrize("loss", [F.nll_loss, F.cross_entropy])
def test_a_loss_for_each_row_of_a_dynamic_batch(loss):
    calls = [(torch.randn(n, 3), torch.arange(n) % 3, torch.rand(3)) for n in (4, 1, 7)]
    through_stock(lambda *args: loss(*args, reduction="none", ignore_index=1), *calls)

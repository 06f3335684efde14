import math

import pytest
import torch
from helpers import (
    CPU,
    HALVES,
    OLDEST_TORCH,
    Function,
    assert_right,
    casts,
    check_drop_in,
    check_export,
    first_axis_dynamic,
    op_types,
    operand_dtypes,
    randn,
)
from torch.nn.functional import scaled_dot_product_attention as attention

import torch_dtype_passes as tdp
from benchmarks.attention_forms import Form, forms, outcome
from torch_dtype_passes.runtime.strict_runner import StrictRunner


def heads(dtype):
    return (
        randn(2, 4, 5, 8, dtype=dtype, scale=0.5),
        randn(2, 4, 5, 8, dtype=dtype, scale=0.5),
        randn(2, 4, 5, 8, dtype=dtype) + 3,
    )


def masks(dtype):
    keep = torch.ones(5, 5, dtype=torch.bool).tril(-1)  # The first row has nothing to attend to.
    huge = torch.zeros(5, 5).masked_fill(~keep, torch.finfo(torch.float32).min)
    return keep, randn(5, 5, dtype=dtype).masked_fill(~keep, -math.inf), huge


def variants(q, k, v, *given_masks):
    return (
        *(attention(q, k, v, attn_mask=mask) for mask in given_masks),
        attention(q, k, v, is_causal=True),
        attention(q, k, v, scale=0.3),
        attention(q, k[:, :2], v[:, :2], enable_gqa=True),
    )


@pytest.mark.parametrize("opset", [20, 23])
@pytest.mark.parametrize("dtype", HALVES)
def test_attention_stays_in_half(dtype, opset):
    args = (*heads(dtype), *masks(dtype))
    check_export(variants, *args, opset_version=opset)
    program = check_export(variants, *args, opset_version=opset, target="onnx")
    assert casts(program) == ["promotion"]  # The float32 mask.
    kernel = "Attention" if opset == 23 else "Softmax"
    assert operand_dtypes(program, kernel) == {"FLOAT16" if dtype == torch.float16 else "BFLOAT16"}
    assert op_types(program).count(kernel) == 6


@pytest.mark.parametrize("dtype", HALVES)
def test_a_float32_mask_through_the_drop_in_path(dtype):
    check_drop_in(attention, *heads(dtype), masks(dtype)[2])


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_a_causal_mask_is_finite(dtype):
    program = check_export(lambda *qkv: attention(*qkv, is_causal=True), *heads(dtype))
    constants = [value.const_value.numpy() for value in program.model.graph.initializers.values()]
    assert min(float(constant.min()) for constant in constants) == torch.finfo(dtype).min


def test_dynamic_causal_attention_has_no_cast():
    args = [tensor[0, 0] for tensor in heads(torch.float16)]
    program = check_export(
        lambda *qkv: attention(*qkv, is_causal=True), *args, dynamic_shapes=first_axis_dynamic(args)
    )
    assert casts(program) == []


@pytest.mark.parametrize("opset", [20, 23])
def test_opmath_computes_the_scores_in_float32(opset):
    args = randn(3, 1, 2, 4, 8, scale=300).unbind()
    opmath = tdp.Opmath(ops=[torch.ops.aten.scaled_dot_product_attention])
    assert (
        casts(check_export(attention, *args, opmath=opmath, opset_version=opset)) == ["opmath"] * 4
    )


def test_an_overflow_is_not_hidden_as_zeros():
    args = (*randn(3, 1, 2, 4, 8, scale=300).unbind(), torch.ones(4, 4, dtype=torch.bool))
    program = tdp.export(Function(attention), args)
    assert StrictRunner(program.model)(*args)[0].isnan().any()


@pytest.mark.parametrize(
    "form", [form._replace(is_dynamic=False) for form in forms(0, (23, 24))][::17], ids=str
)
def test_a_slice_of_every_form(form):
    assert outcome(form) in ("the Attention op", "plain ops", "eager refuses it")


@pytest.mark.parametrize("target", ["onnx", CPU])
@pytest.mark.parametrize(
    ("heads", "mask", "is_dynamic", "ops"),
    [
        ("plain", "B11K", False, "the Attention op"),
        ("plain", "B11K", True, "the Attention op"),
        ("grouped by one", "causal", False, "the Attention op"),
        ("plain", "BHQ1", False, "plain ops"),
        ("rank 3", "none", False, "plain ops"),
        ("shared keys", "none", False, "plain ops"),
    ],
)
def test_the_attention_op_is_for_the_forms_that_it_takes(heads, mask, is_dynamic, ops, target):
    form = Form(heads, mask, True, (3, 6), None, torch.float16, is_dynamic, 23, target)
    assert outcome(form) == ops


@pytest.mark.xfail(
    OLDEST_TORCH, raises=torch.onnx.OnnxExporterError, reason="torch 2.9 cannot capture that."
)
def test_a_dynamic_batch_that_broadcasts():
    q, k, v = heads(torch.float32)
    args = q, k[:1], v[:1]
    shapes = (tuple({0: torch.export.Dim.AUTO} for _ in args),)
    check_export(attention, *args, dynamic_shapes=shapes, opset_version=23)


def test_dropout_in_attention_is_not_left_out():
    model = Function(lambda *qkv: attention(*qkv, dropout_p=0.5))
    assert "RandomUniformLike" in op_types(
        tdp.export(model, heads(torch.float32), opset_version=23)
    )


def test_a_key_padding_mask_from_the_stock_exporter():
    args = (
        *heads(torch.float32),
        torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])[:, None, None] > 0,
    )
    stock = torch.onnx.export(Function(attention), args, opset_version=23, verbose=False)
    assert_right(tdp.legalize(stock, CPU), attention(*args), args)

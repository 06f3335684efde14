"""`_grouped_mm`, and the mixtures of experts that are made of it."""

import pytest
import torch
from helpers import (
    CPU,
    OLDEST_TORCH,
    Function,
    assert_same,
    check_calls,
    ints,
    op_types,
    randn,
    relative_error,
)

import torch_dtype_passes as tdp
from benchmarks import experts

BF16 = torch.bfloat16


def offsets(*ends):
    return ints(*ends, dtype=torch.int32)


def test_each_group_of_rows_takes_its_own_matrix():
    weights = randn(3, 16, 8, dtype=BF16)
    groups = (2, 2, 5), (0, 1, 1), (9, 10, 12)
    calls = [(randn(ends[-1], 8, dtype=BF16), weights, offsets(*ends)) for ends in groups]
    program = check_calls(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends), *calls)
    assert op_types(program).count("MatMul") == 3


@pytest.mark.parametrize("shapes", [[(2, 8, 8), (8, 24)], [(8, 24), (24, 8)]])
def test_groups_of_columns_and_of_terms(shapes):
    a, b = (randn(*shape, dtype=BF16) for shape in shapes)
    check_calls(torch._grouped_mm, (a, b, offsets(8, 24)), (a, b, offsets(16, 24)))


def test_rows_of_no_group_are_zero():
    import transformers.integrations.moe  # noqa: F401

    fallback = torch.ops.transformers.grouped_mm_fallback
    calls = [(randn(5, 4), randn(2, 4, 3), ends) for ends in (ints(1, 3), ints(0, 0))]
    check_calls(lambda x, w, ends: fallback(x, w, ends), *calls)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        pytest.param(
            "mixtral",
            BF16,
            marks=pytest.mark.xfail(OLDEST_TORCH, reason="torch 2.9 cannot capture this model."),
        ),
        ("qwen3_moe", torch.float16),
        ("gpt_oss", torch.float32),
    ],
)
@pytest.mark.sweep
def test_a_mixture_of_experts_at_its_defaults_exports_and_lowers(kind, dtype):
    model, samples = experts.small(kind, dtype, experts=4, layers=1), experts.texts(6, 1)
    program = tdp.export(model, samples[0], dynamic_shapes=experts.LENGTH, target=CPU)
    (unseen,) = experts.texts(17)
    assert relative_error(program(*unseen)[0], model(*unseen).logits) < 20 * torch.finfo(dtype).eps
    assert tdp.verify(model, program, unseen).ok
    half = BF16 if dtype == torch.float16 else torch.float16
    lowered = tdp.lower_precision(model, half, samples, 2e-2)
    assert tdp.explain(lowered).lowering.matmul_share == 1


def test_the_file_of_a_mixture_is_lowered_with_idle_experts():
    model, (sample,) = experts.small("qwen3_moe", layers=1), experts.texts(2)
    program = tdp.export(model, sample, dynamic_shapes=experts.LENGTH)
    lowered = tdp.lower_precision(program, torch.float16, [{"input_ids": sample[0].numpy()}])
    assert tdp.explain(lowered).lowering.weight_share > 0.99
    (unseen,) = experts.texts(30)
    assert relative_error(lowered(*unseen)[0], model(*unseen).logits) < 3e-3


def test_a_lowered_product_survives_a_retrace():
    def function(x, w, ends):
        y = torch._grouped_mm(x, w, ends)
        return y[ends[:1].expand(4) > 0]

    args = randn(4, 8, dtype=BF16), randn(2, 8, 8, dtype=BF16), offsets(1, 4)
    lowered = tdp.lower_precision(Function(function), torch.float16, [args], 2e-2)
    assert_same(tdp.export(lowered, target=CPU)(*args), function(*args))

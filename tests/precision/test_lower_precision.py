import io

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    HALVES,
    Function,
    Overflowing,
    casts,
    exported,
    first_axis_dynamic,
    operand_dtypes,
)
from torch import nn

import torch_dtype_passes as tdp
from benchmarks import models
from benchmarks.measures import is_valid, relative_error, strict_error

pytestmark = pytest.mark.usefixtures("_no_grad")


@pytest.fixture
def _no_grad():
    with torch.no_grad():
        yield


def lower(model, *args, dtype=torch.float16, tolerance=1e-2, export=None, **options):
    """The lowered program and its ONNX form, which must both be within the tolerance."""
    model = model.eval() if isinstance(model, nn.Module) else Function(model)
    lowered = tdp.lower_precision(
        exported(model, *args, **export or {}), dtype, [args], tolerance, **options
    )
    program, want = tdp.export(lowered), model(*args)
    assert is_valid(program)
    assert strict_error(program.model, args, want) <= tolerance
    assert relative_error(lowered.module()(*args), want) <= tolerance
    assert set(casts(program)) <= {"precision", "model", "promotion", "target"}
    return lowered, program


def mlp(width=32):
    return nn.Sequential(
        nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.LayerNorm(width)
    )


@pytest.mark.parametrize("dtype", HALVES)
def test_a_tame_model_is_one_region_with_half_weights(dtype):
    model = mlp()
    lowered, program = lower(model, torch.randn(4, 32), dtype=dtype, tolerance=2e-2)
    assert casts(program) == ["precision"] * 2
    assert {tensor.dtype for tensor in lowered.state_dict.values()} == {dtype}
    assert {tensor.dtype for tensor in model.parameters()} == {torch.float32}
    assert [
        value.dtype.name for value in (*program.model.graph.inputs, *program.model.graph.outputs)
    ] == ["FLOAT"] * 2


def test_a_llama_with_outliers_in_its_residual_stream():
    model, args, options = models.build("tiny-llama", "fp32", dynamic=True)
    model.model.model.layers[0].mlp.down_proj.weight[3] *= 3e7
    lowered, program = lower(model, *args, export=options)
    kept = tdp.explain(lowered).kept_float32
    assert "values reach" in kept["model.model.layers.0.mlp.down_proj"][0]
    assert "model.model.layers.1.mlp.down_proj" not in kept
    assert "model.model.layers.0.mlp.down_proj" in tdp.explain(program).kept_float32
    longer = (torch.randint(128, (3, 40)), torch.ones(3, 40, dtype=torch.int64))
    assert strict_error(program.model, longer, model(*longer)) <= 1e-2
    assert not model.half()(*args).isfinite().all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_a_vision_model(dtype, tolerance):
    model, args, _ = models.build("tiny-convnext", "fp32")
    lowered, _ = lower(model, *args, dtype=dtype, tolerance=tolerance)
    assert {w.dtype for w in lowered.state_dict.values() if w.ndim == 4} == {dtype}


def test_in_place_ops_and_batch_norm():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    )
    assert casts(lower(model, torch.randn(2, 3, 8, 8))[1]) == ["precision"] * 2


def test_it_looks_inside_attention():
    lowered, program = lower(Overflowing(), torch.randn(2, 5, 8))
    assert any(
        "attention scores" in why for why in tdp.explain(lowered).kept_float32["blocks.loud"]
    )
    assert operand_dtypes(program, "Softmax") == {"FLOAT", "FLOAT16"}


def test_only_the_harmful_part_widens():
    model = nn.Sequential(mlp(), Function(lambda x: (x + 300) - 300), mlp())
    lowered, _ = lower(model, torch.randn(16, 32), tolerance=3e-3)
    assert tdp.explain(lowered).kept_float32 == {
        "1": ["its rounding error would break the tolerance"]
    }


@pytest.mark.parametrize("tolerance", [6e-4, 4e-4])
def test_a_tight_tolerance_holds_in_onnx(tolerance):
    lowered, _ = lower(
        nn.Sequential(*(mlp() for _ in range(3))), torch.randn(16, 32), tolerance=tolerance
    )
    assert {tensor.dtype for tensor in lowered.state_dict.values()} == {
        torch.float16,
        torch.float32,
    }


@pytest.mark.parametrize("fused", [False, True])
def test_a_mask_stays_a_mask_though_no_sample_has_padding(fused):
    def function(x, keep):
        bias = (1.0 - keep) * torch.finfo(torch.float32).min
        if fused:
            return F.scaled_dot_product_attention(x, x, x, attn_mask=bias)
        return (x @ x.mT + bias).softmax(-1) @ x

    x = torch.randn(1, 1, 4, 8)
    _, program = lower(function, x, torch.ones(4, 4))
    padded = (x, torch.ones(4, 4).tril(-1))
    assert strict_error(program.model, padded, function(*padded)) <= 1e-2
    assert operand_dtypes(program, "MatMul") == {"FLOAT16"}


def test_a_small_epsilon_survives():
    model = nn.Sequential(
        nn.Linear(8, 8, bias=False),
        Function(lambda x: x / (x.pow(2).mean(-1, True) + 1e-12).sqrt()),
        Function(F.normalize),
        nn.Linear(8, 8),
    )
    _, program = lower(model, torch.randn(4, 8))
    zeros = (torch.zeros(4, 8),)
    assert strict_error(program.model, zeros, model(*zeros)) <= 1e-2


def test_positions_stay_exact_at_larger_sizes():
    weight = torch.randn(4, 4)

    def function(x):
        angles = torch.arange(x.shape[0]).float()[:, None] * torch.tensor([1.0, 0.3, 0.1, 0.03])
        return ((x * angles.cos()) @ weight) / x.shape[0] * 1e3

    args = (torch.randn(6, 4),)
    _, program = lower(function, *args, export={"dynamic_shapes": first_axis_dynamic(args)})
    longer = (torch.randn(70_000, 4),)
    assert strict_error(program.model, longer, function(*longer)) <= 1e-2
    assert operand_dtypes(program, "MatMul") == {"FLOAT16"}


def test_tied_weights_stay_tied_and_the_result_can_be_saved():
    model = nn.Sequential(nn.Embedding(50, 16), nn.Tanh(), nn.Linear(16, 50, bias=False))
    model[2].weight = model[0].weight
    lowered, _ = lower(model, torch.arange(6))
    assert lowered.state_dict["0.weight"] is lowered.state_dict["2.weight"]
    assert lowered.state_dict["0.weight"].dtype == torch.float16
    file = io.BytesIO()
    torch.export.save(lowered, file)
    assert tdp.explain(torch.export.load(io.BytesIO(file.getvalue()))).by_reason == {"precision": 1}


def test_pins():
    pins = tdp.Opmath(ops=[torch.ops.aten.layer_norm], modules=["0"])
    lowered, _ = lower(mlp(), torch.randn(4, 32), keep_float32=pins)
    assert set(tdp.explain(lowered).kept_float32) == {"0", "3"}
    assert [name for name, w in lowered.state_dict.items() if w.dtype == torch.float16] == [
        "2.weight",
        "2.bias",
    ]


def test_lowered_inputs_and_outputs():
    model, x = mlp().eval(), torch.randn(4, 32)
    program = tdp.export(
        tdp.lower_precision(exported(model, x), torch.float16, [(x,)], lower_io=True), target=CPU
    )
    assert casts(program) == []
    assert relative_error(program(x.half())[0], model(x)) <= 1e-2


def test_every_sample_counts_and_kwargs_are_taken():
    class Model(nn.Module):
        def forward(self, x, *, weight):
            return (x @ weight).tanh() @ weight

    x, kwargs = torch.randn(4, 4), {"weight": torch.randn(4, 4)}
    program = torch.export.export(Model(), (x,), kwargs)
    samples = (((x * scale,), kwargs) for scale in (1, 1e5))
    assert operand_dtypes(
        tdp.export(tdp.lower_precision(program, torch.float16, samples)), "MatMul"
    ) == {"FLOAT", "FLOAT16"}


@pytest.mark.parametrize(
    ("samples", "options", "error", "message"),
    [
        ([], {}, ValueError, "no samples"),
        (torch.ones(4, 32), {}, TypeError, "iterable of samples"),
        ([(torch.ones(4, 5),)], {}, ValueError, "sample 0 do not fit"),
        ([(torch.ones(4, 32).half(),)], {}, ValueError, "must be float32"),
        ([(torch.full((4, 32), torch.nan),)], {}, tdp.DtypeError, "not finite in float32"),
        (
            [(torch.randn(4, 32),)],
            {"tolerance": 1e-7},
            tdp.DtypeError,
            r"best error reached was 0\.000\d",
        ),
        ([(torch.ones(4, 32),)], {"tolerance": 0}, ValueError, "tolerance"),
        ([(torch.ones(4, 32),)], {"dtype": torch.int8}, ValueError, "float16"),
    ],
)
def test_bad_input(samples, options, error, message):
    with pytest.raises(error, match=message):
        tdp.lower_precision(
            exported(mlp(), torch.ones(4, 32)),
            samples=samples,
            **{"dtype": torch.float16, **options},
        )

"""What onnxruntime's and onnxscript's optimizers make of our graphs, beside plain ones."""

import onnx
import pytest
import torch
from helpers import op_types, operand_dtypes, relative_error
from legacy_bert import FEEDS, legacy_bert, want

import torch_dtype_passes as tdp
from benchmarks import models
from benchmarks.measures import stock_export, strict_error
from benchmarks.optimizers import OPTIMIZERS, by_onnxruntime, census, converted_plainly, is_as_good
from benchmarks.stripped_models import small_model

HALF, CUDA = torch.float16, "onnxruntime-cuda"


def assert_fuses_as_well(ours, plain):
    for name, optimizer in OPTIMIZERS.items():
        got, wanted = census(optimizer(ours.model_proto)), census(optimizer(plain))
        assert is_as_good(got, wanted), (name, got, wanted)


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_an_export_fuses_as_well_as_stocks(name):
    model, args, options = small_model(name)
    args = tuple(x.half() if x.is_floating_point() else x for x in args)
    stock = stock_export(model.half(), args, **options).model_proto
    assert_fuses_as_well(tdp.export(model, args, **options), stock)


def test_a_lowered_llama_fuses_as_well_as_a_plain_conversion():
    model, args, options = small_model("llama")
    file = stock_export(model, args, **options)
    plain = converted_plainly(file.model_proto)
    assert_fuses_as_well(tdp.lower_precision(file, HALF, [args]), plain)
    assert_fuses_as_well(tdp.export(tdp.lower_precision(model, HALF, [args], **options)), plain)


@pytest.mark.parametrize("target", ["onnx", CUDA])
def test_an_old_file_keeps_its_attention_and_its_norms(target):
    lowered = tdp.lower_precision(legacy_bert(), HALF, [FEEDS], target=target)
    got = census(by_onnxruntime(lowered.model_proto))
    assert got["attention"] == 2 and got["skips"] == 4
    assert is_as_good(got, census(by_onnxruntime(converted_plainly(legacy_bert()))))
    assert operand_dtypes(lowered, "Softmax") == {"FLOAT16"}
    padded = FEEDS | {"mask": torch.tensor([[0, 0, 1, 1, 1, 1], [0] * 6])}
    assert strict_error(lowered.model, padded.values(), want(padded)) < 3e-3


@pytest.mark.parametrize(("opset", "gelus"), [(17, 0), (20, 2)])
def test_an_old_file_gets_whole_ops_at_a_newer_opset(opset, gelus):
    lowered = tdp.lower_precision(
        legacy_bert(), HALF, [FEEDS], target="tensorrt", opset_version=opset
    )
    onnx.checker.check_model(lowered.model_proto, full_check=True)
    found = census(lowered.model_proto)
    assert (lowered.model.opset_imports[""], found["norms"], found["gelu"]) == (opset, 5, gelus)
    assert "Flatten" not in op_types(lowered)
    assert operand_dtypes(lowered, "LayerNormalization") == {"FLOAT16"}
    assert strict_error(lowered.model, FEEDS.values(), want(FEEDS)) < 3e-3


@pytest.mark.parametrize(("factor", "dynamic"), [(1, True), (5e5, True), (1, False)])
@pytest.mark.sweep
def test_opset_23_has_whole_norms_rotary_embeddings_and_shared_heads(factor, dynamic):
    model, args, options = models.build("tiny-llama", "fp32", dynamic=dynamic)
    model.model.model.embed_tokens.weight.data *= factor
    lowered = tdp.lower_precision(model, HALF, [args], opset_version=23, **options)
    program = tdp.export(lowered, opset_version=23)
    found = census(program.model_proto)
    assert (found["norms"], found["rotary"], found["attention"]) == (5, 4, 2)
    attentions = (node for node in program.model.graph if node.op_type == "Attention")
    assert {node.inputs[1].shape[1] for node in attentions} == {2}
    other = tuple(x[:1, :9] if dynamic else x.flip(0) for x in args)
    assert strict_error(program.model, other, model(*other)) < 3e-3


def test_a_mask_that_masks_nothing_is_dropped():
    model, args, options = small_model("vit")
    program = tdp.export(model, args, **options)
    assert "Where" not in op_types(program)
    assert relative_error(program(*args)[0], model(*args)) < 1e-5

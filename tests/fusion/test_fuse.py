"""`fuse=True`. The oracle is eager, on other inputs than the fusions were checked on."""

import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from helpers import CPU, op_types, operand_dtypes, relative_error, shell
from legacy_bert import FEEDS, legacy_bert, want

import torch_dtype_passes as tdp
from benchmarks.measures import stock_export, strict_error
from benchmarks.optimizers import census
from benchmarks.stripped_models import small_model
from torch_dtype_passes.fusion import fuse, optimizers
from torch_dtype_passes.targets.onnxruntime_cuda.backend import OnnxruntimeCuda

HALF, CUDA = torch.float16, "onnxruntime-cuda"
LEFT_PADDED = {"ids": FEEDS["ids"][:, :4], "mask": torch.tensor([[0, 0, 1, 1], [0, 1, 1, 1]])}


def test_a_file_comes_back_fused_half_and_checked():
    model, path = legacy_bert(), list(sys.path)
    before = model.SerializeToString()
    lowered = tdp.lower_precision(model, HALF, [FEEDS], target=CUDA, fuse=True)
    found = census(lowered.model_proto)
    assert (found["attention"], found["skips"], found["gelu"]) == (2, 4, 2) and found["nodes"] < 25
    assert operand_dtypes(lowered, "SkipLayerNormalization") == {"FLOAT16"}
    assert strict_error(lowered.model, LEFT_PADDED.values(), want(LEFT_PADDED)) < 3e-3
    assert tdp.verify(model, lowered, samples=[FEEDS], target=CUDA).ok
    assert model.SerializeToString() == before and sys.path == path


def test_from_the_shell_and_again_by_its_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(legacy_bert(), "m.onnx")
    np.savez("x.npz", **FEEDS)
    options = "--samples", "x.npz", "--target", CPU, "--fuse", "--opset", "17"
    shell("lower", "m.onnx", "-o", "a.onnx", "--save-plan", "plan.json", *options)
    shell("lower", "m.onnx", "-o", "b.onnx", "--plan", "plan.json", *options)
    first, second = map(onnx.load, ("a.onnx", "b.onnx"))
    assert census(first) == census(second) and census(first)["attention"] == 2
    assert ir.from_proto(first).opset_imports[""] == 17


def test_an_export_and_a_lowered_program_are_fused():
    model, args, options = small_model("gpt2")
    other = torch.randint(3, 200, (3, 7)), (torch.arange(7) >= torch.tensor([[0], [2], [5]])).long()
    program = tdp.export(model, args, target=CPU, fuse=True, **options)
    assert census(program.model_proto)["attention"] == 2
    assert relative_error(program(*other)[0], model(*other)) < 1e-5
    lowered = tdp.lower_precision(model, HALF, [args], target=CUDA, fuse=True, **options)
    assert operand_dtypes(program := tdp.export(lowered), "MultiHeadAttention") == {"FLOAT16"}
    assert strict_error(program.model, other, model(*other)) < 3e-3
    assert "MultiHeadAttention" not in op_types(tdp.export(lowered, target="tensorrt"))


def test_stocks_decoder_is_fused_though_its_heads_become_a_matrix():
    model, args, options = small_model("gpt2")
    file = stock_export(model, args, **options)
    lowered = tdp.lower_precision(file, HALF, [args], target=CUDA, fuse=True)
    assert census(lowered.model_proto)["attention"] == 2
    assert strict_error(lowered.model, args, model(*args)) < 3e-3


def test_a_fusion_that_ignores_the_mask_is_left_out_though_the_sample_has_no_padding(monkeypatch):
    def careless(model, kinds):
        model = optimizers.OPTIMIZERS[0](model, kinds)
        for node in (node for node in model.graph if node.op_type == "Attention"):
            node.replace_input_with(3, None)
        return model

    monkeypatch.setattr(fuse, "OPTIMIZERS", [careless])
    unpadded = FEEDS | {"mask": torch.ones(2, 6, dtype=torch.int64)}
    lowered = tdp.lower_precision(legacy_bert(), HALF, [unpadded], target=CUDA, fuse=True)
    found = census(lowered.model_proto)
    assert (found["attention"], found["skips"]) == (0, 4)
    assert strict_error(lowered.model, FEEDS.values(), want(FEEDS)) < 3e-3


def test_a_fusion_that_the_target_lacks_is_left_out(monkeypatch):
    target, implements = tdp.Target(CUDA), OnnxruntimeCuda.implements

    def without_skips(self, node, *others):
        return "Skip" not in node.op_type and implements(self, node, *others)

    monkeypatch.setattr(OnnxruntimeCuda, "implements", without_skips)
    lowered = tdp.lower_precision(legacy_bert(), HALF, [FEEDS], target=target, fuse=True)
    found = census(lowered.model_proto)
    assert (found["skips"], found["gelu"]) == (0, 2)


def test_it_needs_an_onnxruntime_target():
    with pytest.raises(ValueError, match=r"only onnxruntime has.*target='onnxruntime-cuda'"):
        tdp.export(torch.nn.ReLU().eval(), (torch.ones(2),), fuse=True)

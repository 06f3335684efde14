import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import onnx
import onnx_ir as ir
import pytest
import torch
import transformers
from helpers import CPU, OLDEST_TORCH, Function, assert_right, casts, half, randn
from torch.onnx import export as imported_before
from torch.utils import _pytree as pytree

import torch_dtype_passes as tdp
from torch_dtype_passes.errors import InputError
from torch_dtype_passes.formats.keys import TARGET_KEY

MODEL, ARGS = Function(lambda x: (x * 1e5).tanh()), (half(1e-5, 2e-5),)


def library_code(**options):
    return torch.onnx.export(MODEL, ARGS, verbose=False, **options)


def test_it_nests_and_the_innermost_options_apply():
    with tdp.patch_torch_onnx(target=CPU):
        with tdp.patch_torch_onnx(opmath=True):
            assert set(casts(library_code())) == {"opmath"}
        program = library_code(dynamo=True, output_names=["y"])
    assert_right(program, MODEL(*ARGS), ARGS)
    assert (casts(program), program.model.graph.outputs[0].name) == (["safety"] * 2, "y")
    assert torch.onnx.export is imported_before
    assert casts(library_code()) == []


def test_it_is_undone_after_an_exception_even_for_code_that_kept_the_function():
    with pytest.raises(KeyError), tdp.patch_torch_onnx():
        kept = torch.onnx.export
        raise KeyError
    assert torch.onnx.export is imported_before
    assert casts(kept(MODEL, ARGS, verbose=False)) == []


def test_it_reaches_a_name_that_was_imported_before(tmp_path):
    with tdp.patch_torch_onnx():
        assert inspect.signature(torch.onnx.export) == inspect.signature(imported_before)
        imported_before(MODEL, ARGS, tmp_path / "m.onnx")
        torch.onnx.export(model=MODEL, args=ARGS, f=tmp_path / "n.onnx")
    for name in ("m.onnx", "n.onnx"):
        assert tdp.explain(tmp_path / name).by_reason == {"safety": 2}


def test_a_torchscript_export_goes_to_stock_with_one_warning(tmp_path):
    with tdp.patch_torch_onnx(), tdp.patch_torch_onnx(), pytest.warns(UserWarning) as caught:
        torch.onnx.export(torch.nn.Tanh(), (randn(2),), tmp_path / "m.onnx", dynamo=False)
    assert [w.filename for w in caught if "dynamo=False, so" in str(w.message)] == [__file__]
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node] == ["Tanh"]


@pytest.mark.parametrize("options", [{"target": "tpu"}, {"opmath": "yes"}, {"opset": 20}])
def test_a_bad_option_fails_before_anything_is_patched(options):
    with pytest.raises((TypeError, ValueError)), tdp.patch_torch_onnx(**options):
        pytest.fail("The block ran.")
    assert torch.onnx.export is imported_before


def test_a_thread_has_the_options_of_its_own_block():
    entered, finished = threading.Event(), threading.Event()

    def other():
        with tdp.patch_torch_onnx(opmath=True):
            entered.set()
            finished.wait(60)

    with tdp.patch_torch_onnx(), ThreadPoolExecutor(2) as pool:
        pool.submit(other)
        entered.wait(60)
        own, without_a_block = library_code(), pool.submit(library_code).result()
        finished.set()
    assert (set(casts(own)), set(casts(without_a_block))) == ({"safety"}, {"opmath"})


@pytest.fixture
def exporters():
    """They register every cache class with torch for good, which later tests would inherit."""
    yield pytest.importorskip("transformers.exporters")
    for kind in list(pytree.SUPPORTED_NODES):
        if transformers.Cache in getattr(kind, "__mro__", ()):
            pytree._deregister_pytree_node(kind)


@pytest.mark.xfail(OLDEST_TORCH, raises=ImportError, reason="It needs torch 2.11.")
def test_the_exporter_of_transformers(exporters):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, pad_token_id=0, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).half().eval(), torch.randint(3, 32, (1, 5))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    exporter, options = exporters.OnnxExporter(), exporters.OnnxConfig()
    with tdp.patch_torch_onnx():
        parts = exporter.export_for_generation(model, inputs, options).components.values()
        whole = exporter.export(model, inputs := {**inputs, "use_cache": False}, options)
    for part in parts:
        assert part.program.metadata_props[TARGET_KEY] == "onnx"
        onnx.checker.check_model(ir.to_proto(part.program), full_check=True)
    torch.testing.assert_close(whole(**inputs).logits, model(**inputs).logits, rtol=0, atol=2e-3)

    with tdp.record_samples(model) as calls:
        model.generate(ids, max_new_tokens=3)
    with pytest.raises(InputError, match="cache's class is registered with torch"):
        tdp.lower_precision(model, torch.float16, calls)

"""Lowers random files. The oracle is the original on onnxruntime, on an unseen input."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import CPU, on_onnxruntime, relative_error
from hypothesis import event, given, settings
from hypothesis import strategies as st
from random_graphs import WIDTH, graphs

import torch_dtype_passes as tdp
from torch_dtype_passes.onnx.files.load import as_model
from torch_dtype_passes.onnx.passes.check_validity import require_valid

TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 4e-2}
MARGIN = 3  # The tolerance is promised for the samples only.


def calls(seed, rows):
    x = np.random.default_rng(seed).standard_normal((rows, WIDTH), "f")
    return [{"x": x, "flag": np.array(flag)} for flag in (True, False)]


def names_of(values):
    return [value.name for value in values]


@pytest.mark.filterwarnings("ignore:lower_precision runs nothing")
@settings(derandomize=True, max_examples=min(settings().max_examples, 300))
@given(graphs(), st.data())
def test_a_lowered_file_loads_and_is_right(model, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    half = pick(torch.float16, torch.float16, torch.float16, torch.bfloat16)
    options = {
        "rescale": pick(True, False),
        "keep_float32": pick([], [pick(*names_of(model.graph.node))]),
        # The CPU provider runs little in bfloat16, and numpy has no such arrays.
        "target": pick("onnx", CPU, "onnxruntime-cuda") if half == torch.float16 else CPU,
        "lower_io": half == torch.float16 and pick(False, True),
    }
    original, weights = onnx.load_from_string(model.SerializeToString()), model.graph.initializer
    others = {
        weight.name: onnx.numpy_helper.to_array(weight) * np.float32(0.75)
        for weight in weights
        if weight.name in names_of(model.graph.input)
        if weight.dims or onnx.numpy_helper.to_array(weight) != 2  # An exponent must stay whole.
    }
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "source.onnx"), Path(folder, "result.onnx")
        is_external = pick(True, False)
        onnx.save(model, source, save_as_external_data=is_external, size_threshold=100)
        try:
            lowered = tdp.lower_precision(source, half, calls(0, 32), TOLERANCES[half], **options)
        except (tdp.DtypeError, ValueError) as error:
            assert "bfloat16 needs 13" in str(error) or "cannot meet the tolerance" in str(error)
            event("refused")
            return
        lowered.save(result, external_data=is_external)
        if options.get("target") == "onnxruntime-cuda":  # ONNX's checker knows no contrib norm.
            require_valid(as_model(result, "the test"))
        else:
            onnx.checker.check_model(result, full_check=True)
        assert tdp.verify(source, result, samples=calls(0, 32)).ok

        graph, session = lowered.model.graph, tdp.Session(result)
        assert names_of(graph.inputs) == names_of(original.graph.input)
        assert names_of(graph.outputs) == names_of(original.graph.output)
        dtypes = {value.name: value.dtype.numpy() for value in graph.inputs}
        for feeds in [*calls(1, 24), calls(2, 24)[0] | others]:
            own = {name: np.asarray(array, dtypes[name]) for name, array in feeds.items()}
            want = on_onnxruntime(original, **{name: np.asarray(x) for name, x in feeds.items()})
            runs = [session.run(None, own)]
            if all(array.dtype.name != "bfloat16" for array in own.values()):
                runs.append(on_onnxruntime(result, **own))
            for got in runs:
                for ours, theirs in zip(got, want, strict=True):
                    assert options["lower_io"] or ours.dtype == theirs.dtype
                    is_same = np.array_equal(ours, theirs)
                    assert is_same or relative_error(ours, theirs) < MARGIN * TOLERANCES[half]

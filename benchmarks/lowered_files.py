"""python -m benchmarks.lowered_files: file to file, beside ModelOpt and onnxconverter-common."""

import argparse
import importlib.util
import math
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
import transformers

import torch_dtype_passes as tdp
from torch_dtype_passes.onnx.files.load import as_model
from torch_dtype_passes.onnx.passes.make_names_unique import MakeNamesUnique
from torch_dtype_passes.onnx.passes.settle_dtypes import SettleDtypes
from torch_dtype_passes.runtime.feeds import fed_inputs
from torch_dtype_passes.runtime.rounding import Rounding

from . import models, published_files
from .measures import quiet, relative_error, show, stock_export, timed
from .precision import UNSEEN, autocast_by_modelopt, matmul_share_in_half
from .published_files import first_output


def without_metadata(program, path):
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path, external_data=False)
    return path


def t5_encoder(folder):
    model, args, options = models.build("flan-t5-enc", "fp32", dynamic=True)
    program = stock_export(model, args, input_names=["ids", "mask"], **options)
    return without_metadata(program, folder / "model.onnx")


def t5_feeds(seed=0):
    ids, mask = models.tokenize("flan-t5-enc", UNSEEN if seed else models.TEXTS)
    return {"ids": ids.numpy(), "mask": mask.numpy()}


def resnet50(folder):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    args, path = (torch.randn(1, 3, 224, 224),), folder / "model.onnx"
    stock_export(model, args, path, dynamo=False, opset_version=11, input_names=["image"])
    return path


def image_feeds(seed=0):
    return {"image": np.random.default_rng(seed).standard_normal((1, 3, 224, 224), "f")}


# How to get the file, its inputs, the tolerance, and our options.
FILES = {
    "minilm": (*published_files.FILES["minilm"], 3e-3, {}),
    "flan-t5-enc": (t5_encoder, t5_feeds, 3e-3, {"rescale": True}),
    "resnet50": (resnet50, image_feeds, 1e-2, {}),
    "piper": (*published_files.FILES["piper"], 2e-2, {}),
    "kokoro": (*published_files.FILES["kokoro"], 2e-2, {}),
}


def ours(path, result, feeds, tolerance, options):
    lowered = tdp.lower_precision(
        path, torch.float16, [feeds], tolerance, progress=False, **options
    )
    lowered.save(result, external_data=False)


def modelopt(path, result, feeds, *_):
    """With the threshold that keeps the most in half."""
    np.savez(samples := result.with_suffix(".npz"), **feeds)
    onnx.save(autocast_by_modelopt(path, samples, 65504), result)


def onnxconverter_common(path, result, *_):
    from onnxconverter_common import float16

    onnx.save(float16.convert_float_to_float16(onnx.load(path), keep_io_types=True), result)


def figures(path, result, samples):
    """Both run whole on onnxruntime, the result with a rounding after each half op."""
    model, errors = as_model(result, "the benchmark"), []
    SettleDtypes()(rounding := model.clone())
    Rounding().write_out_casts(rounding)
    MakeNamesUnique()(rounding)
    for feeds in samples:
        got, want = (
            first_output(m, feeds) for m in (ir.to_proto(rounding).SerializeToString(), path)
        )
        errors.append(relative_error(got, want) if got.shape == want.shape else math.inf)
    args = [torch.from_numpy(feeds[value.name]) for value in fed_inputs(model)]
    size = result.stat().st_size / Path(path).stat().st_size
    return *errors, f"{matmul_share_in_half(model, args):.1%}", size, len(tdp.explain(model))


def compare(name, folder, tools):
    make, feeds, tolerance, options = FILES[name]
    path, samples = make(folder), [feeds(0), feeds(1)]
    for convert in tools:
        result, found, seconds = folder / f"{convert.__name__}.onnx", ("fails", *[""] * 4), math.nan
        try:
            _, seconds = timed(convert, path, result, samples[0], tolerance, options)
            found = figures(path, result, samples)
        except Exception:
            if convert is ours:
                raise
        yield name, convert.__name__, *found, f"{seconds:.1f}"


def warm_up(tools):
    """So that no tool's imports are timed."""
    with tempfile.TemporaryDirectory() as folder:
        path, x = Path(folder, "model.onnx"), torch.ones(2, 4)
        stock_export(
            torch.nn.Linear(4, 4).eval(), (x,), path, input_names=["x"], external_data=False
        )
        for convert in tools:
            convert(path, Path(folder, "half.onnx"), {"x": x.numpy()}, 1e-2, {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FILES))
    parser.add_argument("--alone", action="store_true", help="without the peers")
    options = parser.parse_args()
    quiet()
    peers = () if options.alone else (modelopt, onnxconverter_common)
    tools = [ours, *(peer for peer in peers if importlib.util.find_spec(peer.__name__))]
    warm_up(tools)
    columns = "error", "on unseen inputs", "matmul in half", "size", "casts", "seconds"
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            show(("file", "tool", *columns), list(compare(name, Path(folder), tools)))


if __name__ == "__main__":
    main()

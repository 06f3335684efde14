"""python -m benchmarks.gpu_targets: real models for TensorRT and onnxruntime CUDA, with no GPU."""

import argparse
import logging
import warnings

import torch
from rich.console import Console
from rich.table import Table

import torch_dtype_passes as tdp
from scripts.tensorrt_builder import VERSION, build_error

from . import models
from .measures import relative_error, strict_error


def on_tensorrt(program, args, reference, is_dynamic):
    """Whether an engine builds, and the graph's error with true half rounding."""
    shapes = [(arg.shape, arg[:1, :8].shape) for arg in args] if is_dynamic else ()
    built = "fails" if build_error(program.model_proto, shapes) else "builds"
    return f"{built}, {strict_error(program.model, args, reference):.2g}"


@torch.no_grad()
def row(name, mode, is_dynamic):
    exact, exact_args, _ = models.build(name, "fp32")
    model, args, options = models.build(name, mode, is_dynamic)
    reference, exported = exact(*exact_args), torch.export.export(model, args, **options)
    try:
        stock = on_tensorrt(torch.onnx.export(exported, verbose=False), args, reference, is_dynamic)
    except Exception as error:  # Stock's failures share no base class.
        stock = type(error).__name__
    ours = on_tensorrt(tdp.export(exported, target="tensorrt-rtx"), args, reference, is_dynamic)
    cuda = tdp.export(exported, target="onnxruntime-cuda")
    on_cuda = f"{len(tdp.explain(cuda).on_cpu)}, {strict_error(cuda.model, args, reference):.2g}"
    eager = f"{relative_error(model(*args), reference):.2g}"
    return name + ", dynamic" * is_dynamic, mode, eager, stock, ours, on_cuda


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*models.TINY, *models.PRETRAINED])
    parser.add_argument("--dynamic", action="store_true", help="those that take dynamic shapes")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    columns = (
        "eager's error",
        "stock on TensorRT",
        "tensorrt-rtx",
        "onnxruntime-cuda: ops on the CPU",
    )
    table = Table("model", "mode", *columns, title=f"{VERSION}; errors are against float32")
    for name in (name for name in options.names if name in models.DYNAMIC or not options.dynamic):
        for mode in models.HALF_MODES:
            table.add_row(*row(name, mode, options.dynamic))
    Console(width=130).print(table)


if __name__ == "__main__":
    main()

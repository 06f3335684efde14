"""`lower_precision` beside `model.half()`, onnxconverter-common and, if installed, ModelOpt."""

import argparse
import copy
import importlib.util
import math
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch

import torch_dtype_passes as tdp
from torch_dtype_passes.backends.strict_runner import StrictRunner

from . import models
from .measures import quiet, relative_error, show, stock_export, timed

TOLERANCES = {"flan-t5-enc": 3e-3, "minilm": 3e-3, "distilgpt2": 1e-3}
UNSEEN = [
    "Translate English to German: how old are you, and where do you live?",
    "def add(a, b): return a + b",
]


def matmul_share_in_half(model, args):
    """By multiplications, with the shapes of a real run."""
    shapes, work = {}, {True: 0, False: 0}
    runner = StrictRunner(model)
    runner.watch(args, lambda probe, value: shapes.__setitem__(probe, value.shape))
    declared = {value.name: value.shape for node in model.graph for value in node.inputs if value}
    first_operands = {node.name: node.inputs[0].name for node in model.graph if node.inputs}
    by_name = {probe.name: shape for probe, shape in shapes.items()}
    for probe, shape in shapes.items():
        if probe.node.op_type in ("MatMul", "Gemm"):
            operand = first_operands[probe.node.name]
            depth = (by_name.get(operand) or declared[operand])[-1]
            work[probe.dtype == torch.float16] += math.prod(shape) * depth
    return work[True] / sum(work.values())


def ours(model, args, tolerance, _path):
    exported = torch.export.export(model, args)
    lowered, seconds = timed(
        tdp.lower_precision, exported, torch.float16, [args], tolerance, progress=False
    )
    return tdp.export(lowered).model_proto, seconds


def model_half(model, args, _tolerance, _path):
    half, seconds = timed(copy.deepcopy(model).half)
    return stock_export(half, args).model_proto, seconds


def onnxconverter_common(_model, _args, _tolerance, path):
    from onnxconverter_common import float16

    return timed(float16.convert_float_to_float16, onnx.load(path), keep_io_types=True)


def modelopt(_model, args, _tolerance, path):
    from modelopt.onnx.autocast import convert_to_mixed_precision

    names = [value.name for value in ir.load(path).graph.inputs]
    samples = path.with_suffix(".npz")
    np.savez(samples, **{name: arg.numpy() for name, arg in zip(names, args, strict=True)})
    return timed(
        convert_to_mixed_precision,
        str(path),
        keep_io_types=True,
        calibration_data=str(samples),
        providers=["cpu"],
    )


def compare(name, folder):
    model, args, _ = models.build(name, "fp32")
    unseen = models.tokenize(name, UNSEEN)
    path = Path(folder, f"{name}.onnx")
    stock_export(model, args, path, external_data=False)
    peers = [
        peer for peer in (onnxconverter_common, modelopt) if importlib.util.find_spec(peer.__name__)
    ]
    for convert in (ours, model_half, *peers):
        proto, seconds = convert(model, args, TOLERANCES[name], path)
        converted = ir.from_proto(proto)
        converted.graph.sort()
        runner = StrictRunner(converted)
        errors = [relative_error(runner(*given)[0], model(*given)) for given in (args, unseen)]
        share = f"{matmul_share_in_half(converted, args):.1%}"
        size = proto.ByteSize() / path.stat().st_size
        yield (
            name,
            convert.__name__,
            *errors,
            share,
            size,
            len(tdp.explain(converted)),
            f"{seconds:.1f}",
        )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TOLERANCES))
    quiet()
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in parser.parse_args().names for row in compare(name, folder)]
    show(
        (
            "model",
            "tool",
            "error",
            "on unseen inputs",
            "matmul in half",
            "size",
            "casts",
            "seconds",
        ),
        rows,
    )


if __name__ == "__main__":
    main()

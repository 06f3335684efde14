"""`lower_precision` beside `model.half()`, onnxconverter-common and, if installed, ModelOpt."""

import argparse
import copy
import importlib.util
import math
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
import transformers

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.strict_runner import StrictRunner

from . import models
from .measures import quiet, show, stock_export, strict_error, timed

TOLERANCES = {"flan-t5-enc": 3e-3, "minilm": 3e-3, "distilgpt2": 1e-3, "distilgpt2-kv": 1e-3}
TOLERANCES |= {"whisper-enc": 3e-3, "resnet18": 3e-3}
# ModelOpt keeps an op in float32 if its values exceed this. The largest that is good enough counts.
THRESHOLDS = [65504, 16384, 4096, 512, 64, 8]
UNSEEN = [
    "Translate English to German: how old are you, and where do you live?",
    "def add(a, b): return a + b",
]
LONG_TEXTS = [
    "The committee met on Tuesday to discuss the new budget, which had been delayed for months "
    "because the two parties could not agree on how much to spend on schools and roads.",
    "def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)  # a slow but "
    "very simple way to compute the numbers",
    "When the rain finally stopped, the children ran outside to look for frogs in the garden, "
    "while their grandmother made a pot of soup and listened to the radio in the kitchen.",
    "Water boils at a lower temperature on a mountain, because the air there presses less hard on "
    "its surface, and so an egg takes much longer to cook than it does by the sea.",
    "Our train was three hours late, so we missed the last ferry and had to spend the night in a "
    "small hotel near the harbour, where the owner told us stories about the old fishing fleet.",
    "To install the package, first create a virtual environment, then activate it, and finally run "
    "the installer with the name of the release that you would like to use in your own project.",
    "The striker scored twice in the second half, but the visitors came back in the final minutes "
    "and earned a draw that keeps them at the top of the table for at least another week or two.",
    "Prices rose more slowly in the spring than most economists had expected, which led the "
    "central bank to leave its interest rates unchanged at the meeting that it held on Thursday.",
]


class NextToken(torch.nn.Module):
    """One step of a decoder, with its KV cache as flat inputs and outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, token, *past):
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        logits = self.model(token, past_key_values=cache, use_cache=True).logits
        return logits, *self.flat(cache)

    def inputs(self, texts):
        ids, _ = models.tokenize("distilgpt2", texts)
        return ids[:, -1:], *self.flat(self.model(ids[:, :-1], use_cache=True).past_key_values)

    @staticmethod
    def flat(cache):
        return [t.contiguous() for layer in cache.layers for t in (layer.keys, layer.values)]


def build(name):
    """The model, a sample, and inputs that no tool sees. Audio and images are seeded noise."""
    if name == "distilgpt2-kv":
        model = NextToken(models.build("distilgpt2", "fp32")[0].model).eval()
        return model, model.inputs(LONG_TEXTS[:2]), model.inputs(LONG_TEXTS[2:4])
    model, args, _ = models.build(name, "fp32")
    if args[0].is_floating_point():
        return model, args, (torch.randn_like(args[0]) * args[0].std(),)
    return model, args, models.tokenize(name, UNSEEN)


def first_output(model, args):
    result = model(*args)
    return result[0] if isinstance(result, tuple) else result


def error_of(proto, model, args):
    converted = ir.from_proto(proto)
    converted.graph.sort()
    return strict_error(converted, as_taken(converted, args), first_output(model, args))


def as_taken(graph, args):
    pairs = zip(args, graph.graph.inputs, strict=True)
    return [x.half() if value.dtype == ir.DataType.FLOAT16 else x for x, value in pairs]


def matmul_share_in_half(model, args):
    """By multiplications, with the shapes of a real run."""
    shapes, work = {}, {True: 0, False: 0}
    runner = StrictRunner(model)
    runner.watch(args, lambda probe, value: shapes.__setitem__(probe, value.shape))
    declared = {value.name: value.shape for node in model.graph for value in node.inputs if value}
    operands = {node.name: node.inputs for node in model.graph}
    by_name = {probe.name: shape for probe, shape in shapes.items()}
    for probe, shape in shapes.items():
        if probe.node.op_type in ("MatMul", "Gemm", "Conv"):
            left, right = (
                by_name.get(v.name) or declared[v.name] for v in operands[probe.node.name][:2]
            )
            depth = math.prod(right[1:]) if probe.node.op_type == "Conv" else left[-1]
            work[probe.dtype.itemsize == 2] += math.prod(shape) * depth
    return work[True] / sum(work.values())


def ours(model, args, tolerance, _path, **options):
    exported = torch.export.export(model, args)
    lowered, seconds = timed(
        tdp.lower_precision, exported, torch.float16, [args], tolerance, progress=False, **options
    )
    return tdp.export(lowered).model_proto, seconds


def ours_rescaled(*arguments):
    return ours(*arguments, rescale=True)


def model_half(model, args, _tolerance, _path):
    half, seconds = timed(copy.deepcopy(model).half)
    halves = tuple(x.half() if x.is_floating_point() else x for x in args)
    return stock_export(half, halves).model_proto, seconds


def onnxconverter_common(_model, _args, _tolerance, path):
    from onnxconverter_common import float16

    return timed(float16.convert_float_to_float16, onnx.load(path), keep_io_types=True)


def autocast_by_modelopt(path, samples, threshold):
    from modelopt.onnx.autocast import convert_to_mixed_precision

    options = {"keep_io_types": True, "calibration_data": str(samples), "providers": ["cpu"]}
    before = Path.cwd()
    os.chdir(samples.parent)  # It can leave copies of the weights in the working directory.
    try:
        return convert_to_mixed_precision(str(path), data_max=threshold, **options)
    finally:
        os.chdir(before)


def modelopt(model, args, tolerance, path):
    """The seconds are those of one conversion, without the search for its threshold."""
    names = [value.name for value in ir.load(path).graph.inputs]
    samples = path.with_suffix(".npz")
    np.savez(samples, **{name: arg.numpy() for name, arg in zip(names, args, strict=True)})
    for threshold in THRESHOLDS:
        proto, seconds = timed(autocast_by_modelopt, path, samples, threshold)
        if error_of(proto, model, args) <= tolerance:
            break
    print(f"{path.stem}: ModelOpt's data_max is {threshold}", file=sys.stderr)
    return proto, seconds


def compare(name, folder):
    model, args, unseen = build(name)
    path = Path(folder, f"{name}.onnx")
    _, export_seconds = timed(stock_export, model, args, path, external_data=False)
    peers = [
        peer for peer in (onnxconverter_common, modelopt) if importlib.util.find_spec(peer.__name__)
    ]
    for convert in (ours, *[ours_rescaled] * (name == "flan-t5-enc"), model_half, *peers):
        (proto, seconds), whole = timed(convert, model, args, TOLERANCES[name], path)
        whole = export_seconds + seconds if convert in peers else whole  # They start from a file.
        converted = ir.from_proto(proto)
        converted.graph.sort()
        errors = [error_of(proto, model, given) for given in (args, unseen)]
        share = f"{matmul_share_in_half(converted, as_taken(converted, args)):.1%}"
        size = proto.ByteSize() / path.stat().st_size
        yield (
            name,
            convert.__name__,
            *errors,
            share,
            size,
            len(tdp.explain(converted)),
            f"{seconds:.1f}",
            f"{whole:.1f}",
        )


def top_tokens():
    """bfloat16 distilgpt2, by the L2 error and by the share of its top tokens that change."""

    def changed(got, want):
        return (got.argmax(-1) != want.argmax(-1)).float().mean().item()

    model, _, options = models.build("distilgpt2", "fp32", dynamic=True)
    seen, unseen = (models.tokenize("distilgpt2", t, 32) for t in (LONG_TEXTS[:4], LONG_TEXTS[4:]))
    for metric in (None, changed):
        lowered = tdp.lower_precision(
            model, torch.bfloat16, [seen], 0.02, metric=metric, progress=False, **options
        )
        graph = tdp.export(lowered).model
        shares = [changed(StrictRunner(graph)(*args)[0], model(*args)) for args in (seen, unseen)]
        shares.append(matmul_share_in_half(graph, seen))
        yield "changed top tokens" if metric else "the default", *(f"{s:.1%}" for s in shares)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*TOLERANCES, "top-tokens"])
    quiet()
    columns = "error", "on unseen inputs", "matmul in half", "size", "casts", "seconds"
    columns += ("from the module",)
    for warm_up in (stock_export, tdp.export):
        warm_up(torch.nn.Tanh().eval(), (torch.ones(2),))
    for name in parser.parse_args().names:
        if name == "top-tokens":
            show(("metric", "top tokens changed", *columns[1:3]), list(top_tokens()))
            continue
        with tempfile.TemporaryDirectory() as folder:
            show(("model", "tool", *columns), list(compare(name, folder)))


if __name__ == "__main__":
    main()

"""python -m benchmarks.latency: float32 exports in a default CPU session, over stock's time."""

import functools

import onnxruntime
import torch

import torch_dtype_passes as tdp

from . import models
from .measures import median_seconds, quiet, show, stock_export

# How often each is run, for about ten seconds.
REPEATS = {"minilm": 400, "distilgpt2": 60, "flan-t5-enc": 200, "whisper-enc": 12}
REPEATS |= {"resnet18": 100, "tiny-llama": 4000}


def runner(program, args):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    feeds = {value.name: x.numpy() for value, x in zip(session.get_inputs(), args, strict=True)}
    return functools.partial(session.run, None, feeds)


def row_of(name):
    model, args, options = models.build(name, "fp32", dynamic=name in models.DYNAMIC)
    runs = [runner(export(model, args, **options), args) for export in (stock_export, tdp.export)]
    stock, ours = median_seconds(runs, REPEATS[name])
    return name, f"{1000 * stock:.2f}", f"{1000 * ours:.2f}", f"{ours / stock:.3f}"


if __name__ == "__main__":
    quiet()
    with torch.no_grad():
        show(("model", "stock, ms", "ours, ms", "ratio"), list(map(row_of, REPEATS)))

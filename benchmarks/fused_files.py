"""python -m benchmarks.fused_files: what `fuse=True` makes of two real models, for CUDA."""

import tempfile
from pathlib import Path

import torch

import torch_dtype_passes as tdp

from . import models, published_files
from .measures import quiet, show, stock_export, strict_error
from .optimizers import census
from .precision import UNSEEN

OPTIONS = {"tolerance": 3e-3, "target": "onnxruntime-cuda", "fuse": True, "progress": False}


def minilm(folder):
    make, feeds = published_files.FILES["minilm"]
    path, unseen = make(folder), feeds(1)
    program = tdp.lower_precision(path, torch.float16, [feeds(0)], **OPTIONS)
    args = [torch.from_numpy(unseen[value.name]) for value in program.model.graph.inputs]
    return "Xenova's MiniLM", program, args, published_files.first_output(path, unseen)


def distilgpt2():
    model, args, options = models.build("distilgpt2", "fp32", dynamic=True)
    unseen = models.tokenize("distilgpt2", UNSEEN, length=24)
    lowered = tdp.lower_precision(model, torch.float16, [args], **OPTIONS, **options)
    yield "distilgpt2", tdp.export(lowered), unseen, model(*unseen)
    file = stock_export(model, args, **options)
    lowered = tdp.lower_precision(file, torch.float16, [args], **OPTIONS)
    yield "stock's file of it", lowered, unseen, model(*unseen)


def row_of(name, program, args, want):
    found, error = census(program.model_proto), tdp.explain(program).lowering.error
    return name, found["nodes"], found["attention"], error, strict_error(program.model, args, want)


if __name__ == "__main__":
    quiet()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        rows = [row_of(*case) for case in (minilm(Path(folder)), *distilgpt2())]
    show(("model", "nodes", "fused attention", "error", "on unseen inputs"), rows)

"""Peak memory with over 2 GB of weights. Each exporter, and lowering, has its own process."""

import copy
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import torch_dtype_passes as tdp

from .measures import quiet, show, stock_export

WIDTH, HALF_LAYERS = 4096, 68


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def linear_layers(dtype):
    layer = torch.nn.Linear(WIDTH, WIDTH).to(dtype)
    layers = [copy.deepcopy(layer) for _ in range(HALF_LAYERS * 2 // dtype.itemsize)]
    return torch.nn.Sequential(*layers).eval(), (torch.randn(2, WIDTH).to(dtype),)


def weight_gigabytes(model):
    return sum(weight.nbytes for weight in model.parameters()) / 2**30


def stock(path):
    model, args = linear_layers(torch.float16)
    stock_export(model, args, path)
    yield "stock export", model


def ours(path):
    model, args = linear_layers(torch.float16)
    program = tdp.export(model, args, path)
    yield "export", model
    legal = tdp.legalize(program, tdp.Target(unsupported_dtypes=[torch.float16]))
    legal.save(path, external_data=True)
    tdp.explain(path)
    yield "then legalize, save and explain", model
    assert tdp.verify(model, path, args).ok
    yield "then verify the file", model


def lowering(_path):
    model, args = linear_layers(torch.float32)
    lowered = tdp.lower_precision(model, torch.float16, [args], progress=False)
    assert tdp.explain(lowered).lowering.was_run
    yield "lower_precision, from float32", model


def searching(_path):
    model, args = linear_layers(torch.float32)
    lowered = tdp.lower_precision(model, torch.bfloat16, [args], 2e-3, progress=False)
    assert 0 < tdp.explain(lowered).lowering.matmul_share < 1
    yield "lower_precision, with a search", model


@torch.no_grad()
def peaks(steps, path):
    quiet()
    return [(step, weight_gigabytes(model), peak_gigabytes()) for step, model in steps(path)]


def main():
    rows = []
    for steps in (stock, ours, lowering, searching):
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as pool:
            rows += pool.submit(peaks, steps, Path(folder, "model.onnx")).result()
    show(
        ("step", "weights, GB", "peak, GB", "/ stock's export", "/ weights"),
        [
            (step, *(f"{n:.2f}" for n in (size, peak, peak / rows[0][2], peak / size)))
            for step, size, peak in rows
        ],
    )


if __name__ == "__main__":
    main()

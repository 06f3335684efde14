"""Peak memory of exporting a model with over 2 GB of weights, each exporter in its own process."""

import copy
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import torch_dtype_passes as tdp

from .measures import quiet, show, stock_export

WIDTH, LAYERS = 4096, 68


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@torch.no_grad()
def run(name, folder):
    quiet()
    layer = torch.nn.Linear(WIDTH, WIDTH).half()
    layers = [copy.deepcopy(layer) for _ in range(LAYERS)]
    model, args = torch.nn.Sequential(*layers).eval(), (torch.randn(2, WIDTH).half(),)
    path = Path(folder, f"{name}.onnx")
    program = {"stock": stock_export, "ours": tdp.export}[name](model, args, path)
    rows = [
        (
            f"{name}: export",
            peak_gigabytes(),
            f"{Path(f'{path}.data').stat().st_size / 2**30:.2f} GB of weights",
        )
    ]
    if name == "ours":
        legal = tdp.legalize(program, tdp.Target(unsupported_dtypes=[torch.float16]))
        legal.save(path, external_data=True)
        rows.append(("then legalize and save", peak_gigabytes(), tdp.explain(path).headline))
        verdict = tdp.verify(model, path, args)
        rows.append(("then verify the file", peak_gigabytes(), f"ok={verdict.ok}"))
    return rows


def main():
    rows = []
    for name in ("stock", "ours"):
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as pool:
            rows += pool.submit(run, name, folder).result()
    show(
        ("step", "peak GB", "/ stock", ""),
        [(step, f"{peak:.2f}", f"{peak / rows[0][1]:.2f}", note) for step, peak, note in rows],
    )


if __name__ == "__main__":
    main()

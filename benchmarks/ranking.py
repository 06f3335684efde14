"""python -m benchmarks.ranking: a search that ranks by a backward pass, and by forward runs."""

import contextlib
from unittest import mock

import torch

import torch_dtype_passes as tdp
from torch_dtype_passes.precision.sources.program import ProgramSource

from .measures import quiet, show
from .precision import build

CASES = [
    ("flan-t5-enc", torch.bfloat16, 6e-3),
    ("minilm", torch.bfloat16, 6e-3),
    ("distilgpt2", torch.bfloat16, 2e-3),
    ("distilgpt2-kv", torch.bfloat16, 2e-3),
    ("whisper-enc", torch.float16, 1.2e-3),
    ("resnet18", torch.float16, 1.2e-3),
]


def shares(name, dtype, tolerance):
    model, args, _ = build(name)
    program = torch.export.export(model, args)
    without_gradients = mock.patch.object(ProgramSource, "gradients", return_value=None)
    for ranking in (contextlib.nullcontext(), without_gradients):
        with ranking:
            lowered = tdp.lower_precision(program, dtype, [args], tolerance, progress=False)
        yield f"{tdp.explain(lowered).lowering.matmul_share:.1%}"


if __name__ == "__main__":
    quiet()
    with torch.no_grad():
        rows = [(*map(str, case), *shares(*case)) for case in CASES]
    show(("model", "dtype", "tolerance", "matmul in half, backward", "forward"), rows)

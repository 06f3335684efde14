"""python -m benchmarks.attention_forms: every form of attention that eager takes, at each opset."""

import argparse
import collections
import itertools
import math
import random
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.strict_runner import StrictRunner

from .measures import quiet, show

# The leading axes of the query, the key and the value.
HEADS = {
    "plain": ((2, 4), (2, 4), (2, 4)),
    "one head": ((2, 1), (2, 1), (2, 1)),
    "grouped": ((2, 4), (2, 2), (2, 2)),
    "grouped by one": ((2, 4), (2, 4), (2, 4)),
    "grouped unevenly": ((2, 4), (2, 2), (2, 1)),
    "one key head": ((2, 4), (2, 1), (2, 1)),
    "one query head": ((2, 1), (2, 4), (2, 4)),
    "shared keys": ((2, 4), (1, 4), (1, 4)),
    "shared queries": ((1, 4), (2, 4), (2, 4)),
    "keys of a lower rank": ((2, 4), (4,), (4,)),
    "rank 2": ((), (), ()),
    "rank 3": ((2,), (2,), (2,)),
    "rank 5": ((3, 2, 4), (3, 2, 4), (3, 2, 4)),
}
# An axis in capitals has the size of the scores' axis there, and one that is "1" broadcasts.
MASKS = [
    "none",
    "causal",
    "K",
    "QK",
    "1K",
    "Q1",
    "HQK",
    "H1K",
    "BHQK",
    "B1QK",
    "1HQK",
    "B11K",
    "BHQ1",
]
LENGTHS = [(5, 5), (3, 6), (6, 3), (1, 4)]
DTYPES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-5, torch.float64: 1e-10}


class Form(NamedTuple):
    heads: str
    mask: str
    is_bool: bool
    lengths: tuple[int, int]
    scale: float | None
    dtype: torch.dtype
    is_dynamic: bool
    opset: int
    target: str


def forms(seed, opsets=(18, 20, 23, 24, 25)):
    """Each layout of heads with each mask at each opset. The rest is drawn."""
    rng = random.Random(seed)
    for heads, mask, opset in itertools.product(HEADS, MASKS, opsets):
        drawn = (
            [True, False],
            LENGTHS,
            [None, None, None, 0.3, 2, -0.3],
            list(DTYPES),
            [True, False, False],
        )
        target = rng.choice(["onnx", "onnxruntime-cpu"])
        yield Form(heads, mask, *map(rng.choice, drawn), opset, target)


class Attend(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        self.options = {
            "is_causal": form.mask == "causal",
            "scale": form.scale,
            "enable_gqa": form.heads.startswith("grouped"),
        }

    def forward(self, *tensors):
        return scaled_dot_product_attention(*tensors, **self.options)


def inputs_of(form):
    leading, (queries, keys) = HEADS[form.heads], form.lengths
    sizes = (queries, 8), (keys, 8), (keys, 6)
    args = [torch.randn(*a, *b).to(form.dtype) for a, b in zip(leading, sizes, strict=True)]
    if form.mask in ("none", "causal"):
        return tuple(args)
    scores = 2, 4, *leading[0], queries, keys
    shape = [1 if a == "1" else n for a, n in zip(form.mask[::-1], scores[::-1], strict=False)]
    keep = torch.rand(shape[::-1]) > 0.4
    bias = torch.randn(keep.shape).masked_fill(~keep, -math.inf).to(form.dtype)
    return *args, keep if form.is_bool else bias


def outcome(form):
    """Which ops compute it rightly. Raises if they do not."""
    model, args = Attend(form).eval(), inputs_of(form)
    try:
        model(*args)
    except (IndexError, RuntimeError):
        return "eager refuses it"
    want = model(*(arg.double() if arg.is_floating_point() else arg for arg in args))
    axes = tuple(
        {i: torch.export.Dim.AUTO for i, n in enumerate(a.shape[:-1]) if n > 1} for a in args
    )
    shapes = (axes,) if form.is_dynamic else None
    options = {"opset_version": form.opset, "target": form.target, "dynamic_shapes": shapes}
    program = tdp.export(model, args, **options)
    loads = form.target != "onnx" or form.dtype != torch.bfloat16
    for run in [StrictRunner(program.model), *[program] * loads]:
        tolerance = 3 * DTYPES[form.dtype]
        torch.testing.assert_close(run(*args)[0].double(), want, rtol=tolerance, atol=tolerance)
    is_fused = any(node.op_type == "Attention" for node in program.model.graph)
    return "the Attention op" if is_fused else "plain ops"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--opsets", type=int, nargs="+", default=[18, 20, 23, 24, 25])
    options = parser.parse_args()
    quiet()
    torch.manual_seed(options.seed)
    counts = collections.Counter()
    for form in forms(options.seed, options.opsets):
        try:
            counts[form.opset, outcome(form)] += 1
        except Exception as error:
            counts[form.opset, "wrong or failed"] += 1
            print(form, " ".join(str(error).split())[:250], flush=True)
    show(("opset", "outcome", "forms"), [(*key, count) for key, count in sorted(counts.items())])


if __name__ == "__main__":
    main()

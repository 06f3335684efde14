"""How each pass's time grows with ten times the nodes, as a chain and as a wide graph."""

import argparse
import statistics
import sys

import torch
from torch.onnx import ONNXProgram

import torch_dtype_passes as tdp
from torch_dtype_passes.compat.tracing_lock import graph_work

from .measures import quiet, show, timed


class Chain(torch.nn.Module):
    def __init__(self, nodes):
        super().__init__()
        self.steps = nodes // 3

    def forward(self, x, n):
        for _ in range(self.steps):
            x = (x * n).tanh() @ x
        return x


class Wide(Chain):
    def forward(self, x, n):
        # Each branch reads its own row, or the optimizer would merge them.
        return torch.stack([(x * n[step]).sin() for step in range(self.steps)])


def passes(kind, nodes):
    rows = nodes // 3 if kind is Wide else 4
    args = (torch.rand(4, 4) / 4, torch.ones(rows, 4, dtype=torch.int16))
    with graph_work():
        single = torch.export.export(kind(nodes), args)
        half = torch.export.export(kind(nodes), (args[0].bfloat16(), args[1]))
    program, module = tdp.export(half), half.module()
    return {
        "infer_dtypes": lambda: tdp.infer_dtypes(half),
        "promote_types": lambda: tdp.promote_types(half),
        "promote_types, opmath": lambda: tdp.promote_types(half, True),
        "PromoteTypes, opmath": lambda: tdp.PromoteTypes(True)(module),
        "lower_precision": lambda: tdp.lower_precision(
            single, torch.float16, [args], 0.5, progress=False
        ),
        "legalize": lambda: tdp.legalize(ONNXProgram(program.model, None), "onnxruntime-cpu"),
        "explain": lambda: tdp.explain(program),
        "verify": lambda: tdp.verify(half, program),
        "export": lambda: tdp.export(half),
    }


def mean_seconds(small, large):
    """Ten small runs surround each large one, so that a busy moment hits both sizes alike."""
    shorts, longs = [], []
    while sum(longs) < 3:
        shorts += [timed(small)[1] for _ in range(5)]
        longs.append(timed(large)[1])
        shorts += [timed(small)[1] for _ in range(5)]
    return statistics.mean(shorts), statistics.mean(longs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1020)
    parser.add_argument("--only", default="", help="the passes whose names begin so")
    options = parser.parse_args()
    nodes = options.nodes
    quiet()
    for run in passes(Chain, 30).values():  # Imports and caches, off the clock.
        run()
    rows = []
    for kind in (Chain, Wide):
        small, large = passes(kind, nodes), passes(kind, 10 * nodes)
        for name in (name for name in small if name.startswith(options.only)):
            short, long = mean_seconds(small[name], large[name])
            rows.append((kind.__name__, name, f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}"))
            print(*rows[-1], file=sys.stderr)
    show(("graph", "pass", f"{nodes} nodes, s", f"{10 * nodes} nodes, s", "ratio"), rows)


if __name__ == "__main__":
    main()

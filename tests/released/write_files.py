"""Wrote the files in this folder, run from a checkout of commit 09d3ad3. Never run it again here.

They stand for what users stored with that release.
"""

import inspect
import json
import re
import sys
from pathlib import Path

import torch

import torch_dtype_passes as tdp
from torch_dtype_passes.cli.arguments import build_parser


class Mixed(torch.nn.Module):
    """Has casts of six reasons."""

    def __init__(self):
        super().__init__()
        self.linear, self.tanh = torch.nn.Linear(4, 4), torch.nn.Tanh()

    def forward(self, x, counts):
        with torch.autocast("cpu", dtype=torch.float16):
            y = self.linear(x)
        y = self.tanh(torch.celu(y + counts)) * 1e-5
        return y.float(), counts.sum(), torch.arange(4, dtype=torch.float16) * counts


class Overflowing(torch.nn.Module):
    def forward(self, x):
        return x * x / x


def captured(model, *args, **options):
    """With file names in place of paths."""
    program = torch.export.export(model.eval(), args, **options)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if trace := node.meta.get("stack_trace"):
                node.meta["stack_trace"] = re.sub(r'File "[^"]*/', 'File "', trace)
    return program


def describe_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def describe_commands(parser):
    commands = next(action for action in parser._actions if action.dest == "command").choices
    return {
        name: {
            " ".join(a.option_strings) or a.dest: [a.nargs, a.required, repr(a.default), a.choices]
            for a in command._actions
        }
        for name, command in commands.items()
    }


def write(folder):
    torch.manual_seed(0)
    rows = {0: torch.export.Dim("rows", max=64)}
    mixed = captured(
        Mixed(), torch.randn(2, 4), torch.arange(8).view(2, 4), dynamic_shapes=(rows, rows)
    )
    promoted = tdp.promote_types(mixed, tdp.Opmath(modules=["tanh"]))

    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    layers[2].weight.data *= 1e6
    x = torch.randn(3, 4)
    lowered = tdp.lower_precision(captured(layers, x), torch.float16, [(x,)])
    overflowing = captured(torch.nn.Sequential(Overflowing()), torch.tensor([300.0, 1.0]).half())

    for name, program in {
        "promoted": promoted,
        "lowered": lowered,
        "overflowing": overflowing,
    }.items():
        pt2, onnx = folder / f"{name}.pt2", folder / f"{name}.onnx"
        torch.export.save(program, pt2)
        tdp.export(program, f=onnx, target="onnxruntime-cpu", external_data=False)
        reports = {
            "pt2.explain": tdp.explain(torch.export.load(pt2)),
            "onnx.explain": tdp.explain(onnx),
            "verify": tdp.verify(torch.export.load(pt2), onnx),
        }
        for kind, report in reports.items():
            (folder / f"{name}.{kind}.json").write_text(report.to_json() + "\n")

    public = {name: getattr(tdp, name) for name in tdp.__all__ if name != "DtypeError"}
    verdict = reports["verify"]
    results = [verdict, verdict.first_divergence, verdict.outputs[0], verdict.layers[0]]
    results += [tdp.explain(promoted), tdp.explain(promoted).casts[0]]
    interface = {
        "signatures": {name: describe_signature(item) for name, item in public.items()},
        "results": {type(r).__name__: [n for n in dir(r) if n[0] != "_"] for r in results},
        "commands": describe_commands(build_parser()),
    }
    text = re.sub(
        r"\[[^\[\]{}]*\]", lambda row: " ".join(row[0].split()), json.dumps(interface, indent=1)
    )
    (folder / "interface.json").write_text(text + "\n")

    with (folder / "examples.md").open("w") as examples:
        print("# The examples in the released manual", file=examples)
        for page in [Path("README.md"), *sorted(Path("docs").glob("*.md"))]:
            if blocks := re.findall(r"^```python\n.*?^```", page.read_text(), re.S | re.M):
                print(f"\n## {page.name}", *blocks, sep="\n\n", file=examples)


if __name__ == "__main__":
    write(Path(sys.argv[1]))

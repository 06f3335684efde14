"""Our time beside stock's, on a 16-layer Llama and on other models, all in float16."""

import argparse
import copy

import torch
from torch.onnx._internal.exporter import _fx_passes, _registration

import torch_dtype_passes as tdp

from . import models
from .measures import median_seconds, quiet, show, stock_export


def promotion(dynamic, repeats):
    model, args, options = models.build("tiny-llama", "fp16", dynamic, layers=16)
    registry = _registration.ONNXRegistry.from_torchlib()
    decomposed = _fx_passes.decompose_with_registry(
        torch.export.export(model, args, **options), registry
    )
    # The stock pass edits in place. Its copies are made off the clock; ours is on it.
    copies = [copy.deepcopy(decomposed.graph_module) for _ in range(repeats)]
    times = median_seconds(
        [
            lambda: _fx_passes.insert_type_promotion_nodes(copies.pop()),
            lambda: tdp.promote_types(decomposed),
        ],
        repeats,
    )
    return f"promote_types, {len(decomposed.graph.nodes)} nodes" + ", dynamic" * dynamic, *times


def export(name, model, args, options, repeats):
    runs = [
        lambda: stock_export(model, args, **options),
        lambda: tdp.export(model, args, **options),
    ]
    return name, *median_seconds(runs, repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    quiet()
    small = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).half().eval()
    rows = [export("repeated export, small model", small, (torch.ones(2, 8).half(),), {}, 7)]
    for dynamic in (False, True):
        rows.append(promotion(dynamic, 5))
        llama = models.build("tiny-llama", "fp16", dynamic, layers=16)
        rows.append(export("export, Llama" + ", dynamic" * dynamic, *llama, repeats))
    rows.append(export("export, MiniLM", *models.build("minilm", "fp16"), repeats))
    resnet, args, _ = models.build("resnet18", "fp16")
    for module in resnet.modules():  # Its residual sums are in place already.
        if isinstance(module, torch.nn.ReLU):
            module.inplace = True
    rows.append(export("export, ResNet-18 with in-place ops", resnet, args, {}, repeats))
    show(
        ("measure", "stock s", "ours s", "ours / stock", "stock / ours"),
        [
            (name, *(f"{n:.2f}" for n in (stock, ours, ours / stock, stock / ours)))
            for name, stock, ours in rows
        ],
    )


if __name__ == "__main__":
    main()

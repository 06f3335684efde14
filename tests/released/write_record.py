"""Writes the record of a lowering, as commit 2b57cd4 stores it. Run it with that commit's code."""

import json
from pathlib import Path

import torch
from torch import nn

import torch_dtype_passes as tdp

if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)).eval()
    model[0].weight.data *= 1e5
    lowered = tdp.lower_precision(model, torch.float16, [torch.randn(2, 4)], rescale=True)
    for node in lowered.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of this machine.
    folder = Path(__file__).parent
    torch.export.save(lowered, folder / "recorded.pt2")
    tdp.export(lowered, f=folder / "recorded.onnx", external_data=False)
    record = json.dumps(tdp.explain(lowered).to_dict()["lowering"], indent=1)
    (folder / "recorded.lowering.json").write_text(record + "\n", encoding="utf-8")

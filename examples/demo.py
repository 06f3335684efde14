"""Exports a small mixed-dtype model with the stock exporter and with this library."""

import logging
import warnings

import torch

import torch_dtype_passes as tdp


class Mixed(torch.nn.Module):
    def forward(self, x, counts, precise):
        return {
            "half * 1e5": x * 1e5,
            "half == 0.1": x == 0.1,
            "half.sum()": x.sum(),
            "int ** half": counts**x,
            "int64 // 3": torch.div(counts + 2**40, 3, rounding_mode="floor"),
            "double * 0.1": precise * 0.1,
        }


def describe(tensor):
    return f"{tensor.flatten()[0].item():.12g} {str(tensor.dtype).removeprefix('torch.')}"


def compare():
    model = Mixed().eval()
    args = (torch.tensor([0.1]).half(), torch.tensor([5]), torch.tensor([1.0]).double())
    stock = torch.onnx.export(model, args, verbose=False)
    ours = tdp.export(model, args, target="onnxruntime-cpu")

    print(f"{'':14}{'eager':26}{'torch.onnx.export':34}torch_dtype_passes")
    for (name, eager), *results in zip(
        model(*args).items(), stock(*args), ours(*args), strict=True
    ):
        cells = []
        for result in results:
            tolerance = 2 * torch.finfo(eager.dtype).eps if eager.is_floating_point() else 0
            is_right = result.dtype == eager.dtype and result.allclose(eager, tolerance, 0)
            cells.append(f"{'ok' if is_right else 'WRONG':6}{describe(result)}")
        print(f"{name:14}{describe(eager):26}{cells[0]:34}{cells[1]}")
    print(f"\n{tdp.explain(ours)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    compare()

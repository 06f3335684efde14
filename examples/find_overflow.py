"""Finds a float16 overflow that onnxruntime's CPU provider hides, and writes report.html."""

import torch
from torch import nn

import torch_dtype_passes as tdp


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.gain = gain

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, -1)
        mixed = nn.functional.scaled_dot_product_attention(q * self.gain, k * self.gain, v)
        return x + self.out(mixed.squeeze(1))


def main():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.layers = nn.Sequential(Block(1), Block(2), Block(400), Block(300))
    model, args = model.half().eval(), (torch.randn(2, 8, 32).half(),)

    verdict = tdp.verify(model, tdp.export(model, args), args)
    print(verdict)
    verdict.to_html("report.html")

    print(tdp.verify(model, tdp.export(model, args, opmath=verdict.remedy.opmath), args))


if __name__ == "__main__":
    main()

"""A small BERT as the TorchScript exporter wrote it at opset 11, with its norms written out."""

import functools
import io

import onnx
import torch
from torch import nn

WIDTH, HEADS = 32, 4
FEEDS = {
    "ids": torch.tensor([[5, 9, 3, 7, 1, 2], [4, 8, 6, 0, 0, 0]]),
    "mask": torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]]),
}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH) for _ in range(6)
        )
        self.first, self.second = nn.LayerNorm(WIDTH, 1e-12), nn.LayerNorm(WIDTH, 1e-12)

    def forward(self, x, mask):
        def heads(y):
            return y.view(*y.shape[:2], HEADS, WIDTH // HEADS).permute(0, 2, 1, 3)

        scores = heads(self.q(x)) @ heads(self.k(x)).transpose(-1, -2) / (WIDTH // HEADS) ** 0.5
        mixed = ((scores + mask).softmax(-1) @ heads(self.v(x))).permute(0, 2, 1, 3)
        x = self.first(self.out(mixed.reshape(*mixed.shape[:2], WIDTH)) + x)
        return self.second(self.down(nn.functional.gelu(self.up(x))) + x)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(10, WIDTH), nn.LayerNorm(WIDTH, 1e-12)
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, ids, mask):
        mask = (1.0 - mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
        x = self.norm(self.table(ids))
        for layer in self.layers:
            x = layer(x, mask)
        return x


@functools.cache
def _module():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = Bert().eval().requires_grad_(False)
        for weight in module.parameters():
            weight += 0.05 * torch.randn_like(
                weight
            )  # Or the exporter would merge the norms' ones.
    return module


def want(feeds):
    return _module()(**feeds)


def legacy_bert():
    axes, file = {name: {0: "batch", 1: "length"} for name in FEEDS}, io.BytesIO()
    options = {"input_names": list(FEEDS), "dynamic_axes": axes, "opset_version": 11}
    torch.onnx.export(_module(), (*FEEDS.values(),), file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())

"""Graphs that WebGPU's shaders get wrong, for the tests with those shaders and without."""

import numpy as np
from helpers import parse_graph
from torch import nn

MISREAD_CONVOLUTIONS = {
    "nine channels": (lambda: nn.Conv2d(9, 8, 3, padding=1), (1, 9, 6, 6)),
    "pointwise, padded": (lambda: nn.Conv1d(6, 4, 1, padding=1), (2, 6, 5)),
    "pointwise, after a pad": (
        lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 2)), nn.Conv2d(6, 4, 1)),
        (1, 6, 3, 3),
    ),
    "as large as its input": (lambda: nn.Conv2d(4, 4, 2, padding="same"), (1, 4, 2, 2)),
    "groups of six": (lambda: nn.Conv2d(4, 12, 3, groups=2), (1, 4, 5, 5)),
    "groups of one": (lambda: nn.ConvTranspose1d(4, 2, 3, groups=2, bias=False), (2, 4, 5)),
}

# A file's other ways to pad the end only: the graph's body, and its kernel's size.
END_PADDINGS = {
    "auto_pad": ('c = Cast<to=1>(x) y = Conv<auto_pad="SAME_UPPER">(c, w)', 2),
    "across a cast": ("p = Pad(x, pads) c = Cast<to=1>(p) y = Conv(c, w)", 1),
}


def padded_at_the_end(form):
    body, size = END_PADDINGS[form]
    weight = np.random.default_rng(0).normal(size=(4, 4, size, size)).astype(np.float32)
    text = f"g (float16[1,4,2,2] x) => (float[?,?,?,?] y) {{ {body} }}"
    return parse_graph(text, w=weight, pads=np.int64([0, 0, 0, 0, 0, 0, 1, 2]))


def backward_slice(starts, ends, steps, dtype=np.int64):
    bounds = {"starts": dtype(starts), "ends": dtype(ends), "steps": dtype(steps)}
    text = 'g (float[6,5] x) => (float[?,?] y) { y = Slice(x, starts, ends, "", steps) }'
    return parse_graph(text, **bounds)

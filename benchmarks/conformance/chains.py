"""Short chains of everyday ops. A runtime fuses neighbours, which no single call shows.

Most axes have one size, so that a fusion that takes the wrong axis still runs.
"""

import contextlib
import operator
import random

import torch
import torch.nn.functional as F

from .call import Call

SIZES = [4, 4, 4, 3, 5, 6, 9]
NUMBERS = [0, 1, -1, 0.5, 2, -3, 1e-5, 6]


class Draws:
    """What a step chooses. The same seed gives the same choices in eager and in a capture."""

    def __init__(self, seed, values):
        self.rng, self.values = random.Random(seed), values
        self.size = values[0].shape[-1]

    def of(self, *choices):
        return self.rng.choice(choices)

    def coin(self):
        return self.of(True, False)

    def shuffled(self, items):
        return self.rng.sample(items, len(items))

    def axis(self, x):
        return self.rng.randrange(-x.ndim, x.ndim)

    def weight(self, x, *shape):
        count = torch.Size(shape).numel()
        numbers = [self.rng.gauss(0, 0.5) for _ in range(count)]
        return torch.tensor(numbers, dtype=x.dtype).reshape(shape)

    def operand(self, x):
        """A number, an earlier value, or a weight that broadcasts against ``x``."""
        if self.coin():
            return self.of(*self.of(NUMBERS, self.values))
        shape = [self.of(1, n) for n in x.shape[self.rng.randint(0, x.ndim) :]]
        per_channel = [*x.shape[1:2], *[1] * (x.ndim - 2)]
        return self.weight(x, *self.of(shape, shape, x.shape[-1:], [1, *shape], per_channel))

    def optional_weight(self, x, *shape):
        return self.weight(x, *shape) if self.of(True, True, False) else None


def arithmetic(x, draw):
    apply = draw.of(*2 * [operator.add, operator.mul], operator.sub)
    return apply(*draw.shuffled([x, draw.operand(x)]))


def divide(x, draw):
    positive = abs(draw.operand(x)) + 0.5
    return x / positive if draw.coin() else draw.of(1, 2) / positive * x


def activation(x, draw):
    rectifiers = F.relu, F.relu, F.relu6, F.leaky_relu, F.hardsigmoid, F.hardswish
    return draw.of(*rectifiers, F.gelu, F.silu, torch.tanh, torch.neg)(x)


def clamp(x, draw):
    low, high = sorted([draw.of(*NUMBERS), draw.of(*NUMBERS)])
    return x.clamp(*draw.of((low, high), (low, None), (None, high)))


def gate(x, draw):
    """GELU as models write it out, and what only looks like it."""
    if draw.coin():
        return x * (x * draw.of(1, 1.702, -2)).sigmoid()
    return x * draw.of(0.5, 0.4) * ((x / draw.of(2**0.5, 1.5)).erf() + draw.of(1, 2))


def transpose(x, draw):
    return x.permute(draw.shuffled(range(x.ndim))) if draw.coin() else x.mT


def reshape(x, draw):
    if draw.coin():
        return draw.of(x.unsqueeze, x.flatten, x.squeeze)(draw.axis(x))
    if draw.coin():
        return x.expand(draw.of(1, draw.size), *x.shape)
    return x.reshape(draw.of((-1, x.shape[-1]), x.shape[::-1]))


def pick(x, draw):
    dim = draw.axis(x)
    index = draw.of(*range(x.shape[dim]))
    return x.select(dim, index) if draw.coin() else x.narrow(dim, index, x.shape[dim] - index)


def join(x, draw):
    dim = draw.axis(x)
    if draw.coin():
        return torch.cat(draw.shuffled([*x.chunk(2, dim), draw.of(*draw.values)]), dim)
    rows = [x.select(dim, index) for index in draw.shuffled(range(x.shape[dim]))]
    return torch.stack(rows, draw.axis(x))


def pad(x, draw):
    amounts = [draw.of(0, 1, 1, 2, -1) for _ in range(2 * draw.of(1, 2, 2, 3))]
    return F.pad(x, amounts, *draw.of((), (), (), ("constant", 1), ("reflect",)))


def product(x, draw):
    n = draw.size
    shape = draw.of([n], [n, n], [n, n], [n, n, n], [1, n, n])
    other = draw.weight(x, *shape) if draw.coin() else draw.of(*draw.values)
    return torch.matmul(*draw.shuffled([x, other if draw.coin() else transpose(other, draw)]))


def linear(x, draw):
    weight = draw.weight(x, draw.size, x.shape[-1])
    if x.ndim == 2 and draw.coin():
        factors = {"alpha": draw.of(1, 2), "beta": draw.of(1, 0, -1)}
        return torch.addmm(
            draw.weight(x, draw.of(1, draw.size), draw.size), x, weight.t(), **factors
        )
    return F.linear(x, weight, draw.optional_weight(x, draw.size))


def convolve(x, draw):
    rank, groups = x.ndim - 2, draw.of(1, 1, 2, x.shape[1])
    kernel, outputs = [draw.of(1, 2, 3)] * rank, draw.of(x.shape[1], 6, 16)
    options = {"stride": draw.of(1, 1, 2), "padding": draw.of(0, 1), "groups": groups}
    kind = draw.of("conv", "conv", "conv", "conv_transpose")
    first, second = (outputs, x.shape[1]) if kind == "conv" else (x.shape[1], outputs)
    weight, bias = (
        draw.weight(x, first, second // groups, *kernel),
        draw.optional_weight(x, outputs),
    )
    return getattr(F, f"{kind}{rank}d")(x, weight, bias, **options)


def pool(x, draw):
    kind, window = draw.of("max", "avg"), (draw.of(2, 3), draw.of(1, 2), draw.of(0, 0, 1))
    options = {"count_include_pad": draw.coin()} if kind == "avg" else {}
    return getattr(F, f"{kind}_pool{x.ndim - 2}d")(x, *window, ceil_mode=draw.coin(), **options)


def upsample(x, draw):
    return F.interpolate(x, scale_factor=2, mode=draw.of("nearest", "bilinear"))


def batch_norm(x, draw):
    mean, variance, weight, bias = (draw.weight(x, x.shape[1]) for _ in range(4))
    return F.batch_norm(x, mean, variance.abs() + 0.5, weight, bias)


def layer_norm(x, draw):
    shape = x.shape[-draw.of(1, 1, 2) :]
    return F.layer_norm(x, shape, *(draw.optional_weight(x, *shape) for _ in range(2)), 0.1)


def normalize(x, draw):
    """A layer or RMS norm as models write it out, and what only looks like one."""
    dim = draw.of(-1, draw.axis(x))
    centred = x - x.mean(dim, keepdim=True) if draw.coin() else x
    spread = centred.pow(draw.of(2, 2, 2, 4)).mean(dim, keepdim=True) + draw.of(0.1, 1)
    scaled = centred / spread.sqrt() * draw.operand(x)
    return scaled + draw.operand(x) if draw.coin() else scaled


def reduce(x, draw):
    if draw.coin():
        return draw.of(x.softmax, x.log_softmax)(draw.axis(x))
    return draw.of(x.sum, x.mean, x.amax, x.logsumexp)(draw.axis(x), keepdim=draw.coin())


def choose(x, draw):
    mask = draw.of(*draw.values[:2]) > 0
    return torch.where(mask if draw.coin() else ~mask, x, draw.operand(x))


STEPS = [divide, clamp, gate, reshape, pick, join, linear, upsample, layer_norm, reduce, choose]
STEPS += 2 * [activation, pad, pool, batch_norm, normalize]
STEPS += 3 * [arithmetic, transpose, product, convolve]


def _run(steps, *inputs):
    values = list(inputs)
    for step, seed in steps:
        values.append(step(values[-1], Draws(seed, values)))
    return values


def chain(rng, _):
    dtype = rng.choice([torch.float32] * 3 + [torch.float16])
    n = rng.choice(SIZES)
    shapes = [[n] * rank for rank in (1, 2, 2, 3, 3)] + [[1, n, n], [2, n, n, n], [1, 2 * n, n, n]]
    inputs = tuple(torch.randn(rng.choice(shapes), dtype=dtype) for _ in range(2))
    steps, length = [], rng.randint(2, 5)
    for _ in range(50):
        longer = [*steps, (rng.choice(STEPS), rng.getrandbits(32))]
        with contextlib.suppress(Exception):  # The step does not fit the shape.
            steps = longer if 0 < _run(longer, *inputs)[-1].numel() <= 4096 else steps
        if len(steps) == length:
            break
    shown = rng.choice([[-1], [-1], [-1], [-1, -2]])

    def function(*tensors):
        values = _run(steps, *tensors)
        return [values[index] for index in shown]

    name = ", ".join(step.__name__ for step, _ in steps)
    noise = torch.finfo(dtype).eps * max(x.abs().max().item() for x in _run(steps, *inputs))
    return Call(f"chain of {name}", function, inputs, {}, is_composite=True, noise=noise)

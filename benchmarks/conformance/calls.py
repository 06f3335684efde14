"""Draws calls. A seed and an index name a call for good, so any one can be replayed."""

import functools
import random
import re
import warnings
from dataclasses import dataclass

import torch
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils import _pytree as pytree

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOATS]

# Ops of several operands that OpInfo does not class as binary, and how many operands promote.
N_ARY = {
    "where": 2, "clamp": 3, "lerp": 3, "addcmul": 3, "addcdiv": 3, "masked_fill": 2, "cat": 3,
    "stack": 3, "hstack": 3, "vstack": 3, "dstack": 3, "column_stack": 3, "isin": 2, "outer": 2,
    "nn.functional.mse_loss": 2, "nn.functional.l1_loss": 2, "nn.functional.smooth_l1_loss": 2,
}  # fmt: skip
# Reductions and scans that OpInfo does not class as reductions.
ALONG_DIM = "softmax log_softmax cumsum cumprod logsumexp logcumsumexp aminmax var_mean std_mean"
# Their results are random, uninitialized, or not defined where indices repeat.
UNCOMPARABLE = re.compile(
    r"""dropout|rrelu|fractional|jiterator|max_unpool|multi_head_attention|rand|bernoulli|normal$
    |multinomial|uniform|cauchy|exponential|geometric|empty|lowrank|resize_""",
    re.VERBOSE,
)


@dataclass
class Call:
    name: str
    function: object
    args: tuple
    kwargs: dict
    is_composite: bool = False  # More than one step of arithmetic, as a layer or a matmul is.

    @property
    def tensors(self):
        return tuple(v for v in pytree.tree_leaves((self.args, self.kwargs)) if torch.is_tensor(v))

    def __call__(self, *tensors):
        remaining = iter(tensors)
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda _: next(remaining), (self.args, self.kwargs)
        )
        return self.function(*args, **kwargs)

    def converted(self, convert):
        """The same call with each tensor and ``dtype=`` argument in the dtype that it maps to."""

        def change(value):
            if torch.is_tensor(value):
                return value.to(convert(value.dtype))
            return convert(value) if isinstance(value, torch.dtype) else value

        return Call(self.name, self.function, *pytree.tree_map(change, (self.args, self.kwargs)))

    def __str__(self):
        def show(value):
            return f"{str(value.dtype)[6:]}{list(value.shape)}" if torch.is_tensor(value) else value

        args, kwargs = pytree.tree_map(show, (self.args, self.kwargs))
        parts = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
        return f"{self.name}({', '.join(parts)})"


@functools.cache
def _families():
    ops = [op for op in opinfo.op_db if not UNCOMPARABLE.search(op.name)]
    functional = [op for op in ops if op.name.startswith("nn.functional.")]
    along = [op for op in ops if op.name in ALONG_DIM.split() and not op.variant_test_name]
    along += [op for op in ops if op.variant_test_name == "reduction_with_dim"]
    reductions = [
        op for op in ops if isinstance(op, opinfo.ReductionOpInfo) and "masked" not in op.name
    ]
    return [
        (20, _binary, [op for op in ops if isinstance(op, opinfo.BinaryUfuncInfo)]),
        (7, _n_ary, [op for op in ops if op.name in N_ARY]),
        (15, _unary, [op for op in ops if isinstance(op, opinfo.UnaryUfuncInfo)]),
        (13, _reduction, reductions + along),
        (20, _sampled, functional),
        (
            25,
            _sampled,
            [op for op in ops if type(op) is opinfo.OpInfo and "nn.functional" not in op.name],
        ),
    ]


def _tensor(rng, dtype, shape=(4, 4), domain=(None, None), nonzero=False):
    low, high = (domain[0] or -9 if domain[0] != 0 else 0), (9 if domain[1] is None else domain[1])
    if dtype == torch.bool:
        return torch.ones(shape, dtype=dtype) if nonzero else torch.rand(shape) < 0.5
    if dtype.is_floating_point:
        scale = rng.choice([1, 1, 1, 0.01, 30]) if domain == (None, None) else 1
        return (torch.empty(shape, dtype=torch.float64).uniform_(low, high) * scale).to(dtype)
    info = torch.iinfo(dtype)
    if domain == (None, None) and rng.random() < 0.25:  # Large enough to wrap and to lose digits.
        low, high = max(info.min + 1, -(2**55)), min(info.max - 1, 2**55)
    values = torch.randint(max(int(low), info.min), int(high) + 1, shape, dtype=dtype)
    return values.masked_fill(values == 0, 1) if nonzero else values


def _operand(rng, *, scalar, nonzero=False, dtype=None):
    kind = rng.choice(["tensor", "tensor", "0-dim", "scalar" if scalar else "tensor"])
    if kind != "scalar":
        return _tensor(
            rng, dtype or rng.choice(DTYPES), (4, 4) if kind == "tensor" else (), nonzero=nonzero
        )
    return rng.choice(
        [True, rng.choice([-3, 2, 3, 7]), rng.uniform(-9, 9), rng.choice([0.1, 1e5, 1e-8])]
    )


def _binary(rng, op):
    first = _operand(rng, scalar=False)
    second = _operand(rng, scalar=op.supports_rhs_python_scalar, nonzero=True)
    kwargs = dict(op.sample_kwargs("cpu", torch.float32, first)[0])
    if op.variant_test_name.endswith(("trunc_rounding", "floor_rounding")):
        kwargs["rounding_mode"] = op.variant_test_name.partition("_")[0]
    if op.name in ("add", "sub", "rsub") and rng.random() < 0.3:
        kwargs["alpha"] = rng.choice([2, 0.3])
    if op.inplace_variant and rng.random() < 0.2:
        in_place = op.inplace_variant
        return Call(
            f"{op.name}_", lambda a, b, **k: in_place(a.clone(), b, **k), (first, second), kwargs
        )
    return Call(op.name, op.op, (first, second), kwargs)


def _n_ary(rng, op):
    mask = torch.rand(4, 4) < 0.5
    if op.name.endswith(("cat", "stack")):
        shape = rng.choice([(4, 4), (4,), ()])
        return Call(
            op.name, op.op, ([_tensor(rng, rng.choice(DTYPES), shape) for _ in range(3)],), {}
        )
    shared = rng.choice(DTYPES) if op.name == "lerp" else None
    shape = (4,) if op.name == "outer" else (4, 4)
    first = _tensor(rng, shared or rng.choice(DTYPES), shape)
    rest = [
        _operand(rng, scalar=True, nonzero=True, dtype=shared) for _ in range(N_ARY[op.name] - 1)
    ]
    if op.name == "outer":
        rest = [_tensor(rng, rng.choice(DTYPES), shape)]
    if op.name == "isin":
        promoted = first.to(torch.result_type(first, rest[0]))
        if promoted.unique().numel() < first.unique().numel():
            raise ValueError("eager takes elements that promotion made equal for matches")
    if op.name in ("where", "masked_fill"):
        return Call(op.name, op.op, (first, mask, *rest), {})
    kwargs = (
        {"value": rng.choice([2, 0.3])} if op.name.startswith("addc") and rng.random() < 0.5 else {}
    )
    return Call(op.name, op.op, (first, *rest), kwargs)


def _unary(rng, op):
    dtype = rng.choice(DTYPES)
    x = _tensor(rng, dtype, rng.choice([(4, 4), (4, 4), ()]), tuple(op.domain))
    return Call(op.name, op.op, (x,), dict(op.sample_kwargs("cpu", dtype, x)[0]))


def _reduction(rng, op):
    kwargs = {"dim": 1} if rng.random() < 0.7 else {}
    if rng.random() < 0.4:
        kwargs["dtype"] = rng.choice(DTYPES)
    if op.name == "linalg.vector_norm":
        kwargs["ord"] = rng.choice([0, 1, 2, 3, 0.5, float("inf")])
    return Call(op.name, op.op, (_tensor(rng, rng.choice(DTYPES), (3, 8)),), kwargs)


def _sampled(rng, op):
    """One of OpInfo's own samples."""
    dtype = rng.choice(FLOATS if rng.random() < 0.75 else DTYPES)
    sample = rng.choice(list(op.sample_inputs("cpu", dtype, set_seed=False)))
    if sample.kwargs.get("dropout_p"):
        raise ValueError("the result is random")
    if (
        op.name in ("topk", "sort", "argsort")
        and sample.input.unique().numel() < sample.input.numel()
    ):
        raise ValueError("equal values may come in any order")
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, torch.clone, ((sample.input, *sample.args), dict(sample.kwargs))
    )
    return Call(op.name.replace("nn.functional", "F"), op.op, args, kwargs, is_composite=True)


def draw(seed, index):
    """A call that eager accepts."""
    rng = random.Random(f"{seed}:{index}")
    families = _families()
    _, build, ops = rng.choices(families, [weight for weight, _, _ in families])[0]
    while True:
        op = rng.choice(ops)
        for _ in range(8):
            torch.manual_seed(rng.getrandbits(32))
            random.seed(rng.getrandbits(32))  # Some of OpInfo's samples draw from it.
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    call = build(rng, op)
                    results = pytree.tree_leaves(call(*(t.clone() for t in call.tensors)))
            except Exception:  # Eager refuses this mix, so draw another.
                continue
            tensors = (*results, *call.tensors)
            if results and all(torch.is_tensor(t) and t.layout == torch.strided for t in tensors):
                return call

"""Draws calls. A seed and an index name a call for good, so any one can be replayed."""

import contextlib
import functools
import math
import random
import re
import warnings
from dataclasses import replace

import torch
from torch.testing._internal import common_methods_invocations as opinfo
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

from .call import FLOATS, HALVES, Call
from .chains import chain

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
RANDOM = re.compile(
    r"""dropout|rrelu|fractional|max_unpool|rand|bernoulli|normal$
    |multinomial|uniform|cauchy|exponential|geometric|empty|lowrank|resize_""",
    re.VERBOSE,
)
RANDOM_LAYERS = "Dropout|Fractional|RReLU|Unpool"
# Equal values may come in any order, and a repeated index may be written in any order.
SORTING = ("topk", "sort", "argsort")
ORDERING = re.compile("argmax|argmin|amax|amin")  # ONNX leaves open what these do with NaN.
WRITING = re.compile("scatter|put|index_copy")
# LAPACK can crash the process on a matrix that is not finite.
SPECTRAL = re.compile(r"eig|svd|lstsq|pinv|matrix_rank|cond|matrix_norm|^(linalg\.)?norm$")


@functools.cache
def _families(only=""):
    """Each family's weight, how it builds a call, and the ops that it draws from."""
    entries = [op for op in opinfo.op_db if re.search(only, op.name)]
    ops = [op for op in entries if not RANDOM.search(op.name)]
    along = [op for op in ops if op.name in ALONG_DIM.split() and not op.variant_test_name]
    along += [op for op in ops if op.variant_test_name == "reduction_with_dim"]
    reductions = [
        op for op in ops if isinstance(op, opinfo.ReductionOpInfo) and "masked" not in op.name
    ]
    # Layers count three times: they are what autocast lists, and what models are made of.
    mostly_layers = ops + 2 * [op for op in ops if op.name.startswith("nn.functional.")]
    layers = [
        info
        for info in module_db
        if re.search(only, info.name) and not re.search(RANDOM_LAYERS, info.name)
    ]
    families = {
        "binary": (14, _binary, [op for op in ops if isinstance(op, opinfo.BinaryUfuncInfo)]),
        "n-ary": (5, _n_ary, [op for op in ops if op.name in N_ARY]),
        "unary": (8, _unary, [op for op in ops if isinstance(op, opinfo.UnaryUfuncInfo)]),
        "reduction": (8, _reduction, reductions + along),
        "cpu-autocast": (6, functools.partial(_under_autocast, device="cpu"), mostly_layers),
        "cuda-autocast": (6, functools.partial(_under_autocast, device="cuda"), mostly_layers),
        "dynamic": (12, _dynamic, mostly_layers),
        "float64-default": (6, _float64_default, ops),
        "op_db": (0, _sampled, entries),
        "narrow": (0, _in_a_narrow_dtype, entries),
        "size-one": (0, _from_size_one, ops),
        "layers": (0, _layer, layers),
        "chains": (0, chain, [None]),
        "non-finite": (0, _non_finite, [op for op in ops if not SPECTRAL.search(op.name)]),
    }
    return {name: family for name, family in families.items() if family[2]}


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


def _sampled(rng, op, dtype=None):
    """One of OpInfo's own samples."""
    dtype = dtype or rng.choice(FLOATS if rng.random() < 0.75 else DTYPES)
    sample = rng.choice(list(op.sample_inputs("cpu", dtype, set_seed=False)))
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, torch.clone, ((sample.input, *sample.args), dict(sample.kwargs))
    )
    is_random = bool(RANDOM.search(op.name) or kwargs.get("dropout_p") or kwargs.get("training"))
    name = op.name.replace("nn.functional", "F")
    return Call(name, op.op, args, kwargs, is_composite=True, is_random=is_random)


def _in_a_narrow_dtype(rng, op):
    """Many ONNX ops lack these."""
    return _sampled(rng, op, rng.choice([torch.bfloat16] * 3 + DTYPES[:4]))


def _under_autocast(rng, op, device):
    """Operands are float32 or half, as weights and activations are."""
    call, dtype = _sampled(rng, op, torch.float32), rng.choice(HALVES)
    tensors = [
        t.to(dtype) if t.dtype == torch.float32 and rng.random() < 0.5 else t for t in call.tensors
    ]
    return replace(call.with_tensors(tensors), autocast=(device, dtype))


def _dynamic(rng, op):
    """Every axis of one size is dynamic, and is run at other sizes too."""
    call = _sampled(rng, op)
    return _with_sizes(call, _at_other_sizes(rng, call))


def _with_sizes(example, others, **options):
    """Raises if eager takes none of the other calls, or torch cannot capture this one."""
    taken = []
    for other in others:
        with contextlib.suppress(Exception):
            taken += [other] if _is_comparable(other) else []
    call = replace(example, resized=(taken[0], *taken[1:]), **options)
    call.capture()
    return call


def _at_other_sizes(rng, call):
    """The first of these calls has size 1."""
    size = rng.choice([n for tensor in call.tensors for n in tensor.shape if n > 1])
    larger = [] if WRITING.search(call.name) else [size + 1, 2 * size + 1]
    lengths = dict.fromkeys([1, 2, size - 1, *larger])
    return [_resized(call, size, length) for length in lengths if length != size]


def _resized(call, size, length):
    picks = (torch.arange(length) % size).sort().values  # Sorted operands stay so.

    def resized(tensor):
        for axis in (axis for axis, n in enumerate(tensor.shape) if n == size):
            tensor = tensor.index_select(axis, picks)
        return tensor

    other = call.with_tensors(map(resized, call.tensors))
    if other.kwargs.get("sorter") is not None:  # Resized, it would no longer sort anything.
        other.kwargs["sorter"] = other.args[0].argsort()
    return other


def _from_size_one(rng, op):
    """The example has size 1 on its dynamic axes, as a batch of one has."""
    call = _sampled(rng, op)
    one, *others = _at_other_sizes(rng, call)
    return _with_sizes(one, [call, *others], as_module=True)


def _layer(rng, info):
    """One of ModuleInfo's own samples, with a dynamic axis."""
    dtype = rng.choice([torch.float32, *HALVES])
    sample = rng.choice(info.module_inputs_func(info, "cpu", dtype, False, training=False))
    built, given = sample.constructor_input, sample.forward_input
    layer = info.module_cls(*built.args, **built.kwargs).to(dtype).eval().requires_grad_(False)
    call = Call(" ".join(repr(layer).split()), layer, given.args, given.kwargs, is_composite=True)
    example, *others = rng.sample(calls := [call, *_at_other_sizes(rng, call)], len(calls))
    return _with_sizes(example, others, as_module=True)


def _float64_default(rng, op):
    dtype = rng.choice([torch.float64, torch.float32, torch.int64, torch.int32, torch.bool])
    return replace(_sampled(rng, op, dtype), default_dtype=torch.float64)


def _non_finite(rng, op):
    """One element is infinite or NaN, as a mask or an overflow leaves it."""
    call = _sampled(rng, op, rng.choice(FLOATS))
    x = next(tensor for tensor in call.tensors if tensor.is_floating_point())
    x[tuple(map(rng.randrange, x.shape))] = rng.choice([math.nan, math.inf, -math.inf])
    return call


def _is_comparable(call):
    is_unstable = call.name in SORTING and not call.kwargs.get("stable")
    values = call.tensors[0] if is_unstable else torch.empty(0)
    if values.unique().numel() < values.numel():
        return False
    if ORDERING.search(call.name) and any(tensor.isnan().any() for tensor in call.tensors):
        return False
    with call.conditions():
        results = call.eager()
    tensors = (*results, *call.tensors)
    are_dense = all(torch.is_tensor(t) and t.layout == torch.strided for t in tensors)
    return bool(results) and are_dense


def draw(seed, index, family=None, only=""):
    """A call that eager accepts. Two in five walk through ``op_db``, so that no entry is missed."""
    rng = random.Random(f"{seed}:{index}")
    families = _families(only)
    if family:
        _, build, ops = families[family]
        op = ops[index % len(ops)]
    elif index % 5 < 2:
        _, build, ops = families["op_db"]
        op = ops[(index // 5 * 2 + index % 5) % len(ops)]
    else:
        choices = list(families.values())
        _, build, ops = rng.choices(choices, [weight for weight, _, _ in choices])[0]
        op = rng.choice(ops)
    for _ in range(100):
        for _ in range(8):
            torch.manual_seed(rng.getrandbits(32))
            random.seed(rng.getrandbits(32))  # Some of OpInfo's samples draw from it.
            # Where eager refuses this mix, draw another.
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                call = build(rng, op)
                if _is_comparable(call):
                    return call
        op = rng.choice(ops)
    raise ValueError("One family has no call of these ops that eager takes. Choose with --family.")

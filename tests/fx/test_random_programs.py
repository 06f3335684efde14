"""Random mixed-dtype programs against eager. `make fuzz` runs these for much longer."""

import contextlib
import operator

import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    DTYPES,
    REASONS,
    Function,
    assert_same,
    aten,
    casts,
    copies,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from test_aliasing import MAKERS
from test_infer_dtypes import assert_agrees_with_export

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.strict_runner import StrictRunner

pytestmark = pytest.mark.filterwarnings("ignore:The Opmath selector")

# Operands are small multiples of a quarter, and these ops round at most once. So every mode has
# eager's very bits at each step, and a comparison cannot tip on a rounding.
BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "rsub": lambda a, b: b - a,
    "gt": operator.gt,
    "eq": operator.eq,
    "le": operator.le,
    "and": operator.and_,
    "xor": operator.xor,
    "maximum": torch.maximum,
    "fmin": torch.fmin,
    "logical_or": torch.logical_or,
    "where": lambda a, b: torch.where(a > 0, a, b),
    "clamp": lambda a, b: a.clamp(min=b),
    "stack": lambda a, b: torch.stack([a, b])[1],
    "fill": lambda a, b: a.masked_fill(a > 1, b),
    "add_": lambda a, b: a.clone().add_(b),
    "copy_": lambda a, b: a.clone().copy_(b),
    "write": lambda a, b: (c := a.clone(), c[0].mul_(b), c + a)[2],
    "cond": lambda a, b: torch.cond(a.sum() > 0, operator.add, operator.mul, (a, b)),
}
UNARY = {
    "neg": torch.neg,
    "abs": torch.abs,
    "relu": F.relu,
    "floor": torch.floor,
    "sign": torch.sign,
    "halve": lambda a: a / 2,
    "floordiv": lambda a: a // 2,
    "mod": lambda a: a % 3,
    "any": torch.any,
    "trunc": lambda a: a.div(2, rounding_mode="trunc"),
    "amax": torch.amax,
    "isnan": torch.isnan,
    "sum": lambda a: (a > 0).sum(0),
    "scan": lambda a: (a < 1).cumsum(0, dtype=a.dtype),
    "size": lambda a: a * a.shape[0],
    "flip": lambda a: a.flip(0),
    "square": torch.square,
    "half": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
    "double": torch.Tensor.double,
    "bool": torch.Tensor.bool,
    "float": torch.Tensor.float,
}
OPMATH = [False, True, tdp.Opmath(ops=[aten.add, aten.mul, aten.abs]), tdp.Opmath(safety=False)]
TARGETS = [
    "onnx",
    CPU,
    tdp.Target(CPU, unsupported_dtypes=[torch.float16, torch.int8, torch.uint8]),
]


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.sampled_from([(4,), (4,), (4, 4), ()]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = torch.randint(-12, 13, shape, generator=generator)
    return (values / 4 if dtype.is_floating_point else values).to(dtype)


def apply(step, values):
    name, first, second = step
    a = values[first % len(values)]
    if name in UNARY:
        return UNARY[name](a)
    return BINARY[name](a, values[second[0] % len(values)] if isinstance(second, tuple) else second)


@st.composite
def programs(draw):
    args = tuple(draw(st.lists(tensors(), min_size=1, max_size=3)))
    operand = st.one_of(
        st.tuples(st.integers(0, 9)),
        st.tuples(st.integers(0, 9)),
        st.sampled_from([True, 2, -3, 0.5]),
    )
    drawn = st.tuples(st.sampled_from([*BINARY, *UNARY]), st.integers(0, 9), operand)
    values, steps = list(args), []
    for step in draw(st.lists(drawn, min_size=2, max_size=8)):
        is_cond = step[0] == "cond"
        try:
            if is_cond and (
                not isinstance(step[2], tuple) or (step[1] - step[2][0]) % len(values) == 0
            ):
                continue
            result = apply(("add", *step[1:]) if is_cond else step, values)
            result = (
                apply(("mul", *step[1:]), values)
                if is_cond and values[step[1] % len(values)].sum() <= 0
                else result
            )
        except (RuntimeError, TypeError, IndexError, NotImplementedError):
            continue  # Eager refuses it.
        # A region of widened ops skips roundings, so keep to values that need none.
        if not result.is_floating_point() or is_exact(step, values, result):
            values.append(result)
            steps.append(step)
    assume(steps)

    def function(*inputs):
        values = list(inputs)
        for step in steps:
            values.append(apply(step, values))
        return tuple(values[len(inputs) :])

    return function, args, steps, tuple(values[len(args) :])


def is_exact(step, values, result):
    if step[0] == "cond":
        return bool(result.abs().max() < 8 and (result * 16).frac().eq(0).all())
    wide = apply(step, [value.double() if value.is_floating_point() else value for value in values])
    return torch.equal(wide.double(), result.double())


def capture(function, args, dynamic=False):
    shapes = (
        (tuple({0: torch.export.Dim.AUTO} if arg.ndim else None for arg in args),)
        if dynamic
        else None
    )
    try:
        return torch.export.export(Function(function), copies(args), dynamic_shapes=shapes)
    except Exception:
        assume(False)  # torch.export refuses some calls that eager accepts.


@settings(max_examples=3 * settings.default.max_examples)
@given(programs(), st.sampled_from(OPMATH), st.booleans())
def test_promotion_keeps_eagers_dtypes_and_values(program, opmath, dynamic):
    function, args, _, want = program
    exported = capture(function, args, dynamic)
    promoted = tdp.promote_types(exported, opmath)
    assert_same(promoted.module()(*copies(args)), want)
    assert_agrees_with_export(promoted)
    assert str(tdp.promote_types(promoted, opmath).graph) == str(promoted.graph)


@given(
    programs(),
    st.sampled_from(OPMATH),
    st.sampled_from(TARGETS),
    st.booleans(),
    st.sampled_from([18, 20, 23]),
)
def test_the_final_onnx_keeps_eagers_dtypes_and_values(program, opmath, target, dynamic, opset):
    function, args, _, want = program
    result = tdp.export(
        capture(function, args, dynamic), opmath=opmath, target=target, opset_version=opset
    )
    onnx.checker.check_model(result.model_proto, full_check=True)
    assert set(casts(result)) <= (REASONS if opmath else REASONS - {"opmath"})
    assert_same(StrictRunner(result.model)(*copies(args)), want)
    if target != "onnx":
        assert_same(result(*copies(args)), want)


WRITES = {
    "add_": lambda view: view.add_(1),
    "neg_": torch.Tensor.neg_,
    "add_ of a wider dtype": lambda view: view.add_(torch.ones(view.shape, dtype=torch.float64)),
    "fill_": lambda view: view.fill_(3),
    "assignment": lambda view: view.__setitem__(0, 2),
    "out": lambda view: torch.mul(view.clone(), 2, out=view),
    "none": lambda view: None,
}


@st.composite
def programs_with_views(draw):
    """Each step takes a view of some value, writes to some value, and reads one in float32."""
    makers = st.sampled_from([name for name in MAKERS if name != "as_strided"])
    place = st.integers(0, 9)
    step = st.tuples(makers, place, st.sampled_from(list(WRITES)), place, place, st.booleans())
    steps = draw(st.lists(step, min_size=1, max_size=4))

    def function(x):
        values, read = [x + 1], []
        for maker, source, write, written, seen, with_grad in steps:
            square = [value for value in values if value.shape == x.shape]
            with contextlib.nullcontext() if with_grad else torch.no_grad():
                values.append(MAKERS[maker](square[source % len(square)]))
                WRITES[write](values[written % len(values)])
            read.append(values[seen % len(values)] + torch.zeros(1))
        return *read, *(value.clone() for value in values)

    x = torch.arange(16).reshape(4, 4).to(draw(st.sampled_from([torch.float16, torch.float32])))
    try:
        return function, x, steps, function(x)
    except RuntimeError:  # Eager refuses some views of a view, and some writes.
        assume(False)


@settings(max_examples=settings.default.max_examples // 3)
@given(programs_with_views(), st.sampled_from(OPMATH))
def test_no_write_through_any_view_is_lost(program, opmath):
    function, x, _, want = program
    exported = capture(function, (x,))
    assert_same(tdp.promote_types(exported, opmath).module()(x), want)
    assert_same(tdp.export(exported, opmath=opmath, target=CPU)(x), want)

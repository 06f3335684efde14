import functools
import json
import math

import pytest
import torch
from helpers import CPU, HALVES, INTEGERS, Function, check_calls, check_export, ints
from torch import special

import torch_dtype_passes as tdp
from scripts import coefficients
from torch_dtype_passes.decompositions.special.polynomials import TABLE
from torch_dtype_passes.runtime.strict_runner import StrictRunner

F32, F64 = torch.float32, torch.float64
EDGES = torch.tensor([0, -0.0, 1, -1, 2, -2, 8, math.inf, math.nan], dtype=F64)
POSITIVE = torch.cat([torch.logspace(-20, 20, 400), torch.linspace(0.01, 12, 1500)]).double()
SIGNED = torch.cat([torch.linspace(-80, 80, 900), torch.logspace(-20, 0, 50)]).double()
NEAR_ONE = 1 - torch.logspace(-16, 0, 400, dtype=F64)
CASES = {
    "lgamma": (torch.lgamma, torch.cat([POSITIVE, 2 * NEAR_ONE, NEAR_ONE, -POSITIVE[:200]])),
    "erfinv": (torch.erfinv, torch.cat([NEAR_ONE, -NEAR_ONE, POSITIVE[:200]])),
    "ndtri": (special.ndtri, torch.cat([NEAR_ONE, torch.logspace(-300, 0, 900, dtype=F64)])),
    "erfcx": (special.erfcx, POSITIVE),
    **{f.__name__: (f, SIGNED) for f in (special.i0, special.i1, special.i0e, special.i1e)},
    **{
        f"polygamma {n}": (functools.partial(torch.polygamma, n), POSITIVE[190:260]) for n in (2, 9)
    },
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 4e-6), (F64, 1e-13)])
def test_each_value_is_right_relative_to_itself(dtype, tolerance):
    def every(*xs):
        return [function(x) for (function, _), x in zip(CASES.values(), xs, strict=True)]

    xs = tuple(torch.cat([x, EDGES]).to(dtype) for _, x in CASES.values())
    got = tdp.export(Function(every), xs, target=CPU)(*xs)
    for name, ours, exact in zip(CASES, got, every(*(x.double() for x in xs)), strict=True):
        tiny = torch.finfo(dtype).tiny
        close = ours.isclose(exact.to(dtype), tolerance, tiny, equal_nan=True)
        assert close.all(), (name, ours[~close], exact[~close])


@pytest.mark.parametrize("dtype", [torch.float16, F32, F64, torch.int32])
@pytest.mark.sweep
def test_the_gamma_family_on_both_sides_of_zero(dtype):
    def family(x):
        poles = x.lgamma(), x.digamma(), x.polygamma(2), x.polygamma(3)
        return *poles, (x + 0.25).polygamma(1), (x.abs() + 2).mvlgamma(2)

    x = torch.tensor([-7.3, -3, -2.4, -0.6, -0.01, 0, 0.01, 0.7, 1, 3.5, 9, 300]).to(dtype)
    check_calls(family, x, *[x[:3]] * (dtype == F32))


@pytest.mark.parametrize("dtype", HALVES)
def test_half_widens_for_safety(dtype):
    x = torch.linspace(0.01, 0.99, 30).to(dtype)
    program = check_export(lambda x, y: (x.erfinv(), y.i0(), special.i1(y)), x, x * -12)
    assert "safety" in {cast.reason for cast in tdp.explain(program)}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, F64])
@pytest.mark.sweep
def test_kaiser_windows(dtype):
    options = [(9,), (1,), (2, False), (40, False), (12, True, 3.0), (5, False, 0.0)]
    check_export(lambda _: [torch.kaiser_window(*o, dtype=dtype) for o in options], torch.ones(1))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.sweep
def test_gcd_takes_enough_steps_for_the_worst_pair(dtype):
    info, worst = torch.iinfo(dtype), (0, 1)
    while sum(worst) <= info.max:
        worst = worst[1], sum(worst)
    a = ints(*worst, 0, 0, 12, max(-18, info.min), info.max, info.max, 99, dtype=dtype)
    b = ints(*worst[::-1], 0, 7, 18, 24, info.min + 2, info.max - 1, 97, dtype=dtype)
    check_export(lambda a, b: (a.gcd(b), a[2:6].lcm(b[2:6]), a[-1].lcm(b[-1])), a, b)


@pytest.mark.parametrize("dtype", [*HALVES, F32, F64])
def test_neighbours_and_exponents_are_exact(dtype):
    def function(x):
        return x.nextafter(x.unsqueeze(1)), *x.frexp()

    info = torch.finfo(dtype)
    sizes = torch.tensor(
        [0, info.tiny * info.eps, info.tiny, 1, 3.3, info.max, math.inf], dtype=F64
    )
    x = torch.cat([sizes, -sizes, EDGES[-1:]]).to(dtype)
    got = StrictRunner(tdp.export(Function(function), (x,), target=CPU).model)(x)
    torch.testing.assert_close(tuple(got), function(x), rtol=0, atol=0, equal_nan=True)


def test_the_sign_of_one_integer_and_the_spherical_bessel_function():
    check_export(lambda n, x: (n.signbit(), special.spherical_bessel_j0(x)), ints(-3)[0], EDGES)


def test_the_lowest_integer_crashes_no_runtime():
    info = torch.iinfo(torch.int64)
    a, b = ints(info.max, info.min, 12), ints(info.min, -1, info.min)
    assert tdp.export(Function(torch.gcd), (a, b), target=CPU)(a, b)[0].tolist() == [1, 1, 4]


@pytest.mark.parametrize("name", ["erfinv_centre", "lgamma", "sine", "i1_far"])
def test_the_table_is_what_its_script_derives(name):
    stored = json.loads(TABLE.read_bytes())
    assert stored.keys() == coefficients.FUNCTIONS.keys()
    assert stored[name] == coefficients.fit(*coefficients.FUNCTIONS[name])

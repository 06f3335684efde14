"""Bool and integer meanings that ONNX lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..rules.lattice import INTEGERS, INTEGRAL, convert_number
from ..rules.schemas import aten
from .registry import Operand, as_tensor, as_tensors, corrects, decomposes


@decomposes(aten.add, dtypes={torch.bool})
def add(a: Operand, b: Operand, alpha: Operand) -> Tensor:
    a, b = as_tensors(a, b)
    return torch.logical_or(a, b if alpha else torch.zeros_like(b))


@decomposes(
    aten.floor, aten.ceil, aten.round, aten.trunc, aten.fix, aten.nan_to_num, dtypes=INTEGRAL
)
def unchanged(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.clone()


@decomposes(aten.isnan, aten.isinf, aten.isposinf, aten.isneginf, dtypes=INTEGRAL)
def never(x: Tensor) -> Tensor:
    return torch.zeros_like(x, dtype=torch.bool)


@decomposes(aten.isfinite, dtypes=INTEGRAL)
def always(x: Tensor) -> Tensor:
    return torch.ones_like(x, dtype=torch.bool)


@corrects(aten.signbit, dtypes=INTEGRAL)
def signbit(x: Tensor) -> Tensor:
    return x < 0  # The stock translation gives a 0-dim tensor an axis.


@decomposes(aten.any, dtypes={torch.uint8})
def any_(x: Tensor, *dim_and_keepdim: Any) -> Tensor:
    return aten.any(x != 0, *dim_and_keepdim).to(torch.uint8)


@decomposes(aten.all, dtypes={torch.uint8})
def all_(x: Tensor, *dim_and_keepdim: Any) -> Tensor:
    return aten.all(x != 0, *dim_and_keepdim).to(torch.uint8)


@decomposes(aten.isclose, dtypes=INTEGRAL)
def isclose(a: Tensor, b: Tensor, rtol: float, atol: float, _: bool) -> Tensor:
    # The stock translation converts both tolerances to the operands' dtype.
    x, y = a.float(), b.float()
    return torch.logical_or(a == b, (x - y).abs() <= (y * rtol).abs() + atol)


@decomposes(aten.square, dtypes=INTEGERS)
def square(x: Tensor) -> Tensor:
    return x * x


@decomposes(aten.pow, dtypes=INTEGRAL)
def power(base: Operand, exponent: Operand) -> Tensor:
    """Raises to a power by squaring.

    Runtimes take Pow through float64, which loses digits and does not wrap.
    """
    if isinstance(exponent, int):
        result = base
        for bit in f"{exponent:b}"[1:]:
            result = result * result * base if bit == "1" else result * result
        return torch.ones_like(base) if exponent == 0 else base.clone() if exponent == 1 else result

    like = base if isinstance(base, Tensor) else exponent
    exponent = as_tensor(exponent, like)
    one = as_tensor(1, like)
    if like.dtype == torch.bool:
        return torch.logical_or(as_tensor(base, like), torch.logical_not(exponent))
    result, factor = one, base
    for position in range(torch.iinfo(like.dtype).max.bit_length()):
        if isinstance(factor, int) and factor == 0:  # An even number's squares soon wrap to 0.
            result = torch.where(exponent >= 1 << position, 0, result)
            break
        result = result * torch.where(exponent // (1 << position) % 2 != 0, factor, one)
        factor = factor * factor
        factor = convert_number(factor, like.dtype) if isinstance(factor, int) else factor
    is_fraction = torch.logical_and(exponent < 0, as_tensor(base, like).abs() != 1)
    return torch.where(is_fraction, 0, result)


@corrects(aten._int_mm)
def int_mm(a: Tensor, b: Tensor) -> Tensor:
    return a.int() @ b.int()


@corrects(aten._weight_int8pack_mm)
def weight_int8pack_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    # The weights are scaled first: a product with the bare integers could overflow float16.
    return torch.nn.functional.linear(x, weight.to(x.dtype) * scales.unsqueeze(1))


def _by_amount(
    x: Operand, amount: Operand, shifted: Callable[[Tensor, Tensor], Tensor], overshifted: Operand
) -> Tensor:
    x, count = as_tensors(x, amount)
    bits = torch.iinfo(x.dtype).bits
    if isinstance(amount, int) and 0 <= amount < bits:
        return shifted(x, as_tensor(convert_number(1 << amount, x.dtype), x))
    in_range = torch.logical_and(count >= 0, count < bits)
    return torch.where(in_range, shifted(x, torch.pow(2, count % bits)), overshifted)


# ONNX shifts only unsigned types, and leaves a shift by the whole width undefined.


@decomposes(aten.bitwise_left_shift, aten.__lshift__, dtypes=INTEGERS)
def left_shift(x: Operand, amount: Operand) -> Tensor:
    return _by_amount(x, amount, torch.mul, 0)


@decomposes(aten.bitwise_right_shift, aten.__rshift__, dtypes=INTEGERS)
def right_shift(x: Operand, amount: Operand) -> Tensor:
    x = as_tensors(x, amount)[0]
    sign = torch.where(x < 0, as_tensor(convert_number(-1, x.dtype), x), 0)

    def shifted(x: Tensor, divisor: Tensor) -> Tensor:
        # The top bit's power of two wraps to a negative number.
        return torch.where(divisor < 0, sign, torch.floor_divide(x, divisor))

    return _by_amount(x, amount, shifted, sign)


@corrects(aten.gcd, dtypes=INTEGERS)
def gcd(a: Tensor, b: Tensor) -> Tensor:
    """Takes Euclid's steps, as many as two Fibonacci numbers of this dtype need.

    No pair needs more.
    """
    a, b = a.abs(), b.abs()
    a, b = a.minimum(b), a.maximum(b)  # The lowest number has no size, and must not be a divisor.
    smaller, larger = 0, 1
    while smaller <= torch.iinfo(a.dtype).max:
        is_done = b == 0
        a, b = torch.where(is_done, a, b), a % torch.where(is_done, 1, b)
        smaller, larger = larger, smaller + larger
    return a


@corrects(aten.lcm, dtypes=INTEGERS)
def lcm(a: Tensor, b: Tensor) -> Tensor:
    divisor = torch.gcd(a, b)
    product = a.abs() // torch.where(divisor == 0, 1, divisor) * b.abs()
    return product.abs() if a.itemsize > 2 else product  # Eager wraps the small dtypes last.

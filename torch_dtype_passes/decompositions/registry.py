"""The decorator that registers a decomposition, and finding the one for a call."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from ..compat.operators import OpOverload, OpOverloadPacket
from ..rules.lattice import FLOATS, INTEGRAL
from ..rules.schemas import overloads, parameters, with_defaults, written_arguments

Function = TypeVar("Function", bound=Callable[..., Any])
Operand = Any  # A tensor, or a Python or symbolic number.

REAL = INTEGRAL | FLOATS
DOUBLE = frozenset({torch.float64})
# The stock translations are written for float32, constants included.
NOT_FLOAT32 = FLOATS - {torch.float32}


@dataclass(frozen=True)
class Decomposition:
    function: Callable[..., Any]
    dtypes: Collection[torch.dtype] | None = None
    when: Callable[[Mapping[str, Any]], bool] | None = None
    # The opset that has the op itself. Before that, only `export` decomposes these.
    whole_from: int | None = None
    # The calls that the op of that opset cannot take.
    even_then: Callable[[Mapping[str, Any]], bool] | None = None
    # The calls that stock cannot write out at an earlier opset.
    stock_fails: Callable[[Mapping[str, Any]], bool] | None = None
    # Eager's answer needs each half result rounded, and runtimes skip roundings unless casts spell
    # them out. So each op widens for safety on its own.
    rounds_each_step: bool = False
    # It only stands in for a wrong or missing translation, so only an export applies it.
    for_onnx: bool = False

    @property
    def covers_floats(self) -> bool:
        """Whether it takes every call in a real float dtype, so the stock one is never needed."""
        return self.when is None and self.dtypes is not None and FLOATS.issubset(self.dtypes)

    def applies(self, dtype: torch.dtype | None, arguments: Mapping[str, Any]) -> bool:
        if self.dtypes is not None and dtype not in self.dtypes:
            return False
        return self.when is None or self.when(arguments)

    def __call__(self, op: OpOverload, arguments: Mapping[str, Any]) -> Any:
        complete = with_defaults(op, arguments)
        keywords = {p.name: complete.pop(p.name) for p in parameters(op).values() if p.keyword_only}
        return self.function(*complete.values(), **keywords)


Decompositions = Mapping[OpOverload, tuple[Decomposition, ...]]
_BUILT_IN: dict[OpOverload, tuple[Decomposition, ...]] = {}


def decomposes(
    *ops: OpOverload | OpOverloadPacket,
    dtypes: Collection[torch.dtype] | None = REAL,
    when: Callable[[Mapping[str, Any]], bool] | None = None,
    whole_from: int | None = None,
    even_then: Callable[[Mapping[str, Any]], bool] | None = None,
    stock_fails: Callable[[Mapping[str, Any]], bool] | None = None,
    rounds_each_step: bool = False,
    for_onnx: bool = False,
) -> Callable[[Function], Function]:
    """Registers a function for calls that compute in ``dtypes`` and satisfy ``when``.

    An op that has no rule has no dtype to compute in, and needs ``dtypes=None``.
    """

    def register(function: Function) -> Function:
        entry = Decomposition(
            function, dtypes, when, whole_from, even_then, stock_fails, rounds_each_step, for_onnx
        )
        for op in (overload for given in ops for overload in overloads(given)):
            if not written_arguments(op):
                _BUILT_IN[op] = (*_BUILT_IN.get(op, ()), entry)
        return function

    return register


def corrects(
    *ops: OpOverload | OpOverloadPacket,
    dtypes: Collection[torch.dtype] | None = REAL,
    when: Callable[[Mapping[str, Any]], bool] | None = None,
) -> Callable[[Function], Function]:
    """Registers a decomposition for calls that the exporter translates wrongly or not at all.

    The function may raise NotImplementedError with the reason why a call cannot be exported, and
    after that a remedy.
    """
    return decomposes(*ops, dtypes=dtypes, when=when, for_onnx=True)


def decompositions_with(
    custom: Mapping[OpOverload, Callable[..., Any]] | None = None,
    opset: int | None = None,
    for_onnx: bool = True,
    keeps_whole: bool = False,
) -> Decompositions:
    """Returns the built-in decompositions that ``opset`` needs, with a user's on top.

    With ``keeps_whole``, an op that only a later opset has is left for stock to write out.
    """

    def needed(entry: Decomposition) -> Decomposition | None:
        if keeps_whole and entry.whole_from and opset and opset < entry.whole_from:
            return entry.stock_fails and replace(entry, when=entry.stock_fails)
        if entry.whole_from is None or (opset and opset < entry.whole_from):
            return entry if for_onnx or not entry.for_onnx else None
        return replace(entry, when=entry.even_then) if opset and entry.even_then else None

    table = {
        op: kept
        for op, found in _BUILT_IN.items()
        if (kept := tuple(filter(None, map(needed, found))))
    }
    for key, function in (custom or {}).items():
        if not isinstance(key, OpOverload | OpOverloadPacket) or not callable(function):
            raise TypeError(
                "decompositions= maps ops such as torch.ops.mylib.op.default to functions; "
                f"got {key!r}: {function!r}."
            )
        table.update(dict.fromkeys(overloads(key), (Decomposition(function),)))
    return table


def is_static(size: Any, *values: int) -> bool:
    """Whether a size is a plain number, and one of ``values``. Comparing a symbol adds a guard."""
    return type(size) is int and size in values


def as_tensor(value: Operand, like: torch.Tensor) -> torch.Tensor:
    """Returns a number as a 0-dim tensor of ``like``'s dtype."""
    if isinstance(value, torch.Tensor):
        return value
    return torch.scalar_tensor(value, dtype=like.dtype, device=like.device)


def as_tensors(a: Operand, b: Operand) -> tuple[torch.Tensor, torch.Tensor]:
    like = a if isinstance(a, torch.Tensor) else b
    return as_tensor(a, like), as_tensor(b, like)


def along(vector: torch.Tensor, dim: int, ndim: int) -> torch.Tensor:
    """Returns a vector that broadcasts along ``dim`` of a tensor with ``ndim`` axes."""
    return vector.reshape(vector.shape[0], *[1] * (ndim - 1 - dim % ndim))

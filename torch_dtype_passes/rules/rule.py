"""What a promotion rule says."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from ..errors import InputError

Promotion = Literal["default", "int_to_float", "int_to_long", "bool_to_long", "double", "none"]
Result = Literal["same", "real", "complex", "bool", "truth", "int32", "int64", "first", "recorded"]
Work = Literal["arithmetic", "exact", "contraction"]
Hazard = Literal["overflow", "step", "cancellation"]
# The arguments of a call, by name: real or fake tensors, numbers, and lists of them.
Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Rule:
    """How one op promotes. Arguments are named as in the op's schema.

    Attributes:
        operands: The arguments that promote to one dtype.
        promotion: What then happens to that dtype. ``"int_to_float"``, ``"int_to_long"`` and
            ``"bool_to_long"`` raise it; ``"double"`` makes it float64; ``"none"`` means that the
            op converts its operands itself. A ``dtype`` argument overrides the promoted dtype.
        results: Each output's dtype: ``"same"`` as promoted, its ``"real"`` or ``"complex"``
            form, a fixed ``"bool"``, ``"int32"`` or ``"int64"``, ``"truth"`` (bool, but uint8 for
            uint8), the ``"first"`` operand's, or as ``"recorded"``. The last entry repeats.
        followers: Arguments that are converted to the promoted dtype but do not affect it.
        indices: Arguments that ONNX needs as int64.
        unrounded: Scalar arguments that eager reads in float32 when the op is half.
        work: ``"exact"`` ops only move, pick or compare values, so opmath would change nothing.
            A ``"contraction"`` (matmul, convolution, attention) never widens for safety.
        hazard: Why the op's ONNX form must widen for safety: an intermediate can ``"overflow"``
            float16, or its rounding is magnified by a ``"step"`` function or by ``"cancellation"``.
        masks: Those of the ``indices`` in which a uint8 tensor is a mask.
        widens: Whether the op may compute in float32 at all.
        variant: Takes this rule and a call's arguments, and returns the rule for that call. It is
            for an option that changes how the op promotes, such as ``rounding_mode``.
    """

    operands: tuple[str, ...]
    promotion: Promotion = "default"
    results: tuple[Result, ...] = ("same",)
    followers: tuple[str, ...] = ()
    indices: tuple[str, ...] = ()
    unrounded: tuple[str, ...] = ()
    work: Work = "arithmetic"
    hazard: Hazard | None = None
    _: KW_ONLY
    masks: tuple[str, ...] = ()
    widens: bool = True
    variant: Callable[["Rule", Arguments], "Rule"] | None = None

    def __post_init__(self) -> None:
        for field in ("operands", "results", "followers", "indices", "unrounded", "masks"):
            names = getattr(self, field)
            object.__setattr__(self, field, (names,) if isinstance(names, str) else tuple(names))
        _require("promotion", self.promotion, get_args(Promotion))
        _require("work", self.work, get_args(Work))
        _require("hazard", self.hazard, (None, *get_args(Hazard)))
        for result in self.results or (None,):
            _require("results", result, get_args(Result))

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether float operands of one dtype always give that dtype, with no need to widen."""
        keeps_floats = self.promotion not in ("none", "double") and self.results == ("same",)
        return keeps_floats and not (self.hazard or self.indices or self.variant)

    @functools.cached_property
    def arguments(self) -> tuple[str, ...]:
        return (*self.operands, *self.followers, *self.indices, *self.unrounded, *self.masks)


def _require(field: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InputError(f"Rule({field}=) got {value!r}. Use one of {choices}.")

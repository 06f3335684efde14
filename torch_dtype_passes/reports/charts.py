"""The geometry of the reports' charts. The template turns it into SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..formats.lowering_record import LoweringRecord

WIDTH, LEFT, RIGHT = 1000, 52, 130


@dataclass(frozen=True)
class Axis:
    """A logarithmic axis from ``10**bottom`` to ``10**top``. Values beyond it stay at its ends."""

    bottom: int
    top: int
    height: int

    def y(self, value: float) -> float:
        exponent = min(max(math.log10(value) if value > 0 else -math.inf, self.bottom), self.top)
        return round(10 + (self.top - exponent) / (self.top - self.bottom) * (self.height - 20), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        step = max(1, (self.top - self.bottom) // 6)
        return [
            (self.y(10.0**e), f"1e{e}") for e in range(self.bottom, self.top + 1) if e % step == 0
        ]


def draw_charts(layers: Sequence[Any]) -> dict[str, Any]:
    dtypes = {layer.dtype for layer in layers}
    is_bfloat16 = "bfloat16" in dtypes and "float16" not in dtypes
    name, info = (
        ("bfloat16", torch.finfo(torch.bfloat16))
        if is_bfloat16
        else ("float16", torch.finfo(torch.float16))
    )
    step = (WIDTH - LEFT - RIGHT) / max(len(layers), 1)
    return {
        "width": WIDTH,
        "left": LEFT,
        "right": WIDTH - RIGHT,
        "bar": round(min(max(step * 0.7, 0.6), 14), 2),
        "points": [(round(LEFT + (i + 0.5) * step, 1), layer) for i, layer in enumerate(layers)],
        "ranges": Axis(-42, 42, 280) if is_bfloat16 else Axis(-10, 8, 280),
        "errors": Axis(-8, 1, 190),
        "limits": [
            (info.max, f"{name} largest"),
            (info.tiny, "smallest normal"),
            *([] if is_bfloat16 else [(info.tiny * info.eps, "smallest nonzero")]),
        ],
    }


def lowering_charts(record: LoweringRecord) -> dict[str, Any]:
    """Lays out the error against the share in half, and along the model, each half as wide."""
    left, right = LEFT, WIDTH // 2 - 20

    def x(share: float) -> float:
        return round(left + 12 + share * (right - left - 24), 1)

    def axis(errors: Iterable[float]) -> Axis:
        exponents = [math.log10(error) for error in errors if 0 < error < math.inf] or [-3]
        top = math.floor(max(exponents)) + 1
        return Axis(max(min(math.floor(min(exponents)), top - 2), top - 6), top, 200)

    count = max(len(record.error_growth) - 1, 1)
    return {
        "frame": {"width": WIDTH // 2, "left": left, "right": right},
        "shares": [(x(n / 4), f"{n / 4:.0%}") for n in range(5)],
        "errors": axis([record.tolerance, record.error, *(error for _, error in record.tried)]),
        "tried": [(x(share), share, error) for share, error in record.tried],
        "chosen": x(record.matmul_share),
        "growth_axis": axis(error for _, error in record.error_growth),
        "growth": [(x(i / count), *point) for i, point in enumerate(record.error_growth)],
    }

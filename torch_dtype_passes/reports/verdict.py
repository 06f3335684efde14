"""What `verify` returns."""

import dataclasses
from typing import Any

from .base import Report, printable, render_tables
from .charts import draw_charts
from .explanation import Explanation


@dataclasses.dataclass(frozen=True)
class Divergence:
    """The first op at which the graph goes wrong.

    Attributes:
        kind: ``"overflow"``, ``"underflow"``, ``"nan"``, ``"drift"``, or ``"mismatch"`` for an
            output of the wrong dtype or shape.
        op: The aten op, such as ``"aten.matmul.default"``.
        module: Its module's path in ``named_modules()``.
        source: Its line, as ``file:line: code``.
        value_range: Its lowest and highest finite result, before rounding to ``dtype``.
        remedy: An argument to paste into the export call, or else a sentence of advice.
    """

    kind: str
    op: str
    onnx_op: str
    module: str
    source: str
    dtype: str
    value_range: tuple[float, float]
    remedy: str


@dataclasses.dataclass(frozen=True)
class Output:
    """Errors are relative L2 against the reference; for integers, the share that differ."""

    name: str
    ok: bool
    error: float
    eager_error: float
    limit: float
    mismatch: str | None = None


@dataclasses.dataclass(frozen=True)
class Layer:
    """One float result of the graph. The errors are None where eager has no such value."""

    op: str
    module: str
    dtype: str
    smallest: float
    largest: float
    is_finite: bool
    error: float | None
    eager_error: float | None
    is_first_divergence: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict(Report):
    """Whether the graph is about as close to a high-precision reference as eager is."""

    ok: bool
    eager_is_finite: bool
    first_divergence: Divergence | None
    outputs: tuple[Output, ...]
    layers: tuple[Layer, ...]
    explanation: Explanation

    def __bool__(self) -> bool:
        return self.ok

    @property
    def headline(self) -> str:
        if self.ok:
            return "Passed: with true half rounding, the graph is within its error limit"
        return "Failed: with true half rounding, the graph is beyond its error limit"

    @property
    def notes(self) -> list[str]:
        notes = [f"Output {o.name} {o.mismatch}." for o in self.outputs if o.mismatch]
        if not self.eager_is_finite:
            notes.append("Eager itself is not finite on these inputs: its outputs hold NaN or inf.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        divergence = self.first_divergence
        return {
            "format": "torch_dtype_passes.verify/1",
            "ok": self.ok,
            "eager_is_finite": self.eager_is_finite,
            "first_divergence": divergence and dataclasses.asdict(divergence),
            "outputs": [dataclasses.asdict(output) for output in self.outputs],
            "layers": [dataclasses.asdict(layer) for layer in self.layers],
            "explanation": self.explanation.to_dict(),
        }

    def _html_context(self) -> dict[str, Any]:
        return {
            "verdict": self,
            "explanation": self.explanation,
            "charts": draw_charts(self.layers),
        }

    def __str__(self) -> str:
        lines = [f"{self.headline}.", *self.notes]
        if found := self.first_divergence:
            low, high = found.value_range
            lines += [
                f"First divergence: {found.kind} in {found.op} ({found.onnx_op}, {found.dtype})",
                f"  module: {found.module or '(top level)'}",
                f"  source: {found.source or 'unknown'}",
                f"  values: {low:.4g} to {high:.4g}",
                f"  remedy: {found.remedy}",
            ]
        rows = [(o.name, o.error, o.eager_error, o.limit) for o in self.outputs]
        table = render_tables((("output", "error", "eager's error", "limit"), rows))
        return "\n".join([*map(printable, lines), "", table]).rstrip()

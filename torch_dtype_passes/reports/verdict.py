"""What `verify` returns."""

import dataclasses
import math
from typing import Any

from ..metrics.named import METRICS
from ..origin import Origin
from ..rules.opmath import Opmath
from .base import Report, render_tables, wrapped
from .charts import draw_charts
from .explanation import Explanation
from .lowering import RANDOM_INPUTS, left_to_the_cpu

_MOST_ROWS = 4  # In the text of a pass.
_REJECTIONS = {
    "invalid": "the graph is invalid",
    "unloadable": "the target would not load the graph",
    "crash": "the graph does not run",
}


@dataclasses.dataclass(frozen=True)
class Divergence:
    """An op at which the graph, or eager, goes wrong.

    Attributes:
        kind: ``"overflow"``, ``"underflow"``, ``"nan"``, ``"drift"``, or ``"mismatch"`` for an
            output of the wrong dtype or shape. A graph that gives no outputs is ``"invalid"``,
            ``"unloadable"`` on the target, or has a ``"crash"``.
        op: The aten op, such as ``"aten.matmul.default"``.
        module: Its module's path in ``named_modules()``.
        source: Its line, as ``file:line: code``.
        value_range: Its lowest and highest finite result, before rounding to ``dtype``.
        remedy: An argument to paste into the export call, or else a sentence of advice.
        node: The ONNX node's name.
        reason: Why the graph gives no outputs, if it gives none.
    """

    kind: str
    op: str
    onnx_op: str
    module: str
    source: str
    dtype: str
    value_range: tuple[float, float]
    remedy: str
    node: str = ""
    reason: str = ""

    @property
    def facts(self) -> dict[str, str]:
        """Returns what is known about it, as the reports list it."""
        facts = {
            "node": self.node if self.reason or not self.source else "",
            "module": self.module or "(top level)",
            "source": self.source or "unknown" * (self.op != self.onnx_op),
            "reason": self.reason,
            "values": "" if self.reason else "{:.4g} to {:.4g}".format(*self.value_range),
        }
        return {name: text for name, text in facts.items() if text}

    @property
    def summary(self) -> str:
        details = ", ".join(filter(None, (self.onnx_op * (self.onnx_op != self.op), self.dtype)))
        return f"{self.kind} in {self.op}" + f" ({details})" * bool(details)


@dataclasses.dataclass(frozen=True)
class Remedy:
    """What to do, as text. If that is an argument, which was tried first, it is here as data too.

    Attributes:
        opmath: For ``export(opmath=)``.
        keep_float32: For ``lower_precision(keep_float32=)``.
    """

    text: str
    opmath: Opmath | bool | None = None
    keep_float32: Opmath | None = None

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Output:
    """Errors are against the reference.

    Attributes:
        is_random: Whether it was only checked to be finite, and distributed like eager's.
        flaw: What is wrong with it that no limit excuses, such as a NaN that a metric overlooks.
    """

    name: str
    ok: bool
    error: float
    eager_error: float
    limit: float
    mismatch: str | None = None
    runner_error: float | None = None
    eager_is_broken: bool = False
    is_random: bool = False
    flaw: str | None = None

    @property
    def is_off(self) -> bool:
        """Whether the simulated graph is at fault, and not only eager or the runner."""
        return bool(self.mismatch or self.flaw) or self.error > self.limit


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
    """Whether the graph is about as close to a high-precision reference as eager is.

    Attributes:
        overflows: Each op where a failing graph's values first outgrow their dtype.
        eager_break: The op at which eager itself leaves the reference, if it does.
        in_place_of_float32: The graph's half dtype, if it was judged against a float32 model.
        worst_sample: The position of the sample that ``outputs`` and ``layers`` describe.
        left_out: The model's outputs that the graph does not have, which were not judged.
        uncaptured: The outputs in which the module differs from what ``torch.export`` captures.
        runner_on_cpu: The type of each op that a GPU backend, as ``runner``, left to the CPU.
        not_simulated: Why only the runner could run the graph. Then all errors are the runner's.
        unsimulated_target: The target that the graph was exported for, if it would have more
            error than this and was not given as ``target``.
        reference: ``"eager"``, or ``"file"`` for an ONNX model in float32, which has no eager.
        random_inputs: Whether the samples were random ones, for want of real ones.
        missing_metric: The metric that the graph was lowered by, if it was not given here.
        uncompared: The outputs whose reference was empty or nowhere finite, on every sample.
        proves_nothing: Whether it fails only because that holds for all outputs.
    """

    ok: bool
    eager_is_finite: bool
    first_divergence: Divergence | None
    outputs: tuple[Output, ...]
    layers: tuple[Layer, ...]
    explanation: Explanation
    remedy: Remedy | None = None
    overflows: tuple[Divergence, ...] = ()
    eager_break: Divergence | None = None
    random_ops: tuple[str, ...] = ()
    runner_failure: str | None = None
    in_place_of_float32: str | None = None
    samples: int = 0
    failed_samples: int = 0
    worst_sample: int = 0
    left_out: tuple[str, ...] = ()
    uncaptured: tuple[str, ...] = ()
    runner: str | None = None
    runner_on_cpu: tuple[str, ...] = ()
    not_simulated: str | None = None
    unsimulated_target: str | None = None
    reference: str = "eager"
    random_inputs: bool = False
    missing_metric: str | None = None
    uncompared: tuple[str, ...] = ()
    proves_nothing: bool = False

    def __bool__(self) -> bool:
        return self.ok

    @property
    def headline(self) -> str:
        how = f"on {self.runner}" if self.not_simulated else "with true half rounding"
        if self.ok:
            exception = ", except where it is random" * any(o.is_random for o in self.outputs)
            return f"Passed: {how}, the graph is within its error limit{exception}"
        if self.proves_nothing:
            return "Failed: the samples prove nothing, since no reference output is a finite number"
        if self.first_divergence and self.first_divergence.kind in _REJECTIONS:
            return f"Failed: {_REJECTIONS[self.first_divergence.kind]}"
        if any(output.error > output.limit for output in self.outputs):
            return f"Failed: {how}, the graph is beyond its error limit"
        if any(output.flaw for output in self.outputs):
            return "Failed: the graph is wrong in a way that no error limit excuses"
        if any(output.eager_is_broken for output in self.outputs):
            return "Failed: the model itself is broken, so eager cannot vouch for the graph"
        return "Failed: the graph passes the simulation, but not on the runner"

    @property
    def notes(self) -> list[str]:
        faults = ((output.name, output.mismatch or output.flaw) for output in self.outputs)
        notes = [f"Output {name} {fault}." for name, fault in faults if fault]
        if self.uncaptured:
            notes.append(
                "The module computes something else than torch.export captures of it, so the graph "
                f"is judged against the module itself in: {', '.join(self.uncaptured)}."
            )
        if not self.eager_is_finite:
            what = "Eager" if self.reference == "eager" else "The reference"
            notes.append(
                f"{what} itself is not finite on these inputs: its outputs hold NaN or inf."
            )
        notes += [RANDOM_INPUTS] * self.random_inputs
        if errors := [output.eager_error for output in self.outputs if output.eager_is_broken]:
            found, gap = self.eager_break, f"eager is {max(errors):.2g} from the reference"
            notes.append(
                f"The model is broken in {found.dtype}: {gap}. "
                f"It breaks at {Origin(found.op, found.module, found.source)}."
                if found
                else f"The model is broken in this dtype: {gap}."
            )
        if self.runner_failure:
            notes.append(f"The runner failed: {self.runner_failure.rstrip('.')}.")
        return notes

    @property
    def remarks(self) -> list[str]:
        """Returns what was and was not judged."""
        remarks = [f"Random, and not counted as error: {op}." for op in self.random_ops]
        if names := [output.name for output in self.outputs if output.is_random]:
            checked = "dtype, shape, finite values and, if it is large, distribution"
            remarks.append(f"Only checked for {checked}: {', '.join(names)}.")
        if self.not_simulated:
            remarks.append(f"Not simulated. {self.not_simulated}.")
        if self.runner and not self.runner_failure:
            remarks.append(f"Run on {self.runner}{left_to_the_cpu(self.runner_on_cpu)}.")
        if name := self.unsimulated_target:
            remarks.append(
                f"The graph is for {name}, which may keep sums in half and so be further off. "
                f"Pass target={name!r} to judge that."
            )
        if name := self.missing_metric:
            remarks.append(
                f"The graph was lowered by the metric {name}, and is judged by the default error. "
                f"Pass metric=, or --metric {'MODULE:' * (name not in METRICS)}{name}."
            )
        if self.uncompared and not self.proves_nothing:
            names = list(self.uncompared)
            remarks.append(
                f"Empty or not finite in the reference, so untested: {', '.join(names)}."
            )
        if self.left_out:
            remarks.append(f"Not in the graph, and so not judged: {', '.join(self.left_out)}.")
        if self.reference == "file" and not self.in_place_of_float32 and self.samples:
            remarks.append("Judged against the reference's graph in float32.")
        if self.in_place_of_float32:
            remarks.append(f"A {self.in_place_of_float32} graph, against a float32 model.")
        if self.samples > 1 and not self.proves_nothing:
            remarks.append(
                f"{self.samples - self.failed_samples} of {self.samples} samples pass. "
                f"This is the worst, sample {self.worst_sample}."
            )
        return remarks

    @property
    def error_table(self) -> tuple[list[str], list[list[Any]]]:
        """Returns the headers and the rows. It has none for a graph that gave no outputs."""
        has_runner = any(output.runner_error is not None for output in self.outputs)
        has_eager = self.reference == "eager"
        headers = [
            "output",
            "error",
            *["on the runner"] * has_runner,
            *["eager's error"] * has_eager,
            "limit",
        ]
        rows = [
            [o.name, o.error, *[o.runner_error] * has_runner, *[o.eager_error] * has_eager, o.limit]
            for o in self.outputs
            if self.samples and not o.is_random
        ]
        return headers, rows

    def to_dict(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["explanation"] = self.explanation.to_dict()
        return {"format": "torch_dtype_passes.verify/1"} | {k: _plain(v) for k, v in fields.items()}

    def summary(self) -> dict[str, Any]:
        judged = [output for output in self.outputs if math.isfinite(output.limit)]
        worst = max(judged, key=lambda o: (not o.ok, o.error / (o.limit or 1)), default=None)
        return {
            "ok": self.ok,
            "headline": self.headline,
            "worst_output": _plain(worst),
            "first_divergence": _plain(self.first_divergence),
            "remedy": self.remedy and self.remedy.text,
            "samples": self.samples,
            "failed_samples": self.failed_samples,
            "notes": [*self.notes, *self.remarks],
        }

    def _html_context(self) -> dict[str, Any]:
        return {
            "verdict": self,
            "explanation": self.explanation,
            "charts": draw_charts(self.layers),
        }

    def __str__(self) -> str:
        lines = [f"{self.headline}.", *self.notes, *self.remarks]
        if found := self.first_divergence:
            lines.append(f"First divergence: {found.summary}")
            lines += [f"  {name}: {text}" for name, text in found.facts.items()]
        if self.remedy:
            lines.append(f"  remedy: {self.remedy}" if found else f"Remedy: {self.remedy}")
        sites = [(s.op, s.facts["module"], s.dtype, s.facts["values"]) for s in self.overflows]
        headers, rows = self.error_table
        if self.ok and len(rows) > _MOST_ROWS:
            lines.append(f"Of {len(rows)} outputs, these are the nearest to their limit.")
            rows = sorted(rows, key=lambda row: -row[1] / (row[-1] or 1))[: _MOST_ROWS - 1]
        tables = render_tables(
            (("overflow in", "module", "dtype", "values"), sites if len(sites) > 1 else ()),
            (headers, rows),
        )
        return "\n".join([*wrapped(lines), "", tables]).rstrip()


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return dataclasses.asdict(value) if is_record else value

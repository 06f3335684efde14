"""What `lower_precision` was asked for and reached, as it is stored with the program."""

import dataclasses
import json
from typing import Any

from .plan import PrecisionPlan


@dataclasses.dataclass(frozen=True)
class Scale:
    """A region of the graph whose values are multiplied by ``2 ** exponent``."""

    exponent: int
    largest: float  # Before that.
    first_module: str
    last_module: str


@dataclasses.dataclass(frozen=True)
class Trial:
    """How the result did on inputs that were made from the samples.

    Attributes:
        inputs: Those inputs in words, such as "4 times louder".
        error: The default error there, or None if an output is not finite or has another shape.
    """

    inputs: str
    error: float | None
    holds: bool


@dataclasses.dataclass(frozen=True)
class LoweringRecord:
    """The terms and the result of one `lower_precision`.

    Attributes:
        metric: The name of the user's metric, if ``tolerance`` and ``error`` are in one.
        error: The worst on the samples.
        was_run: False only where an earlier release stored an error that it had only simulated.
        matmul_share: Of the multiplications in matmuls and convolutions, those in half on the
            target.
        weight_share: Of the bytes of float weights, those in half.
        would_scale: The regions that ``rescale=True`` would bring into the dtype's range.
        broken_units: The name and the module of each attention that the tolerance put a cast into,
            so that a backend cannot fuse it.
        weight_bytes: What the weights take in the ONNX file. A runtime converts those that float32
            ops read, and then holds ``loaded_weight_bytes``.
        size_before: The bytes of the given model as an ONNX file, weights included.
        seconds_before: What one run of it takes on the runner, if there is one and it can.
        kernels: How many of each op that holds a whole attention, norm or the like the result has.
        tried: The share of work in half and the error, at the points that the search tried.
        error_growth: Modules along the model, with their results' error on the first sample.
        quantized_bytes: Of ``weight_bytes``, those in 8 bits or fewer, which half cannot shrink.
        trials: The made inputs and the stream that it was tried on, beyond the samples.
        fused: Whether it was checked with ``fuse=True``, which `export` then does by default.
        plan: What was decided. A program that an earlier release lowered has none.
        runner: The real backend that the graph also ran on, with the error ``runner_error``.
        runner_on_cpu: The type of each op that this backend left to the CPU.
        target: What `export` writes it for by default, since the tolerance depends on that.
        random_inputs: Whether the samples were random ones, for want of real ones.
        axis_names: Those that `export` gives to each input's axes, by its path in the call.
        readable_names: Whether `export` names the inputs and outputs by their paths, by default.
    """

    dtype: str
    tolerance: float
    metric: str | None
    error: float
    was_run: bool
    matmul_share: float
    weight_share: float
    scales: tuple[Scale, ...] = ()
    would_scale: tuple[Scale, ...] = ()
    plan: PrecisionPlan | None = dataclasses.field(default=None, repr=False)
    runner: str | None = None
    runner_error: float | None = None
    runner_on_cpu: tuple[str, ...] = ()
    target: str | None = None
    random_inputs: bool = False
    axis_names: dict[str, list[str | None]] = dataclasses.field(default_factory=dict, hash=False)
    readable_names: bool = False
    broken_units: tuple[tuple[str, str], ...] = ()
    fused: bool = False
    weight_bytes: int | None = None
    loaded_weight_bytes: int | None = None
    size_before: int | None = None
    size_after: int | None = None
    seconds_before: float | None = None
    seconds_after: float | None = None
    kernels: dict[str, int] = dataclasses.field(default_factory=dict, hash=False)
    tried: tuple[tuple[float, float], ...] = ()
    error_growth: tuple[tuple[str, float], ...] = ()
    quantized_bytes: int = 0
    trials: tuple[Trial, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Returns all fields but the plan, which is long and has a format of its own."""
        data = dataclasses.asdict(dataclasses.replace(self, plan=None))
        return {key: value for key, value in data.items() if key != "plan"}

    def to_json(self) -> str:
        data = self.to_dict() | {"plan": self.plan and self.plan.to_dict()}
        return json.dumps(data, separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> "LoweringRecord":
        known = {field.name for field in dataclasses.fields(LoweringRecord)}
        data = {key: value for key, value in json.loads(text).items() if key in known}
        for key in ("scales", "would_scale"):
            data[key] = tuple(Scale(**scale) for scale in data[key])
        data["runner_on_cpu"] = tuple(data.get("runner_on_cpu", ()))
        for key in ("broken_units", "tried", "error_growth"):
            data[key] = tuple(map(tuple, data.get(key, ())))
        data["trials"] = tuple(Trial(**trial) for trial in data.get("trials", ()))
        data["plan"] = data.get("plan") and PrecisionPlan.from_dict(data["plan"])
        return LoweringRecord(**data)

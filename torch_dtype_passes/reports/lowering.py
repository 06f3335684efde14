"""A lowering's record in words: first what it gained, and then what else a user should know."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from rich.filesize import decimal

from ..formats.lowering_record import LoweringRecord, Scale, Trial
from .base import fold_layers

RANDOM_INPUTS = (
    "THE INPUTS WERE RANDOM. Real ones may be larger, and overflow: give some with --samples, or "
    "samples= in Python."
)
_LEAST_GAIN = 0.95  # Of the former size.


def conclusion(record: LoweringRecord) -> str:
    error = "error" if record.metric is None else record.metric
    reached = f"{error} is {record.error:.2g} for a tolerance of {record.tolerance:g}"
    how = "" if record.was_run else ", in a simulation only"
    return f"{_no_gain(record)}Lowered to {record.dtype}: on the samples, {reached}{how}."


def _no_gain(record: LoweringRecord) -> str:
    before, after = record.size_before or 0, record.size_after or 0
    if not before or after < _LEAST_GAIN * before:
        return ""
    if record.quantized_bytes > before / 2:
        return "The result is no smaller and will be no faster: the model is quantized already. "
    return "" if record.matmul_share else "The result is no smaller and will be no faster. "


def gains(record: LoweringRecord) -> dict[str, str]:
    """Returns each figure under its label. A record of an earlier release lacks some."""
    found = {}
    if record.size_before and record.size_after:
        share = f"{record.size_after / record.size_before:.0%}"
        found["Size"] = f"{decimal(record.size_before)} to {decimal(record.size_after)} ({share})"
    work, weights = f"{record.matmul_share:.1%}", f"{record.weight_share:.1%}"
    found["In half"] = f"{work} of the matmul work and {weights} of the weight bytes"
    if record.kernels:
        found["Fused"] = ", ".join(f"{count} {op}" for op, count in record.kernels.items())
    if record.seconds_before and record.seconds_after:
        before, after = (
            f"{1000 * s:.3g} ms" for s in (record.seconds_before, record.seconds_after)
        )
        speed = f"{record.seconds_before / record.seconds_after:.2f} times as fast"
        found["Time"] = f"{before} to {after} on {record.runner} ({speed})"
    return found


def remarks(record: LoweringRecord) -> Iterator[str]:
    if record.random_inputs:
        yield RANDOM_INPUTS
    if record.runner is not None:
        on_cpu = left_to_the_cpu(record.runner_on_cpu)
        yield f"On {record.runner} the error is {record.runner_error:.2g}{on_cpu}."
    if (stored := record.weight_bytes or 0) < (loaded := record.loaded_weight_bytes or 0):
        yield f"The weights take {stored:,} bytes, and {loaded:,} once loaded."
    if stored and record.quantized_bytes > stored / 20:
        share = record.quantized_bytes / stored
        yield f"{share:.0%} of the weight bytes are quantized. Half shrinks only the rest."
    yield from _describe_trials(record.trials)
    yield from (f"Scaled by 2^{scale.exponent}: {_region(scale)}." for scale in record.scales)
    yield from (f"rescale=True would bring into range: {_region(s)}." for s in record.would_scale)
    for (name, module), rows in fold_layers(record.broken_units, at=1).items():
        place = module + f", {len(rows)} times," * (len(rows) > 1)
        yield f"For the tolerance, the {name} in {place} has casts inside, and will not fuse."


def _describe_trials(trials: Sequence[Trial]) -> Iterator[str]:
    if held := [trial.inputs for trial in trials if trial.holds]:
        yield f"It also holds on inputs made from the samples: {'; '.join(held)}."
    for trial in (trial for trial in trials if not trial.holds):
        outcome = "it breaks down" if trial.error is None else f"the error is {trial.error:.2g}"
        yield f"Limit: {outcome} on an input that is {trial.inputs}. Add one if it can occur."


def left_to_the_cpu(op_types: Iterable[str]) -> str:
    """Words the ops that a runner left to the CPU, as the end of a sentence."""
    counts = ", ".join(f"{n} {op}" for op, n in collections.Counter(op_types).most_common())
    return f", with {counts} on the CPU" * bool(counts)


def _region(scale: Scale) -> str:
    ends = dict.fromkeys(m or "(top level)" for m in (scale.first_module, scale.last_module))
    return f"values of up to {scale.largest:.2g} in {' to '.join(ends)}"

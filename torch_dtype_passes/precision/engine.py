"""One lowering in progress: it measures, rescales, tries plans and returns the result."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ..errors import warn
from ..formats.lowering_record import LoweringRecord, Scale
from ..formats.plan import OpId, PlannedScale, PrecisionPlan
from ..metrics.error import as_real, worst_error
from ..metrics.named import name_of_metric
from ..onnx.graph.weight_sizes import quantized_bytes, weight_bytes
from ..rules.lattice import dtype_name
from ..runtime.feeds import checked_feeds, fed_inputs
from ..runtime.real.runner import name_of_runner, ops_left_to_the_cpu
from ..targets.onnxruntime_arm64.backend import OnnxruntimeArm64
from ..targets.onnxruntime_webgpu.backend import OnnxruntimeWebGpu
from .analysis import Analysis
from .calibration import Calibration, Sample
from .final_check import FinalCheck
from .gains import error_growth, seconds_on, whole_kernels
from .options import Options
from .simulation import Simulation
from .sources.source import Lowered, Source

# Scaling by a power of two changes no digit, unless a value leaves the range of float32.
_SAME_IN_FLOAT32 = 1e-6


@dataclasses.dataclass(frozen=True)
class Attempt:
    """A plan that was carried out, with the error of its ONNX graph on the samples."""

    plan: PrecisionPlan
    lowered: Lowered
    check: FinalCheck
    error: float


class Engine:
    """Serves programs and files alike, since it sees only their float32 ONNX graph."""

    def __init__(self, source: Source, options: Options, folder: str) -> None:
        self.options, self.analysis = options, Analysis(source, options.half)
        self.calibration = Calibration(source, options, folder)
        self._fingerprint = source.fingerprint  # A plan has that of the model before any scaling.
        self._scales: tuple[PlannedScale, ...] = ()
        self._described_scales: tuple[Scale, ...] = ()

    @property
    def source(self) -> Source:
        return self.analysis.source

    def add_sample(self, sample: Any, what: str) -> None:
        """Runs one of the user's samples in float32, and notes the ranges."""
        source, graph = self.source, self.source.reference.model
        arguments, inputs = source.read(sample, what), fed_inputs(graph)
        answer = source.answer(arguments)
        given = checked_feeds(inputs, source.case(arguments, graph).feeds(inputs, None))
        # torch.save refuses a complex tensor beside a real view of it.
        feeds = [as_real(feed).clone() for feed in given]
        outputs = self.analysis.measurements.add(feeds, what)
        self.analysis.measurements.require_finite(answer or outputs, feeds, what)
        self.calibration.add(Sample(feeds, outputs, arguments, answer or outputs))

    def pinned(self) -> dict[OpId, str]:
        """Returns the ops that ``keep_float32`` selects."""
        selected = list(filter(self.source.is_pinned, self.source.candidates))
        self.options.pins.warn_about_unmatched()
        return dict.fromkeys(selected, "keep_float32 selects it")

    def rescale(self, scales: Collection[PlannedScale]) -> bool:
        """Goes on with the rescaled model, if that gives the same outputs."""
        self.options.progress.step("Rescaling, and checking that the outputs stay the same")
        scaled = Analysis(self.source.rescaled(scales), self.options.half)
        for number, sample in self.calibration:
            outputs = scaled.measurements.add(sample.feeds, f"sample {number}")
            if not worst_error(outputs, sample.outputs, torch.float32) <= _SAME_IN_FLOAT32:
                return False
        self._scales, self._described_scales = tuple(scales), self.analysis.describe(scales)
        self.analysis = scaled
        return True

    def plan_of(
        self, kept: Mapping[OpId, str], sums: Iterable[OpId], half_weights: Collection[OpId]
    ) -> PrecisionPlan:
        options, candidates = self.options, self.source.candidates
        return PrecisionPlan(
            dtype_name(options.half),
            self._fingerprint,
            options.tolerance,
            name_of_metric(options.metric),
            options.lower_io,
            {op: kept[op] for op in candidates if op in kept},
            self._scales,
            tuple(sums),
            tuple(op for op in candidates if op in half_weights),
            self.source.export_ids,
        )

    def attempt(self, plan: PrecisionPlan, *, is_searched: bool = False) -> Attempt:
        """Applies the plan, and runs the resulting ONNX graph on the samples."""
        analysis = self.analysis
        halves = analysis.groups_named(set(self.source.candidates) - plan.float32.keys())
        weights = analysis.rounded_weights(analysis.groups_named(set(plan.half_weights)), halves)
        floors = dict.fromkeys(analysis.applying_masks, analysis.facts.mask_floor)
        lowered = self.source.apply(plan, weights, floors)
        self.options.progress.step("Checking the ONNX graph")
        check = FinalCheck(lowered.graph, self.source, self.calibration, self.options, is_searched)
        return Attempt(plan, lowered, check, check.error())

    def finish(self, attempt: Attempt, **of_the_search: Any) -> Any:
        """Returns the attempt's program or model, with the record of what was reached."""
        plan, lowered, options = attempt.plan, attempt.lowered, self.options
        attempt.check.require_loadable()
        # The portable graph would keep ops in half that are wrong on that backend.
        is_bound = isinstance(self.source.backend, OnnxruntimeWebGpu | OnnxruntimeArm64)
        is_bound |= options.runner is not None or options.fuse
        stored, loaded = weight_bytes(lowered.graph)
        record = LoweringRecord(
            plan.dtype,
            plan.tolerance,
            plan.metric,
            attempt.error,
            was_run=True,
            matmul_share=lowered.matmul_share,
            weight_share=lowered.weight_share,
            scales=self._described_scales,
            broken_units=self.analysis.units_broken_by_the_search(plan),
            plan=plan,
            runner=name_of_runner(options.runner),
            runner_error=attempt.check.runner_error,
            runner_on_cpu=ops_left_to_the_cpu(options.runner),
            target=options.target.base if is_bound else None,
            fused=options.fuse,
            weight_bytes=stored,
            loaded_weight_bytes=loaded,
            quantized_bytes=quantized_bytes(lowered.graph),
            random_inputs=options.has_random_inputs,
            **of_the_search,
        )
        record = self._with_gains(record, attempt)
        self.source.finish(lowered, record, self.analysis.measurements.shapes)
        if plan.float32.keys() >= set(self.source.candidates) and not plan.half_weights:
            warn(
                f"lower_precision runs nothing in {dtype_name(options.half)}. "
                "explain(program).kept_float32 says why."
            )
        return lowered.result

    def _with_gains(self, record: LoweringRecord, attempt: Attempt) -> LoweringRecord:
        analysis, source, plan, lowered = self.analysis, self.source, attempt.plan, attempt.lowered
        halves = analysis.groups_named(set(source.candidates) - plan.float32.keys())
        simulation = Simulation(
            analysis, self.calibration, analysis.groups_named(plan.half_weights)
        )
        growth = error_growth(analysis, simulation, halves, self.calibration[0].feeds)
        record = dataclasses.replace(
            record, kernels=whole_kernels(lowered.graph), error_growth=growth
        )
        if (runner := self.options.runner) is not None:
            self.options.progress.step(f"Timing it on {name_of_runner(runner)}")
            graphs, sample = (source.given_graph, lambda: lowered.graph), self.calibration[0]
            old, new = (seconds_on(runner, graph, source, sample) for graph in graphs)
            record = dataclasses.replace(record, seconds_before=old, seconds_after=new)
        before, after = source.sizes(lowered)
        return dataclasses.replace(
            record, size_before=before, size_after=after + len(record.to_json())
        )

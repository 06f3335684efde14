"""``runner=``: the same file on the user's own backend, judged like the simulation."""

import contextlib
import dataclasses
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.onnx import ONNXProgram

from ..exporter.saving import save
from ..onnx.graphs import TO_TORCH
from ..onnx.loading import AnyModel
from .checking import Checker, SampleResult
from .choices import Choices
from .measure import as_real
from .protocols import Runner
from .samples import tensor_from

RunFile = Callable[[str, dict[str, np.ndarray]], Sequence[Any] | Mapping[Any, Any]]


@contextlib.contextmanager
def file_of(given: AnyModel, model: ir.Model) -> Iterator[str]:
    if isinstance(given, str | os.PathLike):
        yield os.fspath(given)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        save(ONNXProgram(model, None), path, external_data=False)
        yield str(path)


@dataclasses.dataclass(frozen=True)
class UsersBackend:
    """The `Runner` of a user's function, which gets the file's path and arrays by name."""

    run_file: RunFile
    path: str
    graph: ir.Graph

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        taken = (value for value in self.graph.inputs if not value.is_initializer())
        pairs = zip(taken, inputs, strict=True)
        arrays = {str(value.name): _as_array(feed, value) for value, feed in pairs}
        return _as_outputs(self.run_file(self.path, arrays), self.graph.outputs)


def with_runner(result: SampleResult, checker: Checker, runner: Runner) -> SampleResult:
    """The result, with the runner's error beside each output's."""
    case = result.case
    feeds = case.feeds(checker.runner.inputs, checker.source)
    try:
        results = runner(*feeds)
    except Exception as error:  # Whatever the backend raises is a finding about the graph.
        failed = [dataclasses.replace(o, ok=False, runner_error=math.inf) for o in result.outputs]
        failure = f"{type(error).__name__}: {' '.join(str(error).split()):.500}"
        return dataclasses.replace(result, outputs=failed, runner_failure=failure)

    baseline = result.baseline
    if baseline.has_choices:  # The backend makes its own, and only its outputs show them.
        baseline = case.baseline(Choices(r for r in results if r.dtype == torch.int64))
    theirs = checker.outputs(case, results, baseline, result.positions)
    outputs = [
        dataclasses.replace(
            ours,
            ok=ours.ok and real.ok,
            runner_error=real.error,
            limit=max(ours.limit, real.limit) if ours.ok else ours.limit,
        )
        for ours, real in zip(result.outputs, theirs, strict=False)
    ]
    faults = [f"its output {o.name} {o.mismatch or o.flaw}" for o in theirs if o.mismatch or o.flaw]
    return dataclasses.replace(result, outputs=outputs, runner_failure="; ".join(faults) or None)


def _as_array(feed: Any, value: ir.Value) -> np.ndarray:
    assert value.dtype is not None
    tensor = (
        as_real(feed) if torch.is_tensor(feed) else torch.tensor(feed, dtype=TO_TORCH[value.dtype])
    )
    return np.array(ir.tensor(tensor).numpy())


def _as_outputs(returned: Any, values: Sequence[ir.Value]) -> list[torch.Tensor]:
    """Backends choose their own widths at the interface, so each gets the graph's dtype."""
    if isinstance(returned, Mapping):
        is_named = all(value.name in returned for value in values)
        returned = [returned[v.name] for v in values] if is_named else list(returned.values())
    if isinstance(returned, np.ndarray | torch.Tensor):
        returned = [returned]
    if len(returned) != len(values):
        raise ValueError(f"it returned {len(returned)} outputs, and the graph has {len(values)}")
    tensors = (
        r.detach().cpu() if torch.is_tensor(r) else tensor_from(np.asarray(r)) for r in returned
    )
    return [t.to(TO_TORCH[value.dtype]) for t, value in zip(tensors, values, strict=True)]

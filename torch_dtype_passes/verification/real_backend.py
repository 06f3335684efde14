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
from .choices import Choices
from .judging import Judge, Trial
from .measure import as_real
from .samples import tensor_from

Runner = Callable[[str, dict[str, np.ndarray]], Sequence[Any] | Mapping[Any, Any]]


@contextlib.contextmanager
def file_of(given: AnyModel, model: ir.Model) -> Iterator[str]:
    if isinstance(given, str | os.PathLike):
        yield os.fspath(given)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        save(ONNXProgram(model, None), path, external_data=False)
        yield str(path)


def with_runner(trial: Trial, judge: Judge, runner: Runner, path: str) -> Trial:
    """The trial, with the runner's error beside each output's."""
    inputs, case = judge.runner.inputs, trial.case
    feeds = zip(inputs, case.feeds(inputs, judge.source), strict=True)
    arrays = {str(value.name): _as_array(feed, value) for value, feed in feeds}
    try:
        results = _as_outputs(runner(path, arrays), judge.model.graph.outputs)
    except Exception as error:  # Whatever the backend raises is a finding about the graph.
        failed = [dataclasses.replace(o, ok=False, runner_error=math.inf) for o in trial.outputs]
        failure = f"{type(error).__name__}: {' '.join(str(error).split()):.500}"
        return dataclasses.replace(trial, outputs=failed, runner_failure=failure)

    baseline = trial.baseline
    if baseline.has_choices:  # The backend makes its own, and only its outputs show them.
        baseline = judge.baseline(case, Choices(r for r in results if r.dtype == torch.int64))
    theirs = judge.outputs(case, results, baseline)
    outputs = [
        dataclasses.replace(
            ours,
            ok=ours.ok and real.ok,
            runner_error=real.error,
            limit=max(ours.limit, real.limit) if ours.ok else ours.limit,
        )
        for ours, real in zip(trial.outputs, theirs, strict=False)
    ]
    faults = [f"its output {o.name} {o.mismatch or o.flaw}" for o in theirs if o.mismatch or o.flaw]
    return dataclasses.replace(trial, outputs=outputs, runner_failure="; ".join(faults) or None)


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

"""``runner=``: running a file on a real backend, which the user names or gives as a function."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ...metrics.error import as_real
from ...onnx.files.load import AnyModel
from ...onnx.files.save import AtomicProgram
from ...onnx.graph.nodes import TO_TORCH
from ..feeds import fed_inputs, tensor_from
from .process import BackendProcess, require_runner_name

RunFile = Callable[[str, dict[str, np.ndarray]], Sequence[Any] | Mapping[Any, Any]]


def check_runner(runner: object) -> None:
    if isinstance(runner, str):
        require_runner_name(runner)
    elif runner is not None and not callable(runner):
        raise TypeError(
            f"runner= takes a backend's name or a function of (path, feeds), not {runner!r}."
        )


class NamedRunner:
    """The `RunFile` of a backend by name. It keeps the last file open."""

    def __init__(self, process: BackendProcess) -> None:
        self.process, self._path = process, ""

    def __call__(self, path: str, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        if path != self._path:
            self._path = ""
            self.process.open(path)
            self._path = path
        return self.process.run(feeds)


@contextlib.contextmanager
def started(runner: str | RunFile | None) -> Iterator[RunFile | None]:
    if not isinstance(runner, str):
        yield runner
        return
    with BackendProcess(runner) as process:
        yield NamedRunner(process)


def name_of_runner(runner: RunFile | None) -> str | None:
    if isinstance(runner, NamedRunner):
        return runner.process.name
    return runner and getattr(runner, "__name__", type(runner).__name__)


def ops_left_to_the_cpu(runner: RunFile | None) -> tuple[str, ...]:
    """Returns the op types that the runner left to the CPU in its last file.

    A user's function does not tell.
    """
    return tuple(sorted(runner.process.on_cpu)) if isinstance(runner, NamedRunner) else ()


@contextlib.contextmanager
def file_of(given: AnyModel, model: ir.Model) -> Iterator[str]:
    if isinstance(given, str | os.PathLike):
        yield os.fspath(given)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        AtomicProgram(model, None).save(path)
        yield str(path)


@dataclasses.dataclass(frozen=True)
class RealRunner:
    """The `Runner` of a `RunFile`, which gets the file's path and arrays by name."""

    run_file: RunFile
    path: str
    model: ir.Model

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        pairs = zip(fed_inputs(self.model), inputs, strict=True)
        arrays = {str(value.name): _as_array(feed, value) for value, feed in pairs}
        return _as_outputs(self.run_file(self.path, arrays), self.model.graph.outputs)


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
    # A runner may fill the same buffers in its next call.
    return [t.to(TO_TORCH[v.dtype], copy=True) for t, v in zip(tensors, values, strict=True)]

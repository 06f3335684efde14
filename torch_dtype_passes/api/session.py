"""`Session`: runs an ONNX file as a backend would, behind onnxruntime's interface."""

import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..compat.tracing_lock import graph_work
from ..errors import DtypeError, InputError
from ..onnx.files.load import AnyModel, as_model
from ..onnx.files.parts import split_into_parts
from ..onnx.files.weights import require_weights
from ..onnx.graph.custom_ops import CustomOps
from ..onnx.graph.metadata import describe_node
from ..onnx.graph.nodes import opset_of
from ..runtime.feeds import (
    Runner,
    array_from,
    checked_feeds,
    fed_inputs,
    require_tensors,
    tensor_from,
)
from ..runtime.file_parts import (
    has_untyped_results,
    part_runner,
    type_custom_results,
    with_custom_ops,
)
from ..runtime.real.runner import RealRunner, RunFile, check_runner, file_of, started
from ..runtime.rejection import find_rejection
from ..runtime.strict_runner import StrictRunner
from ..targets.target import Target, as_target, backend_for


@dataclass(frozen=True)
class ValueInfo:
    """An input or an output, described as onnxruntime does."""

    name: str
    type: str
    shape: list[int | str | None]


class Session(contextlib.AbstractContextManager["Session"]):
    """Runs an ONNX model with true half rounding, in the place of an onnxruntime session.

    Any number of threads may call it, and their calls take turns.

    Args:
        model: A path, a ModelProto, an ``ir.Model`` or an ONNXProgram.
        target: The backend that must load the graph, and whose kernels are simulated.
        runner: A real backend, as in `verify`, which runs the file instead. Its process ends with
            `close`, with a ``with`` block, or with the session.
        custom_ops: A function for each op that onnxruntime lacks, as in `lower_precision`.
    """

    def __init__(
        self,
        model: AnyModel,
        *,
        target: str | Target | None = None,
        runner: str | RunFile | None = None,
        custom_ops: CustomOps | None = None,
    ) -> None:
        check_runner(runner)
        self.model = as_model(model, "Session")
        require_weights(self.model)
        graph = with_custom_ops(self.model, custom_ops)
        backend = backend_for(as_target(target), opset_of(graph)) if target else None
        if found := find_rejection(graph, backend):
            where = f" at {describe_node(found.node)}" if found.node else ""
            remedy = "Legalize it for that target" if found.kind == "unloadable" else "Mend it"
            raise DtypeError(f"The graph is {found.kind}{where}: {found.reason}. {remedy}.")
        with graph_work():
            parts = split_into_parts(graph, at_custom_ops=False)
        self._before, self._after = map(part_runner, (parts.before, parts.after))
        model, graph = model if parts.core is graph else parts.core, parts.core
        require_tensors(graph)
        self._core, self._inputs = graph, fed_inputs(self.model)
        self._defaults = [value for value in graph.graph.inputs if value.is_initializer()]
        self._lock, self._runners = threading.RLock(), dict[frozenset[str], Runner]()
        self._open: Callable[[ir.Model], Runner]
        with contextlib.ExitStack() as resources:
            if run_file := resources.enter_context(started(runner)):
                path = resources.enter_context(file_of(model, graph))
                self._open = functools.partial(RealRunner, run_file, path)
            else:
                self._open = lambda model: StrictRunner(model, backend).for_many_calls()
            if not has_untyped_results(graph):
                self._runners[frozenset()] = self._open(graph)
            self._release = weakref.finalize(self, resources.pop_all().close)
        self._needs_resources = run_file is not None

    def close(self) -> None:
        """Ends the runner's process, once the call that is under way has returned."""
        with self._lock:
            self._release()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        """Returns all outputs, for tensors in the order of the inputs."""
        require_tensors(self.model)
        return self._run(frozenset(), checked_feeds(self._inputs, inputs))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[np.ndarray]:
        """Returns the named outputs, or all.

        bfloat16 goes in and out as an array of ``ml_dtypes``.
        """
        taken = [str(value.name) for value in self._inputs]
        given = [str(value.name) for value in self.model.graph.outputs]
        overridden = frozenset(input_feed) & {str(value.name) for value in self._defaults}
        if set(input_feed) - overridden != set(taken):
            raise InputError(
                f"The graph takes {taken}, but got {list(input_feed)}. Feed each once."
            )
        if unknown := [name for name in output_names or () if name not in given]:
            raise InputError(f"The graph has no output {unknown[0]!r}. Use some of {given}.")
        values = self._before(input_feed)
        inputs = [value for value in self._core.graph.inputs if value.name in values]
        arrays = (values[str(value.name)] for value in inputs)
        feeds = checked_feeds(
            inputs, [tensor_from(x) if isinstance(x, np.ndarray) else x for x in arrays]
        )
        results = zip(self._core.graph.outputs, self._run(overridden, feeds), strict=True)
        values = self._after(values | {str(value.name): array_from(x) for value, x in results})
        return [values[name] for name in output_names or given]

    def _run(self, overridden: frozenset[str], feeds: list[torch.Tensor]) -> list[torch.Tensor]:
        # A runner has one pipe or one set of buffers, and the simulation maps weights on first use.
        with self._lock:
            if self._needs_resources and not self._release.alive:
                raise InputError("The session is closed, and its runner with it. Open a new one.")
            if overridden not in self._runners:
                model = self._core.clone()
                for name in overridden:
                    model.graph.initializers.pop(name).const_value = None
                if has_untyped_results(model):
                    type_custom_results(model, feeds)
                self._runners[overridden] = self._open(model)
            return self._runners[overridden](*feeds)

    def get_inputs(self) -> list[ValueInfo]:
        return list(map(_described, self._inputs))

    def get_overridable_initializers(self) -> list[ValueInfo]:
        """Returns the weights that are inputs too, and so may be fed to `run`."""
        return list(map(_described, self._defaults))

    def get_outputs(self) -> list[ValueInfo]:
        return list(map(_described, self.model.graph.outputs))

    def get_providers(self) -> list[str]:
        """Names the CPU provider, since the arrays are on the CPU wherever they were computed."""
        return ["CPUExecutionProvider"]

    def get_modelmeta(self) -> Any:
        return types.SimpleNamespace(custom_metadata_map=dict(self.model.metadata_props))


def _described(value: ir.Value) -> ValueInfo:
    shape = [size if isinstance(size, int) else size.value for size in value.shape or ()]
    kind = f"tensor({(value.dtype or ir.DataType.UNDEFINED).name.lower()})"
    is_a_sequence = isinstance(value.type, ir.SequenceType)
    return ValueInfo(str(value.name), f"seq({kind})" if is_a_sequence else kind, shape)

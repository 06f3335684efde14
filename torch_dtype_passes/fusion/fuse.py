"""Tries each optimizer on a graph, and keeps the fusions that are right and run on the target."""

import collections
import contextlib
import logging
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir
import torch

from ..compat.tracing_lock import graph_work
from ..errors import InputError
from ..formats.keys import GUARD_KEY
from ..metrics.error import as_real, worst_error
from ..onnx.files.float32_form import float32_form
from ..onnx.files.weights import load_all_weights
from ..onnx.graph.nodes import is_op, opset_of, tensor_view
from ..rules.lattice import HALVES
from ..runtime.default_session import default_session_failure
from ..runtime.errors import RunError
from ..runtime.feeds import fed_inputs
from ..runtime.interpreter import OnnxInterpreter
from ..targets.onnxruntime_cpu.session import require_onnxruntime
from ..targets.target import Target, backend_for
from .optimizers import FUSIONS, OPTIMIZERS, Optimizer
from .trial_inputs import inputs_like

_LOGGER = logging.getLogger("torch_dtype_passes")
_SAME_IN_FLOAT32 = 5e-5  # A fused kernel adds in another order.


def require_fusing_target(target: Target) -> None:
    if not target.base.startswith("onnxruntime"):
        raise InputError(
            f"fuse=True writes ops that only onnxruntime has, and the target is {target.base!r}. "
            "Give one such as target='onnxruntime-cuda', or leave fuse= out."
        )
    require_onnxruntime("fuse=True")


@graph_work()
def fused(model: ir.Model, sample: Sequence[torch.Tensor], target: Target) -> ir.Model:
    """Returns a copy with fused kernels. ``sample`` has a tensor for each input that is fed."""
    judge, model = _Judge(model, sample, target), model.clone()
    load_all_weights(model)
    for optimizer in OPTIMIZERS:
        model = judge.attempt(optimizer, model, FUSIONS) or _one_by_one(judge, optimizer, model)
    return model


def _one_by_one(judge: "_Judge", optimizer: Optimizer, model: ir.Model) -> ir.Model:
    """Adds each kind of fusion that is right, unless the optimizer fails even with none."""
    result, kept = judge.attempt(optimizer, model, ()), list[str]()
    for kind in FUSIONS if result else ():
        if more := judge.attempt(optimizer, model, [*kept, kind]):
            result, kept = more, [*kept, kind]
    return result or model


class _Judge:
    """Compares the float32 forms of two graphs, so that no rounding to half hides a fault."""

    def __init__(self, model: ir.Model, sample: Sequence[torch.Tensor], target: Target) -> None:
        self._original, self._backend = model, backend_for(target, opset_of(model))
        form = float32_form(model)
        # A fusion may swap a constant that was rounded to half for the exact one.
        self._limit = max([_SAME_IN_FLOAT32, *(float(d.eps) for d in form.halves.values())])
        first = [as_real(x.float() if x.dtype in HALVES else x) for x in sample]
        run = OnnxInterpreter(form.model)
        self._cases = [(first, _outputs(run, first))]
        for feeds in inputs_like(first, fed_inputs(model)):
            with contextlib.suppress(RunError):
                self._cases.append((feeds, _outputs(run, feeds)))

    def attempt(
        self, optimizer: Optimizer, model: ir.Model, kinds: Collection[str]
    ) -> ir.Model | None:
        """Returns the optimizer's result if that is right, or ``model`` if it fused nothing."""
        try:
            result = optimizer(model, kinds)
            if _count_fused(result) == _count_fused(model):
                return model
            problem = self._problem_with(result)
        except Exception as error:  # Neither optimizer is made for all graphs.
            problem = repr(error)
        if problem:
            _LOGGER.debug("Not fusing %s: %s", ", ".join(kinds), problem)
            return None
        return result

    def _problem_with(self, model: ir.Model) -> str | None:
        if _interface(model) != _interface(self._original):
            return "the inputs, the outputs or the guards would change"
        form = float32_form(model).model
        new = _count_ops(model).keys() - _count_ops(self._original).keys()
        for node in form.graph.all_nodes():
            if (node.domain, node.op_type) in new and not self._backend.runs_as_it_is(node):
                return f"the target has no kernel for {node.op_type}"
        run = OnnxInterpreter(form)
        for feeds, want in self._cases:
            if not (error := worst_error(_outputs(run, feeds), want, torch.float32)) <= self._limit:
                return f"an output would be off by {error:.2g}"
        return default_session_failure(model, self._backend.name)


def _outputs(run: OnnxInterpreter, feeds: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor_view(np.asarray(result)) for result in run(feed.numpy() for feed in feeds)]


def _count_ops(model: ir.Model) -> collections.Counter[tuple[str, str]]:
    return collections.Counter((node.domain, node.op_type) for node in model.graph.all_nodes())


def _count_fused(model: ir.Model) -> dict[tuple[str, str], int]:
    return {op: n for op, n in _count_ops(model).items() if op[0] or "Normalization" in op[1]}


def _interface(model: ir.Model) -> list[object]:
    values = (*model.graph.inputs, *model.graph.outputs)
    reshapes = (node for node in model.graph.all_nodes() if is_op(node, "Reshape"))
    guards = (node.name for node in reshapes if GUARD_KEY in node.metadata_props)
    return [[(value.name, value.type) for value in values], set(guards)]

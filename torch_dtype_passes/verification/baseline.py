"""The two runs that an ONNX graph is judged by: eager, and eager at a higher precision."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from ..compat.operators import ASSERT_METADATA
from ..compat.trees import tree_leaves, tree_map
from ..errors import InputError
from ..fx.execution import Execution
from ..fx.nodes import dtype_of, op_of, origin_of
from ..fx.passes.resolve_autocast import resolve_autocast
from ..fx.program_draft import ProgramDraft
from ..origin import Origin
from ..rules.lattice import FLOATS, HALVES
from ..rules.schemas import aten
from .sketches import sample


@dataclass(frozen=True)
class Checkpoint:
    """Samples of one op's result."""

    origin: Origin
    dtype: torch.dtype
    eager: torch.Tensor
    reference: torch.Tensor


@dataclass(frozen=True)
class Baseline:
    eager: list[Any]
    reference: list[Any]
    narrowest: torch.dtype  # The least precise float dtype that eager computes in.
    # By module, source line and shape: all that an ONNX value can be matched on.
    checkpoints: dict[tuple[str, str, tuple[int, ...]], list[Checkpoint]]


class _Widened(Execution):
    """Runs with some float dtypes replaced by a wider one. Weights convert only while in use."""

    def __init__(
        self, draft: ProgramDraft, narrow: frozenset[torch.dtype], wide: torch.dtype, observe: Any
    ) -> None:
        super().__init__(draft, observe)
        self._narrow, self._wide = narrow, wide

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return self._wide if value in self._narrow else value
        is_narrow = isinstance(value, torch.Tensor) and value.dtype in self._narrow
        return value.to(self._wide) if is_narrow else value

    def compute(self, node: fx.Node) -> Any:
        value = super().compute(node)
        is_parameter = isinstance(value, torch.nn.Parameter)
        return value if is_parameter else tree_map(self._widened, value)

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if node.target is ASSERT_METADATA:
            return None
        if node.target is not aten.view.dtype and (
            op_of(node) or node.target.__module__ == "_operator"
        ):
            try:
                return super().call(node, *tree_map(self._widened, (args, kwargs)))
            except (AssertionError, NotImplementedError, RuntimeError):
                pass  # A quantized or custom op may take only its own dtypes.

        def as_recorded(operand: fx.Node) -> Any:
            dtype = dtype_of(operand)
            return self.env[operand] if dtype is None else self.env[operand].to(dtype)

        return super().call(node, *fx.node.map_arg((node.args, node.kwargs), as_recorded))


def run_baseline(exported: ExportedProgram, inputs: Sequence[Any]) -> Baseline:
    draft = ProgramDraft(exported)
    resolve_autocast(draft)
    dtypes = {dtype_of(node) for module in draft.modules() for node in module.graph.nodes}
    narrowest = max(
        (d for d in FLOATS if d in dtypes), key=lambda d: torch.finfo(d).eps, default=torch.float32
    )
    narrow, wide = (
        (HALVES, torch.float32)
        if narrowest in HALVES
        else (frozenset({torch.float32}), torch.float64)
    )

    samples: dict[fx.Node, tuple[tuple[int, ...], torch.Tensor]] = {}
    checkpoints = collections.defaultdict(list)

    def remember(node: fx.Node, value: Any) -> None:
        if node.op == "call_function" and dtype_of(node) in FLOATS:
            samples[node] = (tuple(value.shape), sample(value))

    def pair(node: fx.Node, value: Any) -> None:
        if node in samples and samples[node][0] == tuple(value.shape):
            shape, eager = samples.pop(node)
            origin = origin_of(node)
            checkpoint = Checkpoint(origin, eager.dtype, eager, sample(value))
            checkpoints[origin.module, origin.source, shape].append(checkpoint)

    try:
        eager = Execution(draft, remember).outputs(inputs)
    except (AssertionError, IndexError, RuntimeError) as error:
        raise InputError(
            f"The model itself fails on these inputs ({error}). Give inputs that it accepts."
        ) from error
    reference = _Widened(draft, narrow, wide, pair).outputs(inputs)
    return Baseline(eager, reference, narrowest, dict(checkpoints))


def run_module(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The module's own outputs, flattened. It runs on copies of its buffers and inputs."""

    def copied(value: Any) -> Any:
        return value.clone() if isinstance(value, torch.Tensor) else value

    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with torch.no_grad():
        call = tree_map(copied, (tuple(args), dict(kwargs)))
        return list(tree_leaves(torch.func.functional_call(module, buffers, *call)))

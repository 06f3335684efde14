"""Predicts the lowered ONNX graph's outputs by rounding a float32 run where that graph rounds."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from ..compat.onnx_exporter import default_opset
from ..compat.symbols import example_size
from ..compat.trees import tree_map
from ..decompositions.attention import narrow_mask, zero_drowned_queries
from ..decompositions.registry import decompositions_with
from ..fx.execution import Execution, own_random_numbers, tensors_in
from ..fx.nodes import op_of
from ..fx.program_draft import ProgramDraft
from ..rules.lattice import convert_number
from ..rules.schemas import aten, bind, unbind
from ..verification.measure import worst_error
from .candidates import Candidate
from .ranges import ATTENTION


def _linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    if x.ndim == 2 or bias is None:
        return aten.linear(x, weight, bias)
    return aten.linear(x, weight) + bias


# Common ops that the exporter translates to several ONNX ops, each of which rounds.
_TRANSLATED_AS: dict[Any, Callable[..., torch.Tensor]] = {
    aten.linear.default: _linear,
    aten.silu.default: lambda x: x * x.sigmoid(),
    aten.rsqrt.default: lambda x: x.sqrt().reciprocal(),
}


def rounded(value: Any, half: torch.dtype) -> Any:
    is_float32 = isinstance(value, torch.Tensor) and value.dtype == torch.float32
    return value.to(half).float() if is_float32 else value


class _RoundEachOp(TorchFunctionMode):
    def __init__(self, half: torch.dtype) -> None:
        super().__init__()
        self.half = half

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "mul" and isinstance(args[-1], float):
            args = (*args[:-1], convert_number(args[-1], self.half))
        return tree_map(lambda value: rounded(value, self.half), func(*args, **(kwargs or {})))


class Simulation(Execution):
    """Runs the float32 draft as if the nodes in ``lowered`` ran in half."""

    def __init__(
        self,
        draft: ProgramDraft,
        candidates: Mapping[fx.Node, Candidate],
        lowered: Collection[fx.Node],
    ) -> None:
        super().__init__(draft)
        self.candidates, self.lowered = candidates, lowered
        self._decompositions = decompositions_with(opset=default_opset(), for_onnx=False)

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if node in self.lowered:
            return self.call_in_half(node, args, kwargs)
        return super().call(node, args, kwargs)

    def call_in_half(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        op, plan = op_of(node), self.candidates[node].plan
        assert op is not None
        half, arguments = plan.compute, bind(op, args, kwargs)
        if op is ATTENTION and getattr(arguments.get("attn_mask"), "dtype", None) == torch.float32:
            mask, is_drowned = narrow_mask(arguments["attn_mask"], half)
            arguments |= {
                "attn_mask": rounded(mask, half),
                "query": zero_drowned_queries(arguments["query"], is_drowned),
            }
        for name in arguments.keys() & set(plan.converted):
            value = arguments[name]
            is_number = isinstance(value, float)
            arguments[name] = (
                convert_number(value, half)
                if is_number
                else tree_map(lambda v: rounded(v, half), value)
            )
        decomposition = next(
            (d for d in self._decompositions.get(op, ()) if d.applies(half, arguments)), None
        )
        args, kwargs = unbind(op, arguments)
        with _RoundEachOp(half):
            if decomposition is None and op not in _TRANSLATED_AS:
                return op(*args, **kwargs)
            result = (
                decomposition(op, arguments)
                if decomposition
                else _TRANSLATED_AS[op](*args, **kwargs)
            )
        return _laid_out_like(result, node.meta["val"])


def _laid_out_like(value: Any, recorded: Any) -> Any:
    """A later view may count on eager's strides."""
    if not isinstance(value, torch.Tensor):
        return value
    strides = [example_size(stride) or 0 for stride in recorded.stride()]
    order = sorted(range(value.ndim), key=strides.__getitem__, reverse=True)
    return value.permute(order).contiguous().permute([order.index(d) for d in range(value.ndim)])


class _Attribution(Simulation):
    """Runs in float32, and weighs each node's own half error by the outputs' gradient."""

    def __init__(
        self,
        draft: ProgramDraft,
        candidates: Mapping[fx.Node, Candidate],
        lowered: Collection[fx.Node],
    ) -> None:
        super().__init__(draft, candidates, lowered)
        self.local = dict.fromkeys(lowered, 0.0)
        self.weighted = dict.fromkeys(lowered, 0.0)

    def take(self, node: fx.Node, value: Any) -> Any:
        return value.detach() if node in self.draft.inputs and torch.is_tensor(value) else value

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if node in self.lowered:  # First, so that both calls draw the same random numbers.
            with torch.no_grad(), own_random_numbers(tensors_in(args)):
                approximate = tensors_in(self.call_in_half(node, args, kwargs))
        exact = Execution.call(self, node, args, kwargs)
        if node in self.lowered:
            with torch.no_grad():
                error = worst_error(
                    approximate, tensors_in(exact), self.candidates[node].plan.compute
                )
                self.local[node] = min(error, 1.0) ** 2
            for want, got in zip(tensors_in(exact), approximate, strict=True):
                if want.dtype == torch.float32 and want.shape == got.shape:
                    self._weigh(node, want, (got - want.detach()).nan_to_num(0, 0, 0))
                elif self.local[node]:  # A decision flipped, and has no gradient.
                    self.weighted[node] += self.local[node]
        return exact

    def _weigh(self, node: fx.Node, value: torch.Tensor, error: torch.Tensor) -> None:
        def add_up(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                self.weighted[node] += (
                    (gradient * error).nan_to_num(0, 0, 0).double().square().sum().item()
                )

        (value if value.requires_grad else value.requires_grad_()).register_hook(add_up)


def estimate_harm(
    draft: ProgramDraft,
    candidates: Mapping[fx.Node, Candidate],
    lowered: Collection[fx.Node],
    inputs: Sequence[Any],
) -> dict[fx.Node, float]:
    """Each node's share of the squared output error, from one forward and one backward pass."""
    attribution = _Attribution(draft, candidates, lowered)
    generator = torch.Generator().manual_seed(0)
    try:
        outputs = [o for o in tensors_in(attribution.outputs(inputs, grad=True)) if o.requires_grad]
        # A random direction stands for all of them.
        directions = [
            torch.randn(o.shape, generator=generator).to(o) / (o.detach().norm() or 1)
            for o in outputs
        ]
        torch.autograd.backward(outputs, directions)
    except (AssertionError, RuntimeError):  # An op has no derivative, so local errors must do.
        return attribution.local
    return {
        node: harm + 1e-3 * attribution.local[node] for node, harm in attribution.weighted.items()
    }

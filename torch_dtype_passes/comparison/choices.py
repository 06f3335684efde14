"""Lets the reference follow the graph's random draws and tie-breaks.

Equal scores may come in any order, and a random op may draw anything. What follows from such a
choice, such as the expert that a token goes to, can be compared only if all sides chose alike.
"""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import fx

from ..fx.nodes import op_of, packet_of
from ..onnx.graph.metadata import onnx_origin
from ..onnx.graph.nodes import is_op
from ..rules.schemas import aten, bind
from ..runtime.strict_runner import Probe
from .program.runs import Operands

_RANKS = {aten.argmax, aten.argmin, aten.argsort, aten.kthvalue, aten.sort, aten.topk}
_EXTREMES = {aten.max.dim, aten.min.dim}
_UNIFORM, _NORMAL = "RandomUniform", "RandomNormal"
_DRAWS = {
    aten.rand: _UNIFORM,
    aten.rand_like: _UNIFORM,
    aten.randn: _NORMAL,
    aten.randn_like: _NORMAL,
}
_ONNX_DRAWS = (_NORMAL, f"{_NORMAL}Like", _UNIFORM, f"{_UNIFORM}Like")
_LOOKAHEAD = 4


class _Draw(NamedTuple):
    distribution: str
    op: str | None  # The aten op that it stands for, if the exporter said so.
    numbers: torch.Tensor  # As from the standard form of that distribution.


class Choices:
    """The random draws and the tie-breaks of one run of the graph, in order."""

    def __init__(self, indices: Iterable[torch.Tensor] = ()) -> None:
        self._indices: dict[int, list[torch.Tensor]] = collections.defaultdict(list)  # By size.
        self._next: dict[int, int] = collections.Counter()
        self._draws: dict[int, list[_Draw]] = collections.defaultdict(list)
        self._taken: dict[int, list[_Draw]] = collections.defaultdict(list)
        self.were_asked_for = False
        for tensor in indices:
            self._indices[tensor.numel()].append(tensor)

    @staticmethod
    def shown_by(outputs: Iterable[torch.Tensor]) -> "Choices":
        """Reads a real backend's choices from its outputs. Its inner values cannot be seen."""
        return Choices(output for output in outputs if output.dtype == torch.int64)

    def note(self, probe: Probe, value: torch.Tensor) -> None:
        if is_op(probe.node, "ArgMax", "ArgMin") or (
            is_op(probe.node, "TopK") and probe.position == 1
        ):
            self._indices[value.numel()].append(value)
        elif is_op(probe.node, *_ONNX_DRAWS):
            self._draws[value.numel()].append(_standardized(probe.node, value))

    def draw(self, node: fx.Node, own: Any) -> torch.Tensor | None:
        """Returns the graph's numbers for a plain random op, if it has any.

        They are the graph's only if they follow eager's distribution. A mean or a scale that the
        graph adds is taken out, and so shows as an error in what follows.
        """
        if (distribution := _DRAWS.get(packet_of(node))) is None:
            return None
        waiting, taken = self._draws[own.numel()], self._taken[own.numel()]
        self.were_asked_for = True
        is_alone = len(waiting) == 1 and not taken and waiting[0].op is None
        place = next(
            (i for i, d in enumerate(waiting) if is_alone or d.op == str(node.target)), None
        )
        if place is None:
            return None
        found = waiting.pop(place)
        is_repeated = own.numel() > 4 and any(torch.equal(found.numbers, d.numbers) for d in taken)
        taken.append(found)
        if found.distribution != distribution or is_repeated:
            return own.clone()
        return found.numbers.reshape(own.shape).to(own)

    def ties(
        self, node: fx.Node, operands: list[Operands], reference: Any
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Returns the graph's indices for a ranking op, and where they are equally right."""
        op = op_of(node)
        if op is None or not (op in _EXTREMES or op.overloadpacket in _RANKS):
            return None
        own, (eager, exact) = indices_in(reference), (args[0] for args, _ in operands)
        dim = bind(op, *operands[0]).get("dim", None if "argm" in str(op) else -1)
        if not own.numel() or not exact.ndim:
            return None
        if dim is None:
            eager, exact, dim = eager.flatten(), exact.flatten(), 0
        shape = list(exact.shape)
        shape[dim] = -1
        best = exact.gather(dim, own.reshape(shape))
        slack = _slack(eager, exact, best)

        key, self.were_asked_for = own.numel(), True
        # The graph may have ranked something that the program does not, so look a little ahead.
        for position in range(self._next[key], len(self._indices[key]))[:_LOOKAHEAD]:
            chosen = self._indices[key][position].to(own).reshape(shape)
            inside = chosen.clamp(0, exact.shape[dim] - 1)
            picked = exact.gather(dim, inside)
            is_equal = picked == best
            if slack is not None:
                is_equal |= (picked - best).abs() <= slack
            is_distinct = inside.sort(dim).values.diff(dim=dim).all(dim, keepdim=True)
            is_tie = (is_equal & (chosen == inside)).all(dim, keepdim=True) & is_distinct
            if is_tie.float().mean() >= 0.5:
                self._next[key] = position + 1
                return chosen.reshape(own.shape), is_tie.expand_as(chosen).reshape(own.shape)
        return None


def _standardized(node: ir.Node, numbers: torch.Tensor) -> _Draw:
    distribution, get = node.op_type.removesuffix("Like"), node.attributes.get_float
    if distribution == _NORMAL:
        start, width = get("mean", 0.0), get("scale", 1.0)
    else:
        start, width = get("low", 0.0), get("high", 1.0) - get("low", 0.0)
    op = onnx_origin(node).op
    # Numbers of no width are all the same, and no standard ones give them.
    distribution = distribution if width else "constant"
    return _Draw(
        distribution, None if op == node.op_type else op, (numbers.double() - start) / width
    )


def indices_in(result: Any) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else result[1]


def _slack(eager: torch.Tensor, exact: torch.Tensor, best: torch.Tensor) -> torch.Tensor | None:
    """Returns how far apart two scores can be and still change places through rounding."""
    if not eager.is_floating_point():
        return None
    is_score = exact.abs() <= 100 * best.abs().nan_to_num(0, 0, 0).max()  # And not a mask.
    noise, size = ((v[is_score].double().square().mean().sqrt()) for v in (eager - exact, exact))
    if not 0 < noise <= 0.1 * size:  # They are exact, or else no tie can excuse them.
        return None
    return 8 * noise + torch.finfo(eager.dtype).eps * best.abs().nan_to_num(0, 0, 0)


def can_follow(draw: ir.Node) -> bool:
    """Whether eager can take its numbers from this random node."""
    return onnx_origin(draw).op.rpartition(".")[0] in map(str, _DRAWS)

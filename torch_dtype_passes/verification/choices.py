"""Where an op has several right answers, eager and the reference go on with the graph's.

Equal scores may come in any order, and a random op may draw anything. What follows from such a
choice, such as the expert that a token goes to, can be compared only if all sides chose alike.
"""

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from ..backends.strict_runner import Probe
from ..fx.nodes import op_of
from ..onnx.graphs import is_op
from ..onnx.metadata import origin_of
from ..rules.schemas import aten, bind
from .runs import Operands

_RANKS = {aten.argmax, aten.argmin, aten.argsort, aten.kthvalue, aten.sort, aten.topk}
_EXTREMES = {aten.max.dim, aten.min.dim}
_DRAWS = {aten.rand, aten.rand_like, aten.randn, aten.randn_like}
_ONNX_DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_INDICES = "indices"
_LOOKAHEAD = 4


class Choices:
    """What the graph chose, in its order."""

    def __init__(self, indices: Iterable[torch.Tensor] = ()) -> None:
        self._made: dict[tuple[str, int], list[torch.Tensor]] = collections.defaultdict(list)
        self._next: dict[tuple[str, int], int] = collections.Counter()
        self.were_asked_for = False
        for tensor in indices:
            self._made[_INDICES, tensor.numel()].append(tensor)

    def note(self, probe: Probe, value: torch.Tensor) -> None:
        if is_op(probe.node, "ArgMax", "ArgMin") or (
            is_op(probe.node, "TopK") and probe.position == 1
        ):
            self._made[_INDICES, value.numel()].append(value)
        elif is_op(probe.node, *_ONNX_DRAWS):
            self._made[origin_of(probe.node).op, value.numel()].append(value)

    def draw(self, node: fx.Node, own: Any) -> torch.Tensor | None:
        """The numbers that the graph drew for this op, if it is a plain draw."""
        op = op_of(node)
        if op is None or op.overloadpacket not in _DRAWS:
            return None
        key, self.were_asked_for = (str(op), own.numel()), True
        if self._next[key] == len(self._made[key]):
            return None
        self._next[key] += 1
        return self._made[key][self._next[key] - 1].reshape(own.shape).to(own)

    def ties(
        self, node: fx.Node, operands: list[Operands], reference: Any
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The graph's indices for a ranking op, and where they are as good as the reference's."""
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

        key, self.were_asked_for = (_INDICES, own.numel()), True
        # The graph may have ranked something that the program does not, so look a little ahead.
        for position in itertools.islice(range(self._next[key], len(self._made[key])), _LOOKAHEAD):
            chosen = self._made[key][position].to(own).reshape(shape)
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


def indices_in(result: Any) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else result[1]


def _slack(eager: torch.Tensor, exact: torch.Tensor, best: torch.Tensor) -> torch.Tensor | None:
    """How far apart two scores can be and still change places through rounding."""
    if not eager.is_floating_point():
        return None
    is_score = exact.abs() <= 100 * best.abs().nan_to_num(0, 0, 0).max()  # And not a mask.
    noise, size = ((v[is_score].double().square().mean().sqrt()) for v in (eager - exact, exact))
    if not 0 < noise <= 0.1 * size:  # They are exact, or else no tie can excuse them.
        return None
    return 8 * noise + torch.finfo(eager.dtype).eps * best.abs().nan_to_num(0, 0, 0)

"""The baseline of a program: eager and a run in higher precision, in step."""

import collections
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from ...compat.operators import is_random
from ...compat.programs import flat_inputs
from ...compat.trees import leaf_paths, tree_flatten, tree_leaves
from ...fx.interpreter import gpus_of, own_random_numbers, tensors_in
from ...fx.nodes import all_nodes, dtype_of, mutates, op_of, origin_of
from ...metrics.error import as_real
from ...metrics.limits import Expected, is_within_rounding
from ...metrics.sketches import extremes, is_finite, subsample
from ...origin import Origin
from ...rules.lattice import FLOATS, HALVES, narrowest
from ...rules.mask_values import FILL_SIZE, MASK_SIZE
from ...rules.schemas import aten
from ...samples.calls import Call
from ..baseline import Baseline, Checkpoint, History
from ..choices import Choices, indices_in
from .reruns import Reruns
from .runs import EagerMode, Operands, WidenedMode, run_program

_SOFTMAXES = {aten.softmax, aten.log_softmax}


class ProgramBaseline(Baseline):
    def __init__(
        self, program: ExportedProgram, call: Call, choices: Choices, state: Sequence[str] = ()
    ) -> None:
        """The program's last outputs are the next values of ``state``."""
        self.state = state
        self._program, self._inputs, self._choices = program, flat_inputs(program, *call), choices
        results = {dtype_of(node) for node in program.graph.output_node().all_input_nodes}
        is_half = results & HALVES and not results & (FLOATS - HALVES)
        self._wide = WidenedMode(torch.float32 if is_half else torch.float64)
        # By memory, since a write through one view changes them all.
        self._histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()
        self._reruns = Reruns(program, self._inputs, self._wide)
        self.checkpoints = collections.defaultdict(list)
        self.random = []
        self.fewest_drawn = sys.maxsize
        self._left_something_to_chance = False

        with own_random_numbers(self._inputs):
            modes = EagerMode(), self._wide
            self.eager, self.reference = run_program(program, self._inputs, modes, self._step)
        self.histories = [self._history_of(output) for output in self.eager]
        self._spec = program.call_spec.out_spec
        self.structure = lambda leaves: self._spec.unflatten(leaves[: self._spec.num_leaves])
        self.uncaptured = set()

    @property
    def has_choices(self) -> bool:
        return self._choices.were_asked_for

    @property
    def paths(self) -> list[list[str]]:
        return [*leaf_paths(self.structure(self.eager)), *([name, "next"] for name in self.state)]

    def with_noise(self, half: torch.dtype | None) -> Iterator[list[Any]]:
        return map(self._where_captured, self._reruns.with_noise(half))

    def perturbed_runs(self, error: float, half: torch.dtype | None) -> Iterator[list[Any]]:
        return map(self._where_captured, self._reruns.perturbed_runs(error, half))

    def nearby(self) -> Iterator[list[Any]]:
        return map(self._where_captured, self._reruns.nearby)

    def redrawn(self) -> Iterator[list[Any]]:
        yield from map(self._where_captured, self._reruns.redrawn)

    def _where_captured(self, outputs: list[Any]) -> list[Any]:
        """Restores the outputs in which the module differs from its capture.

        A run of the capture says nothing about those.
        """
        return [v if i in self.uncaptured else outputs[i] for i, v in enumerate(self.reference)]

    def defer_to(self, run: Callable[..., Any]) -> None:
        """Makes the module the truth. ``run`` is `run_module` for it and this sample."""
        own, spec = tree_flatten(run())
        captured, first_state = self.eager, len(self.eager) - len(self.state)
        own += self.eager[first_state:]
        if self._left_something_to_chance:  # The module knows nothing of the graph's choices.
            with own_random_numbers(self._inputs):
                (captured,) = run_program(self._program, self._inputs, [EagerMode()])
        if len(own) == len(captured):
            pairs = enumerate(zip(own, captured, strict=True))
            self.uncaptured = {i for i, pair in pairs if not self._agree(i, *pair)}
        else:
            self._spec, self.uncaptured = spec, set(range(len(own)))
            computed_in = narrowest(*(history.computed_in for history in self.histories))
            self.histories = [History(computed_in)] * len(own)
        exact = _in_float64(run, own, self.reference[first_state:]) if self.uncaptured else own
        self.reference = [
            v if i in self.uncaptured else self.reference[i] for i, v in enumerate(exact)
        ]
        self.eager = [
            self.eager[i] if self._left_something_to_chance and i not in self.uncaptured else value
            for i, value in enumerate(own)
        ]

    def _agree(self, position: int, own: Any, captured: Any) -> bool:
        if not (torch.is_tensor(own) and torch.is_tensor(captured)):
            return not (torch.is_tensor(own) or torch.is_tensor(captured)) and own == captured
        if (own.dtype, own.shape) != (captured.dtype, captured.shape):
            return False
        expected = Expected(
            self.eager[position],
            self.reference[position],
            narrowest(self.histories[position].computed_in, own.dtype.to_real()),
            lambda: (outputs[position] for outputs in self._reruns.with_noise(None)),
        )
        return is_within_rounding(as_real(own), as_real(captured), expected)

    def _step(
        self, node: fx.Node, operands: list[Operands], run: Callable[[], list[Any]]
    ) -> list[Any]:
        op, given, chosen = op_of(node), tensors_in(operands[0]), self._reruns.chosen
        if op is not None and op.overloadpacket in _SOFTMAXES:
            _copy_fully_masked_rows(*operands)
        bodies = [body for body in operands[0][0] if isinstance(body, fx.GraphModule)]
        may_draw = bodies or is_random(op)
        before = _random_state(self._inputs) if may_draw else None
        results, has_drawn = run(), False
        if before is not None and before != _random_state(self._inputs):
            self.random.append(origin_of(node))
            if (drawn := self._choices.draw(node, results[0])) is not None:
                chosen[node] = lambda own: own.copy_(drawn)
            if has_drawn := drawn is None:
                self.fewest_drawn = min(self.fewest_drawn, *map(torch.numel, tensors_in(results)))
        elif ties := self._choices.ties(node, operands, results[1]):
            chosen[node] = functools.partial(_with_indices, *ties)
        if node in chosen:
            own = tensors_in(results[0])[-1].clone()
            results = [chosen[node](result) for result in results]
            self._left_something_to_chance |= not torch.equal(own, tensors_in(results[0])[-1])
        self._left_something_to_chance |= has_drawn

        made = tensors_in(results[0])
        inner = {dtype_of(inner) for body in bodies for inner in all_nodes(body)}
        history = self._joined(given, inner, {origin_of(node)} if has_drawn else set())
        shared = set() if mutates(node) else {id(_memory_of(value)) for value in given}
        if any(id(_memory_of(value)) not in shared for value in made):
            self._reruns.dtypes[node] = [value.dtype for value in made]
        for value, exact in zip(made, tensors_in(results[1]), strict=False):
            self._record(node, value, exact, history, id(_memory_of(value)) in shared)
        return results

    def _record(
        self, node: fx.Node, value: torch.Tensor, exact: torch.Tensor, past: History, is_view: bool
    ) -> None:
        dtype, latest = narrowest(past.computed_in, value.dtype), past.checkpoints
        if value.dtype in FLOATS and value.shape == exact.shape:
            origin, samples = origin_of(node), (subsample(value), subsample(exact))
            is_lost = not is_finite(value) and is_finite(exact)
            latest = (Checkpoint(origin, dtype, *samples, extremes(exact), is_lost, latest),)
            self.checkpoints[origin.module, origin.source, tuple(value.shape)] += latest
        if not is_view:
            self._histories[_memory_of(value)] = History(dtype, past.random, latest)

    def _history_of(self, value: Any) -> History:
        if not isinstance(value, torch.Tensor):
            return History()
        return self._histories.get(_memory_of(value), History())

    def _joined(
        self, operands: Sequence[torch.Tensor], dtypes: set[Any], random: set[Origin]
    ) -> History:
        pasts = [self._history_of(value) for value in operands]
        return History(
            narrowest(*dtypes, *(past.computed_in for past in pasts)),
            frozenset(random.union(*(past.random for past in pasts))),
            tuple(dict.fromkeys(itertools.chain(*(past.checkpoints[-4:] for past in pasts)))),
        )


def _in_float64(run: Callable[..., Any], eager: list[Any], state: list[Any]) -> list[Any]:
    """Runs the module in float64. One whose code cannot run so is its own reference."""
    try:
        exact = tree_leaves(run(in_float64=True)) + state
    except Exception:
        return eager
    return exact if len(exact) == len(eager) else eager


def _memory_of(value: torch.Tensor) -> Any:
    return value.untyped_storage()


def _with_indices(chosen: torch.Tensor, is_tie: torch.Tensor, result: Any) -> Any:
    indices = indices_in(result)
    indices.copy_(torch.where(is_tie, chosen, indices))
    return result


def _copy_fully_masked_rows(eager: Operands, reference: Operands) -> None:
    """Gives the reference eager's scores in each fully masked row.

    Rounding has erased the scores there, and that is no error.
    """
    (scores, dim, *_), exact = eager[0], reference[0][0]
    if scores.is_floating_point() and scores.numel() and scores.max() > -MASK_SIZE:
        is_masked = (scores.amax(dim, keepdim=True) <= -FILL_SIZE) & scores.isfinite()
        if is_masked.any():
            exact.copy_(torch.where(is_masked, scores, exact))


def _random_state(inputs: Sequence[Any]) -> list[bytes]:
    states = torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus_of(inputs))
    return [state.numpy().tobytes() for state in states]

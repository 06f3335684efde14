"""What a graph is judged by: eager, a reference of higher precision, and how far rounding goes."""

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode

from ..compat.programs import flat_inputs
from ..compat.trees import tree_leaves, tree_map
from ..fx.execution import gpus_of, own_random_numbers, tensors_in
from ..fx.nodes import all_nodes, dtype_of, mutates, op_of, origin_of
from ..origin import Origin
from ..rules.lattice import FLOATS, HALVES
from ..rules.schemas import aten
from .choices import Choices, indices_in
from .runs import Eager, Operands, Widened, run_program
from .samples import Call
from .sketches import extremes, is_finite, sample

_NOISY_RUNS = 12
_SOFTMAXES = {aten.softmax, aten.log_softmax}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Samples of one op's result."""

    origin: Origin
    computed_in: torch.dtype
    eager: torch.Tensor
    reference: torch.Tensor
    value_range: tuple[float, float]  # Of the whole reference.
    only_eager_is_infinite: bool
    operands: tuple["Checkpoint", ...] = field(repr=False)


@dataclass(frozen=True)
class History:
    """How a tensor came about."""

    computed_in: torch.dtype = torch.float64  # The narrowest float on the way.
    random: frozenset[Origin] = frozenset()  # The draws that the graph's could not stand in for.
    checkpoints: tuple[Checkpoint, ...] = ()  # The latest ones on the way.


def narrowest(*dtypes: torch.dtype | None) -> torch.dtype:
    floats = (dtype for dtype in dtypes if dtype is not None and dtype in FLOATS)
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


class Baseline:
    """One sample's runs. ``eager``, ``reference`` and ``histories`` go by flattened output."""

    def __init__(self, program: ExportedProgram, call: Call, choices: Choices) -> None:
        self._program, self._inputs, self._choices = program, flat_inputs(program, *call), choices
        results = {dtype_of(node) for node in program.graph.output_node().all_input_nodes}
        is_half = results & HALVES and not results & (FLOATS - HALVES)
        self._wide = Widened(torch.float32 if is_half else torch.float64)
        # By memory, since a write through one view changes them all.
        self._histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()
        self._dtypes: dict[fx.Node, list[torch.dtype]] = {}
        self._chosen: dict[fx.Node, Callable[[Any], Any]] = {}
        self._noisy: dict[tuple[torch.dtype | None, int], list[Any]] = {}
        # By module, source line and shape: all that an ONNX value can be matched on.
        self.checkpoints: dict[tuple[str, str, tuple[int, ...]], list[Checkpoint]]
        self.checkpoints = collections.defaultdict(list)
        self.random: list[Origin] = []
        self.left_something_to_chance = False

        with own_random_numbers(self._inputs):
            ways = Eager(), self._wide
            self.eager, self.reference = run_program(program, self._inputs, ways, self._step)
        self.histories = [self._history_of(output) for output in self.eager]

    @property
    def has_choices(self) -> bool:
        return self._choices.were_asked_for

    def with_noise(self, half: torch.dtype | None = None) -> Iterator[list[Any]]:
        """Outputs of runs that round where eager does, or else to ``half``, but by chance."""
        for seed in range(_NOISY_RUNS):
            if (half, seed) not in self._noisy:
                dither = functools.partial(self._dither, half, torch.Generator().manual_seed(seed))
                self._noisy[half, seed] = self._run_again(self._wide, dither)
            yield self._noisy[half, seed]

    @functools.cached_property
    def nearby(self) -> list[list[Any]]:
        """Outputs for inputs and weights that are like the real ones."""
        ways = (_Nearby(self._wide.dtype, seed) for seed in range(4))
        try:
            return [self._run_again(way, lambda node, result: None) for way in ways]
        except (AssertionError, IndexError, RuntimeError):  # The model is particular about them.
            return []

    def _run_again(self, way: Widened, change: Callable[[fx.Node, Any], None]) -> list[Any]:
        def step(node: fx.Node, operands: Any, run: Callable[[], list[Any]]) -> list[Any]:
            (result,) = run()
            with contextlib.suppress(RuntimeError):  # A size that depends on data may have changed.
                result = self._chosen[node](result) if node in self._chosen else result
            change(node, result)
            return [result]

        with own_random_numbers(self._inputs):
            return run_program(self._program, self._inputs, [way], step)[0]

    def _dither(
        self, half: torch.dtype | None, generator: torch.Generator, node: fx.Node, result: Any
    ) -> None:
        for value, own in zip(tensors_in(result), self._dtypes.get(node, ()), strict=False):
            dtype = narrowest(own, half)
            if own in FLOATS and (is_inexact := value.to(dtype) != value).any():
                noise = (torch.rand(value.shape, generator=generator) - 0.5).to(value)
                rounded = (value + value * noise * torch.finfo(dtype).eps).to(dtype)
                value.copy_(torch.where(is_inexact & rounded.isfinite(), rounded, value))

    def _step(
        self, node: fx.Node, operands: list[Operands], run: Callable[[], list[Any]]
    ) -> list[Any]:
        op, given = op_of(node), tensors_in(operands[0])
        if op is not None and op.overloadpacket in _SOFTMAXES:
            _drown_as_in_eager(*operands)
        bodies = [body for body in operands[0][0] if isinstance(body, fx.GraphModule)]
        may_draw = bodies or (op is not None and torch.Tag.nondeterministic_seeded in op.tags)
        before = _random_state(self._inputs) if may_draw else None
        results, is_random = run(), False
        if before is not None and before != _random_state(self._inputs):
            self.random.append(origin_of(node))
            if (drawn := self._choices.draw(node, results[0])) is not None:
                self._chosen[node] = lambda own: own.copy_(drawn)
            is_random = drawn is None
        elif ties := self._choices.ties(node, operands, results[1]):
            self._chosen[node] = functools.partial(_with_indices, *ties)
        if node in self._chosen:
            own = tensors_in(results[0])[-1].clone()
            results = [self._chosen[node](result) for result in results]
            self.left_something_to_chance |= not torch.equal(own, tensors_in(results[0])[-1])
        self.left_something_to_chance |= is_random

        made = tensors_in(results[0])
        inner = {dtype_of(inner) for body in bodies for inner in all_nodes(body)}
        history = self._joined(given, inner, {origin_of(node)} if is_random else set())
        shared = set() if mutates(node) else {id(_memory_of(value)) for value in given}
        if any(id(_memory_of(value)) not in shared for value in made):
            self._dtypes[node] = [value.dtype for value in made]
        for value, exact in zip(made, tensors_in(results[1]), strict=False):
            self._record(node, value, exact, history, id(_memory_of(value)) in shared)
        return results

    def _record(
        self, node: fx.Node, value: torch.Tensor, exact: torch.Tensor, past: History, is_view: bool
    ) -> None:
        dtype, latest = narrowest(past.computed_in, value.dtype), past.checkpoints
        if value.dtype in FLOATS and value.shape == exact.shape:
            origin, samples = origin_of(node), (sample(value), sample(exact))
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


class _Nearby(Widened):
    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        super().__init__(dtype)
        self._generator = torch.Generator().manual_seed(seed)

    def take(self, value: torch.Tensor, kind: InputKind) -> torch.Tensor:
        is_free = kind in (InputKind.PARAMETER, InputKind.USER_INPUT)
        if not is_free or value.dtype not in FLOATS or value.numel() < 2:
            return super().take(value, kind)
        noise = torch.randn(value.shape, generator=self._generator).to(value)
        return super().take(value + noise * value.float().std() / 2, kind)


def _memory_of(value: torch.Tensor) -> Any:
    return value.untyped_storage()


def _with_indices(chosen: torch.Tensor, is_tie: torch.Tensor, result: Any) -> Any:
    indices = indices_in(result)
    indices.copy_(torch.where(is_tie, chosen, indices))
    return result


def _drown_as_in_eager(eager: Operands, reference: Operands) -> None:
    """In a row that is masked throughout, rounding has erased the scores, and that is no error."""
    (scores, dim, *_), exact = eager[0], reference[0][0]
    if scores.is_floating_point() and scores.numel() and scores.max() > -1e3:
        is_masked = (scores.amax(dim, keepdim=True) <= -9e3) & scores.isfinite()
        if is_masked.any():
            exact.copy_(torch.where(is_masked, scores, exact))


def _random_state(inputs: Sequence[Any]) -> list[bytes]:
    states = torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus_of(inputs))
    return [state.numpy().tobytes() for state in states]


class _WithoutFastPaths(TorchFunctionMode):
    """Under any mode, ``nn.TransformerEncoder`` runs the ops that export sees, not a fused one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def run_module(module: torch.nn.Module, call: Call) -> list[Any]:
    """The module's own outputs, flattened. It runs on copies of its buffers and inputs."""

    def copied(value: Any) -> Any:
        return value.clone() if isinstance(value, torch.Tensor) else value

    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    tensors = [*module.parameters(), *tensors_in(tuple(call))]
    with torch.no_grad(), own_random_numbers(tensors), _WithoutFastPaths():
        outputs = torch.func.functional_call(module, buffers, *tree_map(copied, tuple(call)))
    return list(tree_leaves(outputs))

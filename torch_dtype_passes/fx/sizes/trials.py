"""Runs a graph at other sizes than it was traced at, and compares it with a reference."""

import collections
import contextlib
import enum
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ...compat.fakes import fresh_fake_mode, is_fake, refusals_unlogged
from ...compat.operators import ASSERTIONS
from ...compat.symbols import expression
from ...compat.trees import tree_leaves
from ...metrics.error import as_real, relative_l2
from ...rules.lattice import FLOATS
from ...rules.schemas import aten
from ..interpreter import FxInterpreter, own_random_numbers
from ..nodes import all_nodes, dtype_of, op_of, origin_of
from ..program_draft import ProgramDraft
from .axes import Axes, Sizes, named_sizes

# The elements of all intermediates together, beyond which a run compares shapes only.
MOST_ELEMENTS = 2**27
Oracle = ProgramDraft | Callable[[list[Any]], Any]  # A function takes the flat inputs.


class Outcome(enum.Enum):
    SAME = enum.auto()
    DIFFERENT = enum.auto()
    UNTESTED = enum.auto()  # No value could be compared, and no shape differs.
    REFERENCE_FAILS = enum.auto()
    BOTH_FAIL = enum.auto()


class _OtherShape(Exception):
    """An op's result has another shape than the trace recorded, which later ops rely on."""


class Trials:
    def __init__(
        self, program: ExportedProgram, axes: Axes, draft: ProgramDraft, reference: Oracle
    ) -> None:
        self._axes, self._draft, self._reference = axes, draft, reference
        self._program = program
        self._controls: dict[Any, tuple[Outcome, float]] = {}
        self.culprit = ""  # The source line of the op at which the last trial went wrong.

    def elements(self, sizes: Sizes) -> int:
        symbols = sizes.symbols or self._axes.example.symbols
        return sum(
            count * math.prod(_size_at(size, symbols) or 1 for size in shape)
            for shape, count in self._shapes.items()
        )

    def uses_number(self, size: int) -> bool:
        """Whether the graph does arithmetic with this size, or with its last index."""
        numbers = {number for number in (size, size - 1) if number > 1}
        return any(
            type(operand) in (int, float) and operand in numbers
            for node in all_nodes(self._draft.root)
            if (op := op_of(node))
            and (torch.Tag.pointwise in op.tags or op is aten.scalar_tensor.default)
            for operand in node.args
        )

    def has_a_new_short_axis(self, sizes: Sizes) -> bool:
        """Whether some tensor has a size of 0 or 1 where it has more in the example."""
        lengths = {size for shape in self._shapes for size in shape}
        lengths.update(self._axes.example.symbols)
        pairs = (
            (_size_at(n, sizes.symbols), _size_at(n, self._axes.example.symbols)) for n in lengths
        )
        return any(new is not None and new <= 1 < (old or 0) for new, old in pairs)

    @functools.cached_property
    def _shapes(self) -> dict[tuple[Any, ...], int]:
        calls = (node for node in all_nodes(self._draft.root) if node.op == "call_function")
        values = (n.meta["val"] for n in calls if dtype_of(n))
        shapes = (tuple(map(expression, value.shape)) for value in values)
        # The static ones are mostly weights, which are in memory anyway.
        return collections.Counter(s for s in shapes if any(type(size) is not int for size in s))

    @functools.cached_property
    def _has_data(self) -> bool:
        values = [
            *tree_leaves(self._program.example_inputs),
            *map(self._draft.weight, self._draft.inputs),
        ]
        return not any(torch.is_tensor(x) and (x.is_meta or is_fake(x)) for x in values)

    @functools.cached_property
    def _tolerance(self) -> float:
        """Returns how far two right results may differ.

        Another algorithm rounds otherwise, so two thirds of the digits will do.
        """
        dtypes = FLOATS.intersection([torch.float32, *map(dtype_of, all_nodes(self._draft.root))])
        return float(max(torch.finfo(dtype).eps for dtype in dtypes) ** (2 / 3))

    def outcome(self, sizes: Sizes, control: Sizes) -> Outcome:
        """Runs one trial.

        ``control`` is a size at which the trace holds, and shows how far the two can agree.
        """
        is_real = self._runs_on_data(sizes)
        if not is_real and not isinstance(self._reference, ProgramDraft):
            return Outcome.UNTESTED
        outcome, error = self._compare(sizes, is_real)
        if outcome is Outcome.BOTH_FAIL and is_real:  # An index may lie beyond the new size.
            outcome, error = self._compare(sizes, is_real, zero_indices=True)
        if outcome is not Outcome.SAME or error > self._tolerance:
            culprit = self.culprit
            usual, noise = self._control(control, is_real)
            self.culprit = culprit
            if usual is not Outcome.SAME or (math.isfinite(error) and noise > 0.1):
                return Outcome.UNTESTED
            if outcome is Outcome.SAME and error > 10 * noise:
                return Outcome.DIFFERENT
        return outcome if is_real or outcome is not Outcome.SAME else Outcome.UNTESTED

    def _runs_on_data(self, sizes: Sizes) -> bool:
        return self._has_data and self.elements(sizes) <= MOST_ELEMENTS

    def can_run(self, sizes: Sizes) -> bool:
        is_real = self._runs_on_data(sizes)
        return not is_real or self._control(sizes, is_real)[0] is Outcome.SAME

    def _control(self, sizes: Sizes, is_real: bool) -> tuple[Outcome, float]:
        if (key := (sizes.key, is_real)) not in self._controls:
            self._controls[key] = self._compare(sizes, is_real)
        return self._controls[key]

    def _compare(
        self, sizes: Sizes, is_real: bool, zero_indices: bool = False
    ) -> tuple[Outcome, float]:
        results: list[Any] = []
        self.culprit = ""
        weights = [self._draft.weight(node) for node in self._draft.inputs]
        for subject in (self._reference, self._draft):
            with contextlib.ExitStack() as stack:
                stack.enter_context(own_random_numbers(weights, seed=0))
                stack.enter_context(torch.no_grad())
                stack.enter_context(refusals_unlogged())
                stack.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore")
                if not is_real:
                    stack.enter_context(fresh_fake_mode())
                inputs = inputs_at(self._program, self._axes, sizes, is_real, zero_indices)
                try:
                    results.append(self._run(subject, inputs, sizes, is_real))
                except Exception as error:  # Whatever an op or the user's code raises.
                    results.append(error)
        want, got = results
        if isinstance(want, Exception) and not isinstance(want, _OtherShape):
            fails_too = isinstance(got, Exception)
            return Outcome.BOTH_FAIL if fails_too else Outcome.REFERENCE_FAILS, math.inf
        if isinstance(want, Exception) or isinstance(got, Exception):
            return Outcome.DIFFERENT, math.inf
        return Outcome.SAME, _error(got, want) if is_real else 0.0

    def _run(self, subject: Oracle, inputs: list[Any], sizes: Sizes, is_real: bool) -> Any:
        if not isinstance(subject, ProgramDraft):
            return subject(inputs)
        given, values = iter(inputs), []
        for node, spec in subject.inputs.items():
            value = next(given) if spec.kind == InputKind.USER_INPUT else subject.weight(node)
            if spec.kind == InputKind.TOKEN:
                value = torch.empty(0)
            elif value is not None and spec.kind != InputKind.USER_INPUT:
                if not is_real:
                    value = torch.empty(value.shape, dtype=value.dtype, device=value.device)
                elif spec.kind != InputKind.PARAMETER or node in subject.written:
                    value = value.clone()
            values.append(value)
        run = _CheckingShapes(sizes)
        try:
            results = zip(run.run(subject.root, values), subject.output_specs, strict=True)
        except Exception:
            self.culprit = self.culprit or (origin_of(run.node).source if run.node else "")
            raise
        if run.misshapen:
            self.culprit = self.culprit or origin_of(run.misshapen).source
            raise _OtherShape
        self.culprit = self.culprit or (origin_of(run.squeezer).source if run.squeezer else "")
        return [value for value, spec in results if spec.kind == OutputKind.USER_OUTPUT]


class _CheckingShapes(FxInterpreter):
    """Runs a graph as its ONNX form would run, which has no assertions and no strides."""

    def __init__(self, sizes: Sizes) -> None:
        # torch's formulas for sizes need not hold at 0, where `x[1:]` would have -1 elements.
        symbols = sizes.symbols if all(sizes.values()) else {}
        self._size_of = functools.cache(functools.partial(_size_at, symbols=symbols))
        self._checks = bool(symbols)
        self.node: fx.Node | None = None
        self.misshapen: fx.Node | None = None
        self.squeezer: fx.Node | None = None  # The first op whose result has fewer axes here.

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if node.target in ASSERTIONS:
            return None
        self.node, is_view = node, node.target in (aten.view.default, aten._unsafe_view.default)
        result = aten.reshape(*args, **kwargs) if is_view else super().call(node, args, kwargs)
        recorded = node.meta.get("val")
        if isinstance(result, list | tuple) and recorded and len(result) != len(recorded):
            raise _OtherShape  # As from `chunk`. The model goes on, where the graph reads too far.
        if self._checks and not self.misshapen and not self._fits(result, recorded):
            self.misshapen = node
        return result

    def _fits(self, result: Any, recorded: Any) -> bool:
        if isinstance(result, list | tuple) and isinstance(recorded, list | tuple):
            return all(map(self._fits, result, recorded))
        if not isinstance(result, torch.Tensor) or not isinstance(recorded, torch.Tensor):
            return True
        expected = [self._size_of(expression(size)) for size in recorded.shape]
        self.squeezer = self.squeezer or (self.node if result.ndim < recorded.ndim else None)
        is_known = None not in expected and all(type(size) is int for size in result.shape)
        return not is_known or _squeezed(expected) == _squeezed(result.shape)


def _size_at(size: Any, symbols: Mapping[Any, int]) -> int | None:
    """Returns a symbolic size at these sizes, or None if it depends on data."""
    try:
        return size if isinstance(size, int) else int(size.xreplace(symbols))
    except (AssertionError, AttributeError, TypeError, ValueError, ZeroDivisionError):
        return None


def _squeezed(shape: Sequence[Any]) -> list[Any]:
    """Drops the axes of size 1. A graph has one rank, so it may keep one that eager squeezes."""
    return [size for size in shape if size != 1]


def inputs_at(
    program: ExportedProgram,
    axes: Axes,
    sizes: Sizes,
    with_data: bool = True,
    zero_indices: bool = False,
) -> list[Any]:
    """Returns the program's flat example inputs, at these sizes."""
    examples = tree_leaves(program.example_inputs) if program.example_inputs else []
    inputs = []
    for node, example in itertools.zip_longest(axes.inputs, examples):
        value, named = node.meta.get("val"), named_sizes(node)
        shape = [sizes[name] if name in sizes else int(expression(n)) for name, n in named.items()]
        if not isinstance(value, torch.Tensor):
            inputs.append(shape[0] if shape else value if example is None else example)
            continue
        is_zeroed = zero_indices and not value.is_floating_point() and value.dtype != torch.bool
        if not with_data or is_zeroed or example is None or not example.numel():
            example = torch.zeros(shape, dtype=value.dtype, device=value.device)
        if with_data:
            example = _resized(example.detach().to(value.dtype), shape, seed=len(inputs))
        inputs.append(example)
    return inputs


def _resized(tensor: torch.Tensor, shape: Sequence[int], seed: int) -> torch.Tensor:
    """Floats are disturbed, since examples of all zeros or ones hide most differences."""
    for dim, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            tensor = tensor.index_select(dim, torch.arange(new, device=tensor.device) * old // new)
    if tensor.dtype not in FLOATS:
        return tensor.clone()
    generator = torch.Generator().manual_seed(seed)
    noise = torch.rand(shape, generator=generator, device="cpu").to(tensor)
    return torch.where(tensor.any(), tensor * (1 - noise / 2), noise)


def _error(got: Any, want: Any) -> float:
    """Returns the largest relative L2 error of any output."""
    got, want = (
        [torch.as_tensor(x) for x in tree_leaves(y) if isinstance(x, torch.Tensor | int | float)]
        for y in (got, want)
    )
    if [_squeezed(x.shape) for x in got] != [_squeezed(x.shape) for x in want]:
        return math.inf
    errors = [0.0]
    for pair in zip(got, want, strict=True):
        ours, theirs = (as_real(x).double().flatten() for x in pair)
        if not ours.isfinite().equal(theirs.isfinite()):
            return 1.0
        ours, theirs = (x.nan_to_num(0, 0, 0) for x in (ours, theirs))
        errors.append(relative_l2(ours, theirs, torch.float64))
    return max(errors)

"""Decides which of a trace's assumptions about sizes its graph must check.

    y = x * 2 if x.shape[0] > 4 else x      is traced as        y = x * 2

Most assumptions come from a shortcut that gives the same answer either way, as attention's for a
batch of one does. So each is tried at sizes that break it, and is a guard only if that goes wrong.
"""

import ast
import dataclasses
import itertools
import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import sympy
from torch.export import ExportedProgram

from ...compat.size_assumptions import (
    Level,
    SizeAssumption,
    guarded_size_assumptions,
    saved_guards,
)
from ...compat.trees import by_path
from ..nodes import named_arguments
from ..passes.resolve_autocast import resolve_autocast
from ..program_draft import ProgramDraft
from .axes import Axes, Sizes
from .conditions import Condition
from .trials import MOST_ELEMENTS, Outcome, Trials

_CHEAP = MOST_ELEMENTS // 16
_KEY = "pkg.torch_dtype_passes.sizes"


@dataclasses.dataclass(frozen=True)
class SizeRecord:
    """What is known of a captured program's sizes. It is stored with the program.

    Attributes:
        guards: The conditions without which the program is not the model.
        of_ops: Those that its ops relied on. Whether they matter depends on what replaces the ops.
    """

    guards: Sequence[Condition] = ()
    of_ops: Sequence[Condition] = ()

    def store_in(self, program: ExportedProgram) -> None:
        data = {
            name: [(c.text, c.level.value, c.source) for c in group]
            for name, group in vars(self).items()
        }
        meta = program.graph_module.meta
        meta["custom"] = {**meta.get("custom", {}), _KEY: json.dumps(data)}

    @staticmethod
    def stored_in(program: ExportedProgram) -> "SizeRecord | None":
        if (text := program.graph_module.meta.get("custom", {}).get(_KEY)) is None:
            return None
        data = json.loads(text)
        guards, of_ops = (
            [Condition(text, Level(level), source) for text, level, source in data[name]]
            for name in ("guards", "of_ops")
        )
        return SizeRecord(guards, of_ops)


def record_of_capture(
    program: ExportedProgram,
    axes: Axes,
    assumptions: Iterable[SizeAssumption],
    run_module: Callable[[list[Any]], Any],
) -> SizeRecord:
    """Decides the guards of a fresh capture.

    Runs of the module itself show which of its branches matter.
    """
    conditions = list(axes.conditions(assumptions))
    asserted = axes.conditions(guarded_size_assumptions(program))
    conditions += (Condition(each.text) for each in (*asserted, *_ranges(program, axes)))
    tried = [each for each in conditions if each.level is not Level.OP]
    trials = Trials(program, axes, ProgramDraft(program), run_module)
    guards = _needed(tried, SizeRecord((), conditions), axes, trials)
    others = [each for each in conditions if each.level is not Level.USER]
    return SizeRecord(guards, _distinct([*others, *_plurals(axes)]))


def guards_for(
    program: ExportedProgram, axes: Axes, result: ProgramDraft, added: Iterable[SizeAssumption]
) -> list[Condition]:
    """Returns the guards of ``result``, which passes made of the program.

    ``added`` are the assumptions of those passes.
    """
    if not axes:
        return []
    record = SizeRecord.stored_in(program) or _record_of_given(program, axes)
    conditions = [*axes.conditions(added), *record.of_ops]
    resolve_autocast(reference := ProgramDraft(program))
    return _needed(conditions, record, axes, Trials(program, axes, result, reference))


def _record_of_given(program: ExportedProgram, axes: Axes) -> SizeRecord:
    """Decides the guards of a program that the user captured.

    With no module to ask, every branch of the user's is one.

    So is a range that the user declared, since a branch that it decides leaves no other sign.
    """
    names = [node.name for node in axes.inputs]
    positional, keywords = named_arguments(program, names)
    paths = by_path(positional | keywords)
    conditions = list(axes.conditions(guarded_size_assumptions(program)))
    saved = filter(axes.can_read, saved_guards(program, paths or {name: name for name in names}))
    conditions += (Condition(ast.unparse(ast.parse(text)), Level.UNKNOWN) for text in saved)

    def is_implied(bound: Condition) -> bool:
        broken = axes.counterexamples(bound, axes.example)
        return all(not all(c.holds(sizes) for c in conditions) for sizes in broken)

    declared = [bound for bound in _ranges(program, axes) if not is_implied(bound)]
    guards = [*(each for each in conditions if each.level is Level.USER), *declared]
    others = [each for each in conditions if each.level is not Level.USER]
    return SizeRecord(_distinct(guards), [*others, *_plurals(axes)])


def _plurals(axes: Axes) -> list[Condition]:
    """Returns the conditions that each size is above 1.

    A trace assumes that without asking in some places, as in `squeeze`.
    """
    return [Condition(f"{name} != 1") for name, size in axes.example.items() if size != 1]


def _ranges(program: ExportedProgram, axes: Axes) -> Iterator[Condition]:
    """Returns the declared bounds as conditions.

    torch gives every size a lower bound of 2, and runs the program at 0 and 1 all the same.
    """
    for size, bounds in program.range_constraints.items():
        claims = {size >= bounds.lower: Level.OP} if bounds.lower > 2 else {}
        claims |= {size <= bounds.upper: Level.LIMIT} if math.isfinite(bounds.upper) else {}
        claims = {sympy.Eq(size, bounds.lower): Level.OP} if bounds.is_singleton() else claims
        yield from axes.conditions(itertools.starmap(SizeAssumption, claims.items()))


def _distinct(conditions: Iterable[Condition]) -> list[Condition]:
    """Keeps one condition for each text.

    It is the likeliest to matter, with a source line if any has one.
    """
    kept: dict[str, Condition] = {}
    for each in sorted(conditions, key=lambda c: (list(Level).index(c.level), not c.source)):
        kept.setdefault(each.text, each)
    return list(kept.values())


def _needed(
    conditions: Iterable[Condition], known: SizeRecord, axes: Axes, trials: Trials
) -> list[Condition]:
    """Adds to the known guards enough conditions to exclude every size that went wrong."""
    guards, conditions = list(known.guards), _distinct(conditions)
    if not conditions:
        return guards
    every = _distinct([*guards, *known.of_ops, *conditions])
    start = _starting_sizes(axes, every, trials)
    tried: set[tuple[int, ...]] = set()
    passed: list[Sizes] = []
    # A new guard may exclude the sizes at which a condition was tried, and not all that break it.
    while True:
        failed: list[tuple[Sizes, list[Condition], str]] = []
        for sizes in _probes(conditions, guards, every, start, axes, trials):
            broken = [each for each in conditions if not each.holds(sizes)]
            if sizes.key in tried or not broken or not all(g.holds(sizes) for g in guards):
                continue
            tried.add(sizes.key)
            outcome = trials.outcome(sizes, start)
            if suspects := [each for each in broken if _is_suspect(each, outcome, trials, sizes)]:
                failed.append((sizes, suspects, trials.culprit))
            elif outcome is Outcome.SAME:
                passed.append(sizes)
        if not failed:
            return _without_implied(guards, len(known.guards), start, axes)
        # An empty input breaks many conditions at once, and a guard for another size may cover it.
        for sizes, suspects, culprit in sorted(failed, key=lambda trial: 0 in trial[0].values()):
            if all(guard.holds(sizes) for guard in guards):
                guard = _narrowest(suspects, sizes, start, passed)
                guards.append(dataclasses.replace(guard, source=guard.source or culprit))


def _without_implied(
    guards: list[Condition], first: int, start: Sizes, axes: Axes
) -> list[Condition]:
    """Drops each guard from position ``first`` on that the others imply."""
    for guard in guards[first:]:
        others = [other for other in guards if other is not guard]
        if axes.counterexamples(guard, start) and not axes.counterexamples(guard, start, others):
            guards = others
    return guards


def _narrowest(
    suspects: Sequence[Condition], wrong: Sizes, start: Sizes, passed: Sequence[Sizes]
) -> Condition:
    """Picks the condition that stops the fewest sizes which were right, and reads best."""

    def rank(each: Condition) -> tuple[int, bool, int]:
        return (
            sum(not each.holds(at) for at in passed),
            each.level is not Level.USER,
            len(each.text),
        )

    guard = min(suspects, key=rank)
    if all(map(guard.holds, passed)):
        return guard
    # Only an axis of 0 or 1 may be at fault.
    short = (f"{name} != {size}" for name, size in wrong.items() if size <= 1 < start[name])
    narrower = (dataclasses.replace(guard, text=text) for text in short)
    return next((each for each in narrower if all(map(each.holds, passed))), guard)


def _probes(
    conditions: Sequence[Condition],
    guards: Sequence[Condition],
    every: Sequence[Condition],
    start: Sizes,
    axes: Axes,
    trials: Trials,
) -> Iterator[Sizes]:
    """Chooses the sizes at which to try the conditions."""
    changes: dict[Any, int] = {}
    for condition in conditions:
        yield from (found := axes.counterexamples(condition, start, guards, every))
        if found and condition.level is Level.USER:
            changed = {s: n for s, n in found[0].symbols.items() if n != start.symbols[s]}
            changes |= changed
            # The way that the trace did not take may branch again further on.
            for factor in (2, 8, 32):
                far = axes.at({**start.symbols, **{s: n * factor for s, n in changed.items()}})
                if not condition.holds(far) and trials.elements(far) < _CHEAP and far != start:
                    yield far
    # A decoder's later step breaks two at once: it has one token, and a cache that is not empty.
    yield axes.at({**start.symbols, **changes})


def _is_suspect(broken: Condition, outcome: Outcome, trials: Trials, sizes: Sizes) -> bool:
    if outcome is Outcome.DIFFERENT:
        return True
    match broken.term:
        # A size that became a number, as in `index % len(x)`, may show only on other data.
        case (operator.eq, str(), int(size)) if outcome is Outcome.SAME and trials.uses_number(
            size
        ):
            return True
    if broken.level is Level.UNKNOWN:
        # The trial had no module. torch's own guards mostly say that some size is not 0 or 1.
        return outcome is not Outcome.BOTH_FAIL and not trials.has_a_new_short_axis(sizes)
    if outcome is Outcome.UNTESTED:
        is_fixed = isinstance(broken.term, tuple) and broken.term[0] is operator.eq
        return broken.level is Level.USER or is_fixed
    return outcome is Outcome.REFERENCE_FAILS and broken.level is Level.USER


def _starting_sizes(axes: Axes, conditions: Sequence[Condition], trials: Trials) -> Sizes:
    """Finds sizes like the example's that the conditions allow, but above 1 and cheap to run."""
    start, is_large = axes.example, trials.elements(axes.example) > _CHEAP
    # Axes of one size move together, since the model may need them equal.
    for position, old in enumerate(sorted(set(axes.example.symbols.values()))):
        twins = [symbol for symbol, size in axes.example.symbols.items() if size == old]
        others = range(3 + position, 9 if old <= 1 else min(old, 200) * is_large)
        tried = (axes.at({**start.symbols, **dict.fromkeys(twins, new)}) for new in others)
        start = next((at for at in tried if all(c.holds(at) for c in conditions)), start)
    return start if start == axes.example or trials.can_run(start) else axes.example

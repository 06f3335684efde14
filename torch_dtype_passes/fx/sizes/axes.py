"""The dynamic axes of a program's inputs, and other sizes that they can have."""

import ast
import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram

from ...compat.size_assumptions import (
    Level,
    SizeAssumption,
    as_python,
    example_value,
    symbol_before_unifying,
    unified,
)
from ...compat.symbols import example_size, expression
from ..nodes import user_inputs
from .conditions import Condition, evaluated, leaves, parsed

_USUAL_SIZES = (*range(10), *(2**power + 1 for power in range(4, 21)))
_SIZES_FOR_A_BRANCH = range(1100)  # Such as `n * 4 != 400`, which fails at one size only.
_FEW = 4  # More inputs of one size are parts of one thing, which no op compares but to check.


class Sizes(dict[str, int]):
    """The size of each dynamic axis, and the value of each symbol that the trace has for them.

    There are no symbols if axes differ that the trace took for equal.
    """

    symbols: Mapping[Any, int]

    @property
    def key(self) -> tuple[int, ...]:
        return tuple(self.values())


def named_sizes(node: fx.Node) -> dict[str, Any]:
    """Names the sizes of a tensor ``x.shape[0]`` and so on, and a number by its own name."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return {f"{node.name}.shape[{dim}]": size for dim, size in enumerate(value.shape)}
    return {node.name: value} if isinstance(value, torch.SymInt) else {}


class Axes:
    """The dynamic axes of a program's inputs. It is false if there are none."""

    def __init__(self, program: ExportedProgram) -> None:
        self.inputs = user_inputs(program)
        self._sizes = {
            name: size
            for node in self.inputs
            for name, size in named_sizes(node).items()
            if isinstance(size, torch.SymInt)
            and expression(size).free_symbols
            and example_size(size) is not None
        }
        # A later trace can unify more symbols, so these are read now.
        self._expressions = {name: expression(size) for name, size in self._sizes.items()}
        self._formulas = {name: parsed(as_python(e)) for name, e in self._expressions.items()}

    def __bool__(self) -> bool:
        return bool(self._sizes)

    @functools.cached_property
    def _by_axis(self) -> dict[Any, Any]:
        """Expresses each symbol in terms of an axis.

        The symbol of a derived ``Dim`` may be no axis itself.
        """
        found: dict[Any, Any] = {}
        axes = {name: sympy.Symbol(name, integer=True) for name in self._sizes}
        originals = [(name, symbol_before_unifying(size)) for name, size in self._sizes.items()]
        for name, formula in (*originals, *self._expressions.items()):
            if formula.is_Symbol:
                found.setdefault(formula, axes[name])
        for name, formula in self._expressions.items():
            symbol, *others = formula.free_symbols
            if symbol not in found and not others and formula.is_polynomial():
                factor, offset = sympy.Poly(formula).all_coeffs()[-2:]
                found[symbol] = sympy.floor((axes[name] - offset) / factor)
        return found

    @functools.cached_property
    def example(self) -> Sizes:
        used = set().union(*(formula.free_symbols for formula in self._expressions.values()))
        like = next(iter(self._sizes.values()))
        return self.at({symbol: example_value(symbol, like) for symbol in sorted(used, key=str)})

    def at(self, symbols: Mapping[Any, int]) -> Sizes:
        values = {symbol.name: value for symbol, value in symbols.items()}
        sizes = Sizes({name: evaluated(term, values) for name, term in self._formulas.items()})
        sizes.symbols = symbols
        return sizes

    def conditions(self, assumptions: Iterable[SizeAssumption]) -> Iterator[Condition]:
        """Writes assumptions as conditions on the axes.

        Those about a static or a data-dependent size are left out.
        """
        like = next(iter(self._sizes.values()))
        for each in dict.fromkeys(assumptions):
            if each.claim is sympy.true and each.level is Level.USER:
                # sympy takes a size for positive, so the question may have been if one is 0.
                names = (name for name, size in self.example.items() if size)
                yield from (Condition(f"{name} != 0", each.level, each.source) for name in names)
            unknown = each.claim.free_symbols - self._by_axis.keys()
            claim = each.claim.xreplace({symbol: unified(symbol, like) for symbol in unknown})
            if claim.free_symbols and claim.free_symbols <= self._by_axis.keys():
                with contextlib.suppress(NotImplementedError):  # Such as one on strides.
                    text = _renamed(as_python(claim), self._by_axis)
                    if self.can_read(text):
                        yield Condition(text, each.level, each.source)

    def can_read(self, text: str) -> bool:
        """Whether this is a condition on the dynamic axes alone, and true of the example."""
        try:
            names = {leaf for leaf in leaves(parsed(text)) if isinstance(leaf, str)}
        except (NotImplementedError, SyntaxError):  # Such as one on strides.
            return False
        return bool(names) and names <= self._sizes.keys() and Condition(text).holds(self.example)

    def counterexamples(
        self,
        condition: Condition,
        start: Sizes,
        guards: Sequence[Condition] = (),
        others: Sequence[Condition] = (),
    ) -> list[Sizes]:
        """Finds a few sizes near ``start`` at which the condition is false, and the guards hold.

        For a branch, one breaks few of the ``others``, since the model may refuse the rest.
        """
        terms = set(leaves(condition.term))
        names = [name for name in self._sizes if name in terms]
        used = {leaf for name in names for leaf in leaves(self._formulas[name])}
        symbols = [symbol for symbol in start.symbols if symbol.name in used]
        is_branch = condition.level in (Level.USER, Level.UNKNOWN)
        numbers = {int(term) for term in terms if not isinstance(term, str) and 0 < term < 2**24}

        def changing(group: Sequence[Any]) -> list[Sizes]:
            old = start.symbols[group[0]]
            sizes = {n + step for n in (*numbers, old) for step in range(-2, 3)}
            sizes.update(_USUAL_SIZES, _SIZES_FOR_A_BRANCH if is_branch else ())
            tried = {n: self.at({**start.symbols, **dict.fromkeys(group, n)}) for n in sizes}
            false = sorted(
                n
                for n, at in tried.items()
                if min(n, *at.values()) >= 0
                and not condition.holds(at)
                and all(guard.holds(at) for guard in guards)
            )
            nearest, count = sorted(false, key=lambda n: (not n, abs(n - old))), 1 + 2 * is_branch
            chosen = [*nearest[:count], *[n for n in false if n or is_branch][:count]]
            if is_branch and false:
                chosen += [
                    min(nearest[:65], key=lambda n: sum(not c.holds(tried[n]) for c in others))
                ]
            return [tried[n] for n in dict.fromkeys(chosen)]

        # Axes that must be equal, as those of a KV cache, can each have a symbol of their own.
        found, twins = [], {symbol: self._twins(symbol, start) for symbol in symbols}
        for group in dict.fromkeys(group for groups in twins.values() for group in groups):
            found += changing(group)
        for symbol, (closest, _) in twins.items() if not found else ():
            is_worth_it = len(closest) <= _FEW or condition.level is Level.USER
            found += changing([symbol]) if len(closest) > 1 and is_worth_it else []
        if not found and len(symbols) > 1:
            found = changing(symbols)
        if not found and is_branch:  # It may compare axes that have one symbol because of it.
            found = [Sizes(start | {name: start[name] + 1}) for name in names]
            for sizes in found:
                sizes.symbols = {}
        return [sizes for sizes in found if not condition.holds(sizes)]

    def _twins(self, symbol: Any, sizes: Sizes) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Finds the symbols of equal size: those on the same axis of other inputs, and all."""

        def axis(other: Any) -> str:
            return str(self._by_axis.get(other, other)).rpartition(".")[2]

        equal = tuple(s for s, size in sizes.symbols.items() if size == sizes.symbols[symbol])
        return tuple(other for other in equal if axis(other) == axis(symbol)), equal


def _renamed(text: str, by_axis: Mapping[Any, Any]) -> str:
    names = {
        s.name: as_python(a) if a.is_Symbol else f"({as_python(a)})" for s, a in by_axis.items()
    }
    return ast.unparse(ast.parse(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)))

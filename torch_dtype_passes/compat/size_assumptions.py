"""What a trace took from the example's sizes, though they are dynamic."""

import contextlib
import inspect
import itertools
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch

from ..origin import is_in_a_library
from .lookup import private
from .symbols import bounds, example_size
from .tracing_lock import TRACING_LOCK

_FX = "torch.fx.experimental"
_SHAPES = f"{_FX}.symbolic_shapes"
# `bool(size > 4)` passes through these on its way here.
_MESSENGERS = {__name__, "torch", _SHAPES, f"{_FX}.sym_node", f"{_FX}.recording"}
# Not 0 or 1: much code takes a shortcut there, which gives the same answer.
_SIZES_TO_TRY = (*range(2, 66), *(2**power + 1 for power in range(7, 21)))


@dataclass(frozen=True)
class SizeAssumption:
    """A claim about sizes, and the file and line that rely on it, if they are known."""

    shape_env: Any
    claim: Any
    place: tuple[str, int] | None
    is_branch: bool = True  # Or else a size became a number, and stays that for the whole trace.

    def counterexample(self) -> tuple[int, int] | None:
        """A size at the example, and one near it at which the claim is false."""
        env, claim = self.shape_env, self.claim
        known = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
        if not claim.free_symbols <= known.keys() or _says_longer_than_one(claim):
            return None
        example = {symbol: known[symbol] for symbol in sorted(claim.free_symbols, key=str)}
        for symbol, size in example.items():
            sizes = {*_SIZES_TO_TRY, *range(max(size - 32, 2), size + 33)}
            for other in sorted(sizes, key=lambda other: (abs(other - int(size)), other)):
                with contextlib.suppress(ZeroDivisionError, AssertionError):  # No such tensor.
                    if claim.xreplace({**example, symbol: sympy.Integer(other)}) is sympy.false:
                        return int(size), other
        return None


def _says_longer_than_one(claim: Any) -> bool:
    """A length that is computed from a size can be 1 where that size is not."""
    is_above_one = isinstance(claim, sympy.Gt | sympy.Ne) and claim.rhs == 1
    return is_above_one and "Mod(" not in str(claim)


@contextlib.contextmanager
def noting_size_assumptions() -> Iterator[list[SizeAssumption]]:
    """Lists where this thread turns a dynamic size into a number, or branches on one.

    An op's own branches are left out: they pick a fast path, or check what eager checks too.
    """
    shape_envs = private(_SHAPES, "ShapeEnv")
    noted: list[SizeAssumption] = []
    thread = threading.get_ident()

    # torch logs each claim that it relies on. Wrapping the step that decides would put our frame
    # in its errors, in place of the user's.
    def log_guard(env: Any, prefix: str, claim: Any, *args: Any, **kwargs: Any) -> None:
        usual(env, prefix, claim, *args, **kwargs)
        is_decided = prefix.startswith("eval") and threading.get_ident() == thread
        if is_decided and (assumption := _of_the_user(env, claim)):
            noted.append(assumption)

    with TRACING_LOCK:
        usual = shape_envs._log_guard
        with mock.patch.object(shape_envs, "_log_guard", log_guard):
            yield noted


def _of_the_user(env: Any, claim: Any) -> SizeAssumption | None:
    # Not the frames themselves: they would keep the model alive until the next collection.
    calls = [
        (frame.f_globals.get("__name__"), frame.f_code, line)
        for frame, line in traceback.walk_stack(inspect.currentframe())
    ]
    passed = list(itertools.takewhile(lambda call: call[0] in _MESSENGERS, calls))
    is_branch = not any(code.co_name in ("guard_int", "guard_float") for _, code, _ in passed)
    places = [(code.co_filename, line) for _, code, line in calls[len(passed) :]]
    if is_branch and is_in_a_library(places[0][0]):
        return None
    place = next((place for place in places if not is_in_a_library(place[0])), None)
    return SizeAssumption(env, claim, place, is_branch)


def guarded_size_assumptions(shape_env: Any) -> Iterator[SizeAssumption]:
    """Those of a program that the user captured, as far as its guards still tell."""
    for guard in getattr(shape_env, "guards", ()):
        frame = guard.sloc.framework_loc
        # A size that became a number is static in such a program.
        if isinstance(frame, traceback.FrameSummary) and shape_env.replace(guard.expr).free_symbols:
            if not is_in_a_library(frame.filename):
                yield SizeAssumption(shape_env, guard.expr, (frame.filename, frame.lineno or 0))
            elif frame.name == "split":
                yield SizeAssumption(shape_env, guard.expr, None)


def is_held_at_one(size: Any) -> bool:
    """Whether a dynamic size is 1 in the example, and the trace went a way that needs it to be."""
    if not isinstance(size, torch.SymInt) or example_size(size) != 1:
        return False
    symbol, env = size.node.expr, size.node.shape_env
    checks = itertools.chain(env.guards, *env.deferred_runtime_asserts.values())
    claims = (check.expr for check in checks)
    return bounds(size)[1] == 1 or any(
        claim.free_symbols == {symbol} and claim.xreplace({symbol: sympy.Integer(2)}) is sympy.false
        for claim in claims
    )

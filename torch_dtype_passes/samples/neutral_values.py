"""Gives a call the arguments that only other calls have, with values that change nothing.

``generate`` leaves out a mask of ones, and Whisper finds the language without a cache.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..compat.trees import by_path, tree_flatten, tree_leaves
from ..errors import InputError
from ..exporter.capture.adapters import by_name, caches_in, map_arguments, with_plain_caches
from ..exporter.capture.kv_caches import IN_A_CACHE, copy_of, is_cache, refilled
from ..exporter.capture.module_runs import run_module
from ..metrics.error import relative_l2
from ..metrics.limits import ROUNDING
from .calls import Call, arranged_for
from .loop_calls import Slot, Wanted, first_tensor

_FILLS = ("ones", "zeros", "positions")
_MOST_SHAPES = 32
_ROUNDINGS = 8  # A mask can change the kernel, and so the last digits.


class NoNeutralValue(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The call lacks {name!r}, and no neutral value for it gives the module's answer. "
            "Pass it in every call, or make one file for each kind of call."
        )
        self.name = name


# A number, or an argument with one of its axes and whether the cache's length is added.
_Size = int | tuple[str, int, bool]


class _Recipe(NamedTuple):
    fill: str
    sizes: tuple[_Size, ...]


class NeutralValues:
    """Completes calls of a module. It runs the module until a value is known to be neutral.

    Args:
        flags: The bool arguments of the calls that have a cache, such as ``use_cache``.
        checks_each: Whether to run the module on each call, and not only on a new kind.
    """

    def __init__(
        self, module: torch.nn.Module, wanted: Wanted, flags: Mapping[str, bool], checks_each: bool
    ) -> None:
        self._module, self._function = module, module.forward
        self._flags, self._checks_each = flags, checks_each
        parameters = inspect.signature(self._function).parameters
        self._slots = {name: slot for name, slot in wanted.items() if name in parameters}
        held = (found["cache"] for found in map(IN_A_CACHE.fullmatch, wanted) if found)
        self._caches = [name for name in dict.fromkeys(held) if name in parameters]
        self._recipes: dict[str, list[_Recipe]] = {}  # Those that were right so far.
        self._empty_caches: dict[str, Any] = {}
        self._results: dict[str, tuple[list[str], Any]] = {}

    def completed(self, call: Call) -> Call:
        given = by_name(self._function, *call)
        for name in (name for name in self._caches if given.get(name) is None):
            call = self._with_empty_cache(name, call)
        for name in (name for name in self._slots if given.get(name) is None):
            call = self._with_tensor(name, call)
        return call

    def as_without_cache(self, result: Any, call: Call) -> Any:
        """Gives a completed call's result the structure that the module has for the call itself."""
        key = repr(
            [value for value in by_name(self._function, *call).values() if isinstance(value, bool)]
        )
        if key not in self._results:
            own = self._run(call)
            self._results[key] = list(by_path(own)), tree_flatten(own)[1]
        (paths, spec), leaves = self._results[key], by_path(result)
        return spec.unflatten(list(map(leaves.get, paths)))

    def _with_empty_cache(self, name: str, call: Call) -> Call:
        """Takes the kind of cache that the module makes for itself."""
        flagged = self._with(call, self._flags)
        if is_new := name not in self._empty_caches:
            made = [leaf for leaf in tree_leaves(self._run(flagged)) if is_cache(leaf)]
            if not made:
                raise NoNeutralValue(name)
            self._empty_caches[name] = refilled(made[0], [])
        completed = self._with(flagged, {name: copy_of(self._empty_caches[name])})
        if (is_new or self._checks_each) and not gives_the_same(
            self._run(completed), self._run(call)
        ):
            del self._empty_caches[name]
            raise NoNeutralValue(name)
        return completed

    def _with_tensor(self, name: str, call: Call) -> Call:
        slot, given = self._slots[name], by_name(self._function, *call)
        tensors = {key: value for key, value in given.items() if torch.is_tensor(value)}
        caches = caches_in(self._function, *call).values()
        past = max((int(cache.get_seq_length()) for cache in caches), default=0)
        # Recipes that agree on this call may part on a later one, which then decides among them.
        values: dict[Any, tuple[torch.Tensor, list[_Recipe]]] = {}
        for recipe in self._recipes.get(name) or _recipes_for(slot, tensors):
            with contextlib.suppress(KeyError):
                value = _made(recipe, slot, tensors, past).to(first_tensor(call).device)
                key = value.shape, value.sum().item(), value.flatten()[:1].sum().item()
                values.setdefault(key, (value, []))[1].append(recipe)
        is_known = name in self._recipes and len(values) == 1 and not self._checks_each
        want = None if is_known else self._run(call)
        for value, recipes in values.values():
            completed = self._with(call, {name: value})
            if is_known or gives_the_same(self._run(completed), want):
                self._recipes[name] = recipes
                return completed
        raise NoNeutralValue(name)

    def _with(self, call: Call, values: Mapping[str, Any]) -> Call:
        args, kwargs = map_arguments(values.get, self._function, *call)
        given = by_name(self._function, args, kwargs)
        added = Call(args, kwargs | {k: value for k, value in values.items() if k not in given})
        return arranged_for(self._module, added) or added

    def _run(self, call: Call) -> Any:
        """Returns None if the module refuses the call."""
        with contextlib.suppress(Exception):  # Whatever the user's own code raises.
            return run_module(self._module, call.copied())
        return None


def gives_the_same(result: Any, reference: Any) -> bool:
    """Whether it holds each tensor of the reference, up to rounding. It may hold more."""
    if result is None or reference is None:
        return False
    got, want = (by_path(with_plain_caches(each)) for each in (result, reference))
    pairs = ((got.get(path), x) for path, x in want.items() if torch.is_tensor(x))
    return all(torch.is_tensor(ours) and _is_close(ours, theirs) for ours, theirs in pairs)


def _is_close(got: torch.Tensor, want: torch.Tensor) -> bool:
    if got.shape != want.shape or want.dtype not in ROUNDING:
        return torch.equal(got, want)
    return relative_l2(got.cpu(), want.cpu(), want.dtype) <= _ROUNDINGS * ROUNDING[want.dtype]


def _recipes_for(slot: Slot, tensors: Mapping[str, torch.Tensor]) -> Iterator[_Recipe]:
    """Yields the likeliest first: ones, as long as the cache and the first argument together."""
    batches: list[_Size] = [(name, 0, False) for name, x in tensors.items() if x.ndim]
    lengths: list[_Size] = [
        (name, axis, adds_past)
        for name, x in tensors.items()
        for axis in range(1, x.ndim)
        for adds_past in (True, False)
    ]
    free = [lengths + batches if axis else batches + lengths for axis in range(len(slot.shape))]
    # A size that only one call showed may be dynamic all the same.
    fixed: list[list[_Size]] = [
        [n] if isinstance(n, int) else sizes for n, sizes in zip(slot.shape, free, strict=True)
    ]
    for options in (fixed, free):
        for sizes in itertools.islice(itertools.product(*options), _MOST_SHAPES):
            yield from (_Recipe(fill, sizes) for fill in _FILLS)


def _made(
    recipe: _Recipe, slot: Slot, tensors: Mapping[str, torch.Tensor], past: int
) -> torch.Tensor:
    shape = [
        n if isinstance(n, int) else tensors[n[0]].shape[n[1]] + past * n[2] for n in recipe.sizes
    ]
    if recipe.fill == "positions" and shape:
        return torch.arange(past, past + shape[-1]).to(slot.dtype).expand(shape).clone()
    return torch.full(shape, recipe.fill == "ones", dtype=slot.dtype)

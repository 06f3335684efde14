"""`record_samples`: the calls that a module gets while the user's own pipeline runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..compat.trees import by_path
from ..errors import InputError
from ..exporter.capture.adapters import method_of, with_plain_caches
from ..exporter.capture.interception import intercepted
from ..samples.calls import Call


@contextlib.contextmanager
def record_samples(
    module: torch.nn.Module | Callable[..., Any], limit: int = 32
) -> Iterator[list[Call]]:
    """Yields a list that fills with copies of the module's calls, as ``(args, kwargs)`` pairs.

    They are samples for `lower_precision` and `verify`. The module runs as it always does.

    Args:
        module: A module, or a bound method of one.
        limit: The most calls to keep. Past it, they are spread over the whole run, and those with
            the largest shapes stay.
    """
    owner, name = method_of(module, "record_samples")
    if not isinstance(limit, int) or limit < 1:
        raise InputError(f"limit is the number of calls to keep, such as 32, not {limit!r}.")
    original, spread, lock = getattr(owner, name), _Spread(limit), threading.Lock()

    def record(*args: Any, **kwargs: Any) -> Any:
        with lock:
            spread.add(Call(args, kwargs).copied())
        return original(*args, **kwargs)

    with intercepted(owner, name, record):
        yield spread.calls


class _Entry(NamedTuple):
    time: int
    elements: int
    sizes: dict[tuple[str, int], int]  # By each tensor's path and axis.


class _Spread:
    def __init__(self, limit: int) -> None:
        self.calls: list[Call] = []
        self._entries: list[_Entry] = []
        self._limit, self._count = limit, 0

    def add(self, call: Call) -> None:
        leaves = by_path(with_plain_caches(tuple(call)))
        tensors = {path: leaf for path, leaf in leaves.items() if torch.is_tensor(leaf)}
        sizes = {(path, axis): n for path, x in tensors.items() for axis, n in enumerate(x.shape)}
        self._entries.append(_Entry(self._count, sum(map(torch.numel, tensors.values())), sizes))
        self.calls.append(call)
        self._count += 1
        if len(self.calls) > self._limit:
            position = self._least_missed()
            del self.calls[position], self._entries[position]

    def _least_missed(self) -> int:
        """Picks the sample to drop. It leaves the shortest gap, and is no extreme of any axis."""
        entries, positions = self._entries, range(len(self._entries))
        largest = max(positions, key=lambda i: entries[i].elements)
        longest, shortest = set(), set()
        for axis in {axis for entry in entries for axis in entry.sizes}:
            sizes = [entry.sizes.get(axis, 0) for entry in entries]
            longest.add(sizes.index(max(sizes)) if len(set(sizes)) > 1 else None)
            shortest.add(sizes.index(min(sizes)) if len(set(sizes)) > 1 else None)

        def loss(i: int) -> tuple[bool, bool, bool, float]:
            is_inner = 0 < i < len(entries) - 1
            gap = entries[i + 1].time - entries[i - 1].time if is_inner else self._count
            return i == largest, i in longest, i in shortest, gap

        return min(positions, key=loss)

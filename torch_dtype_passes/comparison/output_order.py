"""Which of the model's flattened outputs each output of the graph stands for."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from ..errors import InputError

_Path = Sequence[str]  # The keys, attributes and positions that lead to a leaf of the result.


def pair_outputs(
    names: Sequence[str],
    results: Sequence[torch.Tensor],
    leaves: Sequence[Any],
    paths: Sequence[_Path],
) -> list[int]:
    """Finds each result's position among ``leaves``: by its name if it can, or else in order."""
    values = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor | int | float)]
    tensors = [i for i in values if torch.is_tensor(leaves[i])]
    named = {j: i for j, name in enumerate(names) if (i := _named(name, values, paths)) is not None}
    if len(set(named.values())) == len(names):
        return list(named.values())
    if len(results) >= len(tensors):  # An exporter's own name, such as `mean`, may be a key too.
        named = {}
    rest = [j for j in range(len(names)) if j not in named]
    free = [i for i in values if i not in named.values()]
    if not sum(i in tensors for i in free) <= len(rest) <= len(free):
        own = [name_of_leaf(paths[i]) for i in tensors]
        raise InputError(
            f"The model returns {len(tensors)} tensors {own} and the ONNX graph {len(names)} "
            f"{list(names)}. Give the graph that was exported from this model. If it keeps only "
            "some outputs, let the model return a dict with their names."
        )
    named |= zip(rest, _in_order([results[j] for j in rest], leaves, free), strict=True)
    return [named[j] for j in range(len(names))]


def name_of_leaf(path: _Path) -> str:
    """Names an output by its keys, or by its position if the result has none."""
    name = ".".join(path) or "0"
    return f"output {name}" if name[0].isdigit() else name


def _named(name: str, positions: Sequence[int], paths: Sequence[_Path]) -> int | None:
    """Finds the one leaf with this path, or else the one whose path ends with it."""
    words = _words(name)
    if all(word.isdigit() for word in words):  # The TorchScript exporter numbers its values.
        return None
    whole = [i for i in positions if _words(*paths[i]) == words]
    found = whole or [i for i in positions if any(_ends(paths[i], words))]
    return found[0] if len(found) == 1 else None


def _ends(path: _Path, words: list[str]) -> list[bool]:
    return [_words(*path[start:]) == words for start in range(1, len(path))]


def _words(*parts: str) -> list[str]:
    return [word for part in parts for word in re.findall(r"[^\W_]+", part)]


def _in_order(results: Sequence[torch.Tensor], leaves: Sequence[Any], free: list[int]) -> list[int]:
    """Pairs the results with the leaves by position.

    Export keeps the numbers that are dynamic sizes, and leaves out those that are constants.
    """
    positions: list[int] = []
    spare = len(results) - sum(torch.is_tensor(leaves[i]) for i in free)
    numbers = len(free) - len(results) + spare
    for i in free:
        if torch.is_tensor(leaves[i]):
            positions.append(i)
            continue
        if spare and (spare == numbers or results[len(positions)].tolist() == leaves[i]):
            positions.append(i)
            spare -= 1
        numbers -= 1
    return positions

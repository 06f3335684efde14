"""Finds the inputs that a caller feeds from the outputs of the call before."""

import re
from collections.abc import Sequence

import onnx_ir as ir
import torch

from ..calibration import Sample

_NEXT = {"next", "new", "updated", "n"}
_DIRECTIONS = _NEXT | {"in", "input", "out", "output", "prev", "previous", "initial", "final"}
_STATE = {"state", "states", "h", "c", "hx", "cx", "hidden", "cell", "cache", "memory", "carry"}


def fed_back(graph: ir.Graph, samples: Sequence[Sample]) -> dict[int, int]:
    """Maps the position of each such input to that of its next value.

    The two have one shape. Their names say the rest, or the second sample has the first's result.
    """
    first, found = samples[0], dict[int, int]()
    inputs, outputs = ([_words(v) for v in values] for values in (graph.inputs, graph.outputs))

    def free(i: int) -> list[int]:
        def fits(j: int) -> bool:
            pairs = ((sample.feeds[i], sample.outputs[j]) for sample in samples)
            return all((x.shape, x.dtype) == (y.shape, y.dtype) for x, y in pairs)

        return [j for j in range(len(outputs)) if j not in found.values() and fits(j)]

    for i, given in enumerate(inputs):
        for j in free(i):
            is_chained = len(samples) > 1 and _is_copied(samples[1].feeds[i], first.outputs[j])
            if is_chained or _is_named_after(outputs[j], given):
                found.setdefault(i, j)
    # A model returns its state last, and in the order that it takes it.
    for i in reversed(range(len(inputs))):
        has_other_results = len(found) + 1 < len(outputs)
        if i not in found and _is_state(inputs[i]) and has_other_results and (left := free(i)):
            found[i] = left[-1]
    return found


def _words(value: ir.Value) -> list[str]:
    """Splits ``stateN``, ``h0`` and ``rnn.h_in`` into their words."""
    name = re.sub(r"^([hc])n$", r"\1_n", str(value.name))
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)]


def _is_state(words: list[str]) -> bool:
    is_an_activation = {"hidden", "states"} <= set(words)  # As transformers names a layer's input.
    return not _STATE.isdisjoint(words) and not is_an_activation


def _is_named_after(output: list[str], given: list[str]) -> bool:
    """``image_out`` is no next value of ``image_in``, but ``image.next`` and ``h_out`` are."""
    ours, theirs = ([w for w in words if w not in _DIRECTIONS] for words in (output, given))
    is_next = not _NEXT.isdisjoint(output)
    is_same = bool(ours) and theirs in (ours, [*ours, "0"])
    return is_same and (is_next or _is_state(given))


def _is_copied(feed: torch.Tensor, result: torch.Tensor) -> bool:
    is_telling = feed.is_floating_point() and feed.shape == result.shape and bool(feed.any())
    return is_telling and torch.allclose(feed, result, 1e-3, 1e-6)

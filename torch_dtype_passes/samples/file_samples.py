"""Opens a user's file together with its samples, as the core that is run and what feeds that."""

import itertools
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from ..compat.tracing_lock import graph_work
from ..errors import InputError
from ..onnx.files.parts import Parts, holds_no_numbers, split_into_parts
from ..onnx.files.weights import require_weights
from ..onnx.graph.custom_ops import CustomOps
from ..runtime.errors import RunError
from ..runtime.feeds import array_from, fed_inputs
from ..runtime.file_parts import (
    has_untyped_results,
    part_runner,
    type_custom_results,
    with_custom_ops,
)
from .arrays import as_feed, by_input_name, read_feeds, samples_or_random

Named = Iterator[tuple[str, Any]]


def parts_with_samples(
    model: ir.Model, samples: Any, custom_ops: CustomOps | None
) -> tuple[Parts, Named]:
    """Returns the model's parts, and each sample with its name, as the core takes it."""
    require_weights(model)
    with graph_work():
        parts = split_into_parts(with_custom_ops(model, custom_ops))
    given = samples_or_random(model, samples)
    if parts.core is not parts.whole:
        given = _for_the_core(parts, given)
    if has_untyped_results(parts.core) and (first := next(given, None)):
        type_custom_results(parts.core, read_feeds(parts.core, first[1], first[0]))
        given = itertools.chain([first], given)
    return parts, given


def _for_the_core(parts: Parts, samples: Named) -> Named:
    run, inputs = part_runner(parts.before), fed_inputs(parts.whole)
    for what, sample in samples:
        values = by_input_name(inputs, sample, what)
        for name, value in ((str(v.name), v) for v in inputs if not holds_no_numbers(v)):
            values[name] = array_from(as_feed(values[name], value, what))
        try:
            values = run(values)
        except RunError as error:
            raise InputError(
                f"The model itself fails on {what}: {error.reason}. Give inputs that it accepts."
            ) from error
        yield what, {value.name: values[str(value.name)] for value in fed_inputs(parts.core)}

"""The samples of an ONNX model: arrays by name, as users pass them, or else random ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..errors import InputError
from ..onnx.graph.metadata import example_sizes, size_at
from ..onnx.graph.nodes import MOVES_VALUES, TO_TORCH, DataType, is_op, onnx_dtype_name, operand
from ..runtime.feeds import checked_feeds, fed_inputs, fits_a_tensor, require_tensors, tensor_from
from .calls import converted_for_input, numbered
from .files import by_position, for_inputs, is_a_path, load_sample, require_one_sample, sample_paths

RANDOM = "the random inputs"


class Outputs(tuple[Any, ...]):
    """A graph's outputs as a metric gets them: by position, or by name."""

    names: Sequence[str] = ()

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)


def as_result(model: ir.Model, outputs: Sequence[Any]) -> Any:
    if len(outputs) == 1:
        return outputs[0]
    result = Outputs(outputs)
    result.names = [str(value.name) for value in model.graph.outputs]
    return result


def read_feeds(model: ir.Model, sample: Any, what: str) -> list[torch.Tensor]:
    """Returns a copy of each array, in the order and the dtypes of the model's inputs."""
    require_tensors(model)
    inputs = fed_inputs(model)
    arrays = by_input_name(inputs, sample, what)
    feeds = [as_feed(arrays[str(value.name)], value, what) for value in inputs]
    try:
        return checked_feeds(inputs, feeds)
    except InputError as error:
        raise InputError(f"In {what}: {error}") from None


def by_input_name(inputs: Sequence[ir.Value], sample: Any, what: str) -> dict[str, Any]:
    if not isinstance(sample, Mapping):
        sample = by_position(sample if isinstance(sample, tuple | list) else [sample])
    return for_inputs(sample, [str(value.name) for value in inputs], what)


def as_feed(given: Any, value: ir.Value, sample: str) -> torch.Tensor:
    what = f"The array {value.name!r} of {sample}"
    tensor = read_array(given, what)
    if value.shape is not None:
        require_one_sample(tensor.shape, len(value.shape), what)
    return converted_for_input(tensor, TO_TORCH[value.dtype], what)


def read_array(given: Any, what: str) -> torch.Tensor:
    if torch.is_tensor(given):
        return given.detach().cpu()
    try:
        array = np.asarray(given)
    except ValueError:
        raise InputError(f"{what} has rows of different lengths. Pad them to one.") from None
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise InputError(f"{what} is {array.dtype}{list(array.shape)}. Save numbers there.")
    return tensor_from(array)


@dataclass(frozen=True)
class RandomSamples:
    """Stands for seeded random inputs, with these sizes for the named axes."""

    axes: Mapping[str, int]


def are_random(samples: Any) -> bool:
    return samples is None or isinstance(samples, RandomSamples)


def samples_or_random(model: ir.Model, samples: Any) -> Iterator[tuple[str, Any]]:
    """Returns each sample with its name."""
    if are_random(samples):
        return _random_samples(model, samples.axes if samples else {})
    given = numbered([samples] if is_a_path(samples) else samples)
    return (each for what, sample in given for each in _opened(what, sample))


def _opened(what: str, sample: Any) -> Iterator[tuple[str, Any]]:
    if is_a_path(sample):
        yield from ((str(path), load_sample(path)) for path in sample_paths([sample]))
    else:
        yield what, sample


def _random_samples(model: ir.Model, axes: Mapping[str, int]) -> Iterator[tuple[str, Any]]:
    """Returns one seeded sample, and a second if a flag may choose between branches."""
    inputs, random = fed_inputs(model), np.random.default_rng(0)
    named = {
        str(size) for value in inputs for size in value.shape or () if not isinstance(size, int)
    }
    if unknown := sorted(axes.keys() - named):
        raise InputError(f"No input has an axis {unknown[0]!r}. Use one of {sorted(named)}.")
    shapes = {value: _shape_of(value, example_sizes(model) | dict(axes)) for value in inputs}
    sample = {value.name: _random(value, shape, random) for value, shape in shapes.items()}
    yield RANDOM, sample
    flags = {name: ~x for name, x in sample.items() if x.dtype == bool and x.size == 1}
    if flags:
        yield RANDOM, sample | flags


def _shape_of(value: ir.Value, sizes: Mapping[str, int]) -> list[int]:
    remedy = "Give real inputs with --samples FILE.npz, or samples= in Python"
    if not fits_a_tensor(value):
        raise InputError(f"The input {value.name!r} holds no numbers to draw at random. {remedy}.")
    if value.shape is None:
        raise InputError(f"The input {value.name!r} has no shape to make random data of. {remedy}.")
    shape = []
    for position, axis in enumerate(value.shape):
        if (size := size_at(axis, sizes)) is None:
            name = getattr(axis, "value", None)
            raise InputError(
                f"The axis {name or position!r} of the input {value.name!r} has no size, so there "
                f"is no random {onnx_dtype_name(value.dtype)} data for it. {remedy}"
                + f", or its size with --axis {name}=N" * bool(name)
                + "."
            )
        shape.append(size)
    return shape


def _random(value: ir.Value, shape: list[int], random: np.random.Generator) -> np.ndarray:
    assert value.dtype is not None
    if value.dtype == DataType.BOOL or "mask" in str(value.name).lower():
        return np.ones(shape, bool if value.dtype == DataType.BOOL else np.int64)
    if value.dtype.is_floating_point():
        return random.standard_normal(shape, np.float32)
    return random.integers(
        0, _rows_looked_up(value) or (256 if value.dtype == DataType.UINT8 else 2), shape
    )


def _rows_looked_up(value: ir.Value) -> int | None:
    """Returns the length of the shortest table that it indexes."""
    pending, lengths = [value], []
    while pending:
        for node, position in pending.pop().uses():
            if is_op(node, "Gather") and position == 1 and (shape := operand(node).shape):
                lengths.append(shape[node.attributes.get_int("axis", 0)])
            elif is_op(node, "Cast", *MOVES_VALUES) and position == 0:
                pending += node.outputs
    return min((length for length in lengths if isinstance(length, int)), default=None)

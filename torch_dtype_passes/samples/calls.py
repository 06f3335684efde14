"""Reads inputs as users pass them, for `verify`, `lower_precision` and the command line."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram

from ..compat.programs import flat_inputs
from ..compat.trees import tree_leaves, tree_map
from ..errors import InputError
from ..exporter.capture.kv_caches import copy_of, holds_a_registered_cache, is_cache
from ..fx.nodes import dtype_of, named_arguments, user_inputs
from ..rules.lattice import HALVES, dtype_name
from ..runtime.feeds import tensor_from

Model = torch.nn.Module | ExportedProgram
_REGISTERED_CACHE = (
    "The cache's class is registered with torch, as transformers' exporters leave it, so an empty "
    "cache and a filled one are different calls. For both in one graph, use a new process"
)


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copied(self) -> "Call":
        """Copies the call.

        Later steps of a loop may write to the same tensors, arrays and caches.
        """

        def copy(value: Any) -> Any:
            if torch.is_tensor(value):
                return value.detach().clone()
            if isinstance(value, np.ndarray):
                return value.copy()
            return copy_of(value) if is_cache(value) else value

        return Call(*tree_map(copy, tuple(self)))


def numbered(samples: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Pairs each sample with its name for messages."""
    is_one = isinstance(samples, torch.Tensor | np.ndarray | Mapping | str)
    if is_one or not isinstance(samples, Iterable):
        raise TypeError(
            f"samples takes a list or another iterable of samples, not {type(samples).__name__}. "
            "For a single one, pass samples=[sample]."
        )
    return ((f"sample {number}", sample) for number, sample in enumerate(samples))


def read_sample(
    model: Model, sample: Any, what: str, *, widen: bool = False, copy: bool = True
) -> Call:
    """Returns the first reading of ``sample`` that the model takes, by default as copies.

    With ``widen``, half tensors become float32.
    """

    def own(value: Any) -> Any:  # A loader may fill the same tensors again.
        if isinstance(value, np.ndarray):
            value = tensor_from(value)
        if not isinstance(value, torch.Tensor) or not copy:
            return value
        dtype = torch.float32 if widen and value.dtype in HALVES else value.dtype
        return value.detach().to(dtype, copy=True)

    problems = []
    for reading in _readings(sample):
        if (call := arranged_for(model, reading)) is not None:
            call = Call(*tree_map(own, tuple(call)))
            if isinstance(model, torch.nn.Module) or not (problem := _problem_with(model, call)):
                return call
            problems.append(problem)
    if problems and holds_a_registered_cache(sample):
        problems[0] = f"{problems[0].rstrip().rstrip('.')}. {_REGISTERED_CACHE}"
    raise misfit(model, what, problems[0] if problems else f"they are {_described(sample)}")


def converted_for_input(tensor: torch.Tensor, dtype: torch.dtype, what: str) -> torch.Tensor:
    """Copies a tensor into an input's dtype, since numpy picks its own widths.

    A float may round, but no other number may change.
    """
    if tensor.is_complex() and not dtype.is_complex:
        raise InputError(f"{what} is complex. Save it as {dtype_name(dtype)}.")
    converted = tensor.to(dtype, copy=True)
    if all(kind.is_floating_point or kind.is_complex for kind in (tensor.dtype, dtype)):
        is_kept = torch.equal(converted.isfinite(), tensor.isfinite())
    else:  # Python compares any two numbers exactly.
        is_kept = tensor.dtype == dtype or converted.tolist() == tensor.tolist()
    if not is_kept:
        raise InputError(
            f"{what} is {dtype_name(tensor.dtype)}, with values that the input's "
            f"{dtype_name(dtype)} cannot hold. Save the values that the model should get."
        )
    return converted


def misfit(model: Model, what: str, problem: str) -> InputError:
    return InputError(
        f"The inputs of {what} do not fit the model: {' '.join(problem.split()).rstrip('.')}. "
        f"The expected call is {_expected_call(model)}. Give a tensor, a tuple of arguments, "
        "a mapping of their names, or an (args, kwargs) pair."
    )


def _readings(sample: Any) -> Iterator[Call]:
    if isinstance(sample, Call):
        yield sample
        if sample.kwargs:
            return
        sample = sample.args
    if isinstance(sample, Mapping):
        yield Call((), dict(sample))
        yield Call((dict(sample),), {})
        return
    if not isinstance(sample, tuple | list):
        yield Call((sample,), {})
        return
    has_keywords = bool(sample) and isinstance(sample[-1], Mapping)
    if has_keywords and len(sample) == 2 and isinstance(sample[0], tuple | list):
        yield Call(tuple(sample[0]), dict(sample[1]))
    if has_keywords:
        yield Call(tuple(sample[:-1]), dict(sample[-1]))
    yield Call(tuple(sample), {})


def arranged_for(model: Model, call: Call) -> Call | None:
    """Puts each argument in the model's place for it. Returns None if some have none."""
    if isinstance(model, torch.nn.Module):
        signature = inspect.signature(model.forward)
        try:
            signature.bind(*call.args, **call.kwargs)
        except TypeError:
            return None
        in_order = {name: call.kwargs[name] for name in signature.parameters if name in call.kwargs}
        return Call(call.args, in_order | call.kwargs)

    positional, keywords = _parameters(model)
    names = [*positional, *keywords]
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    if len(call.args) + len(call.kwargs) != len(names) or given.keys() != set(names):
        return None
    return Call(tuple(given[name] for name in positional), {name: given[name] for name in keywords})


def as_keywords(program: ExportedProgram, call: Call) -> Call:
    return Call((), dict(zip(_parameters(program)[0], call.args, strict=True)) | call.kwargs)


def _parameters(program: ExportedProgram) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the positional and the keyword parameters, with their recorded values."""
    return named_arguments(program, (node.meta.get("val") for node in user_inputs(program)))


def _problem_with(program: ExportedProgram, call: Call) -> str | None:
    try:
        values = flat_inputs(program, *call)
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        return str(error)
    for node, value in zip(program.graph.find_nodes(op="placeholder"), values, strict=True):
        dtype = dtype_of(node)
        if dtype is not None and getattr(value, "dtype", None) != dtype:
            return f"{node.name!r} must be {dtype_name(dtype)}, not {_described(value)}"
        if dtype is not None and value.is_meta:
            raise InputError(
                f"{node.name!r} is on the meta device, so it cannot run. Load real data."
            )
    return None


def _expected_call(model: Model) -> str:
    if isinstance(model, ExportedProgram):
        positional, keywords = _parameters(model)
        parts = [f"{name}: {_described(value)}" for name, value in (positional | keywords).items()]
        return f"model({', '.join(parts)})"
    parameters = inspect.signature(model.forward).parameters.values()
    return f"model({', '.join(str(p.replace(annotation=p.empty)) for p in parameters)})"


def _described(value: Any) -> str:
    if isinstance(value, Call):
        return _described((*value.args, value.kwargs) if value.kwargs else value.args)
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key!r}: {_described(item)}' for key, item in value.items())}}}"
    if isinstance(value, tuple | list) and len(tree_leaves(value)) < 50:
        return f"({', '.join(map(_described, value))})"
    return repr(value) if isinstance(value, int | float | None) else type(value).__name__

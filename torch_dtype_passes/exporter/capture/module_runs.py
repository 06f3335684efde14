"""Runs the user's module itself, and leaves it as it was."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...compat.dispatch import in_place_of_each_op
from ...compat.operators import OpOverload
from ...compat.trees import tree_map
from ...fx.interpreter import own_random_numbers, tensors_in
from ...rules.schemas import bind, written_arguments
from .interception import original_methods

_Arguments = tuple[Sequence[Any], Mapping[str, Any]]
_NARROWING = {torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.float}


class _Converting(TorchFunctionMode):
    """Converts each op's operands.

    Under any mode, ``nn.TransformerEncoder`` also runs the ops that export sees, and not a fused
    one.
    """

    def __init__(self, convert: Callable[[Any], Any] | None) -> None:
        super().__init__()
        self._convert = convert

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._convert is None:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map(self._convert, (args, kwargs or {}))
        func = torch.Tensor.double if func in _NARROWING else func
        return tree_map(self._convert, func(*args, **kwargs))


def run_module(
    module: torch.nn.Module, call: _Arguments, convert: Callable[[Any], Any] | None = None
) -> Any:
    """Runs the module, and returns its result. ``convert`` widens each value and dtype to float64.

    The parameters are copied only if they must be, since they may be large.
    """
    shared = {name: parameter.detach() for name, parameter in module.named_parameters()}
    with contextlib.suppress(Exception):  # If the fault is the module's own, it comes up again.
        memory = {parameter.untyped_storage() for parameter in shared.values()}
        with in_place_of_each_op(functools.partial(_unless_it_writes, memory)):
            return _run(module, shared, call, convert)
    return _run(module, tree_map(torch.clone, shared), call, convert)


def _run(
    module: torch.nn.Module, parameters: Mapping[str, Any], call: _Arguments, convert: Any
) -> Any:
    def copied(value: Any) -> Any:
        value = value.clone() if isinstance(value, torch.Tensor) else value
        return convert(value) if convert else value

    state = dict(module.named_buffers()) | {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, torch.Tensor)
    }
    tensors = [*parameters.values(), *tensors_in(tuple(call))]
    with torch.no_grad(), own_random_numbers(tensors), _keeping_attributes(module):
        state, arguments = tree_map(copied, (state, tuple(call)))
        with _Converting(convert), original_methods():
            return torch.func.functional_call(module, {**parameters, **state}, *arguments)


def _unless_it_writes(
    memory: set[Any], op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    written = [bind(op, args, kwargs).get(name) for name in written_arguments(op)]
    if written and any(tensor.untyped_storage() in memory for tensor in tensors_in(written)):
        raise PermissionError(f"{op} writes to a parameter")
    return op(*args, **kwargs)


@contextlib.contextmanager
def _keeping_attributes(module: torch.nn.Module) -> Iterator[None]:
    """Takes back what a call assigns, such as a counter or a cache."""
    before = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        yield
    finally:
        for attributes, saved in before:
            attributes.update(saved)
            for name in attributes.keys() - saved.keys():
                del attributes[name]

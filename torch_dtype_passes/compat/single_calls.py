"""Tracing one call as ``run_decompositions`` traces a whole program."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .composite_kernels import overriding_composites
from .fake_kernels import keeping_sizes_dynamic
from .fakes import mode_in, refusals_unlogged
from .lookup import private

_FUNCTIONAL = "torch._subclasses.functional_tensor"


class NeedsWholeProgram(Exception):
    """One call alone does not show what it does. The message says why."""


@contextlib.contextmanager
def tracing_single_calls(
    table: Mapping[Any, Callable[..., Any]], values: Any
) -> Iterator[Callable[..., fx.Graph]]:
    """Gives a tracer for `Expander`, which works in the fake mode of ``values``."""
    mode = mode_in(values)
    if mode is None or mode.shape_env is None:
        raise NeedsWholeProgram("it has no fake tensor")
    make_fx = private("torch.fx.experimental.proxy_tensor", "make_fx")

    def trace(function: Callable[..., Any], inputs: Sequence[Any], _like: Any) -> fx.Graph:
        known = len(mode.shape_env.replacements)
        with (
            mode,
            mode.shape_env.ignore_fresh_unbacked_symbols(),
            private("torch._dispatch.python", "enable_python_dispatcher")(),
            torch.no_grad(),
        ):
            graph = make_fx(_functional(function), others)(*inputs).graph
        if len(mode.shape_env.replacements) > known:
            raise NeedsWholeProgram("it fixes a dynamic size")
        return graph

    with (
        private("torch.export._trace", "_ignore_backend_decomps")(),
        overriding_composites(table) as others,
        refusals_unlogged(),
        keeping_sizes_dynamic(mode),
    ):
        yield trace


def _functional(function: Callable[..., Any]) -> Callable[..., Any]:
    was_written = private("torch", "_functionalize_has_data_mutation")

    def checked(*inputs: Any) -> Any:
        result = function(*inputs)
        if any(was_written(value.elem) for value in inputs if hasattr(value, "elem")):
            raise NeedsWholeProgram("it writes to an operand")
        return result

    mode = private(_FUNCTIONAL, "FunctionalTensorMode")(export=True)
    return private(_FUNCTIONAL, "dispatch_functionalize")(checked, mode)

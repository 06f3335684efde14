"""Lets an LSTM or a GRU run on fake tensors at a dynamic length.

torch finds their shapes by running every step. That is slow, and gives the results the length of
the example, while the input keeps its symbol.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .lookup import private

RECURRENT_LAYERS = torch.ops.aten.lstm.input, torch.ops.aten.gru.input


def whole_lstm(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """For a decomposition to call. Autograd would unroll the op before it reaches the fake mode."""
    with private("torch._C", "_AutoDispatchBelowAutograd")():
        return tuple(torch.ops.aten.lstm.input(*args))


@contextlib.contextmanager
def forgetting_recurrent_kernels() -> Iterator[None]:
    """Capture swaps in kernels for a dynamic length, but the dispatcher remembers earlier ones."""
    _forget_kernels()
    try:
        yield
    finally:
        _forget_kernels()


def _forget_kernels() -> None:
    for op in RECURRENT_LAYERS:
        op._dispatch_cache.clear()


@contextlib.contextmanager
def without_unrolling(fake_mode: Any) -> Iterator[None]:
    """Answers for the layers that reach this one fake mode whole. Hold the tracing lock."""
    if fake_mode is None or "dispatch" in vars(fake_mode):
        yield
        return
    usual = fake_mode.dispatch

    def dispatch(op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op not in RECURRENT_LAYERS:
            return usual(op, types, args, kwargs or {})
        with fake_mode:
            return _empty_results(*args)

    fake_mode.dispatch = dispatch
    try:
        yield
    finally:
        del fake_mode.dispatch
        _forget_kernels()


def _empty_results(x: Tensor, hx: Tensor | Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = options
    states = [hx] if isinstance(hx, Tensor) else hx
    steps = x.transpose(0, 1) if batch_first else x
    output = x.new_empty(*steps.shape[:2], states[0].shape[-1] * (1 + bidirectional))
    output = output.transpose(0, 1) if batch_first else output
    return output, *(x.new_empty(state.shape) for state in states)

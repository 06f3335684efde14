"""The shapes of a few ops on fake tensors, where torch's own way to find them will not do."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .lookup import private

RECURRENT_LAYERS = torch.ops.aten.lstm.input, torch.ops.aten.gru.input
_GROUPED_MM = torch.ops.aten._grouped_mm.default


@contextlib.contextmanager
def own_fake_kernels(fake_mode: Any) -> Iterator[None]:
    """Answers for those ops in this one fake mode. The caller holds the tracing lock."""
    if fake_mode is None or "dispatch" in vars(fake_mode):
        yield
        return
    usual = fake_mode.dispatch

    def dispatch(op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op in RECURRENT_LAYERS:
            with fake_mode:
                return _recurrent_layer(*args)
        if op is _GROUPED_MM and args[0].dtype != torch.bfloat16:
            with fake_mode:
                return _grouped_mm(*args, **kwargs or {})
        return usual(op, types, args, kwargs or {})

    fake_mode.dispatch = dispatch
    try:
        yield
    finally:
        del fake_mode.dispatch
        _forget_recurrent_kernels()


def _grouped_mm(left: Tensor, right: Tensor, *options: Any, **named: Any) -> Tensor:
    """torch traces it in bfloat16 only, but lowering gives it other dtypes."""
    operands = (
        x.new_empty_strided(x.shape, x.stride(), dtype=torch.bfloat16) for x in (left, right)
    )
    return _GROUPED_MM(*operands, *options, **named).to(left.dtype)


def _recurrent_layer(x: Tensor, hx: Tensor | Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    """torch runs every step. That gives the output the example's length, even for a dynamic one."""
    *_, bidirectional, batch_first = options
    states = [hx] if isinstance(hx, Tensor) else hx
    steps = x.transpose(0, 1) if batch_first else x
    output = x.new_empty(*steps.shape[:2], states[0].shape[-1] * (1 + bidirectional))
    output = output.transpose(0, 1) if batch_first else output
    return output, *(x.new_empty(state.shape) for state in states)


def whole_lstm(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """For a decomposition to call. Autograd would unroll the op before it reaches the fake mode."""
    with private("torch._C", "_AutoDispatchBelowAutograd")():
        return tuple(torch.ops.aten.lstm.input(*args))


@contextlib.contextmanager
def forgetting_recurrent_kernels() -> Iterator[None]:
    """Capture swaps in kernels for a dynamic length, but the dispatcher remembers earlier ones."""
    _forget_recurrent_kernels()
    try:
        yield
    finally:
        _forget_recurrent_kernels()


def _forget_recurrent_kernels() -> None:
    for op in RECURRENT_LAYERS:
        op._dispatch_cache.clear()

"""The shapes of a few ops on fake tensors, where torch's own way to find them will not do."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .lookup import private

PLAIN_RNNS = torch.ops.aten.rnn_tanh.input, torch.ops.aten.rnn_relu.input
RECURRENT_LAYERS = torch.ops.aten.lstm.input, torch.ops.aten.gru.input, *PLAIN_RNNS
_GROUPED_MM = torch.ops.aten._grouped_mm.default


@contextlib.contextmanager
def _own_fake_kernels(fake_mode: Any) -> Iterator[None]:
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
        _forget_kernels()


def _grouped_mm(left: Tensor, right: Tensor, *options: Any, **named: Any) -> Tensor:
    """Gives the op's shape in any dtype.

    torch traces it in bfloat16 only, but lowering gives it others.
    """
    operands = (
        x.new_empty_strided(x.shape, x.stride(), dtype=torch.bfloat16) for x in (left, right)
    )
    return _GROUPED_MM(*operands, *options, **named).to(left.dtype)


def _recurrent_layer(x: Tensor, hx: Tensor | Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    """Gives the shapes without running the steps.

    torch runs them, which fixes a dynamic length at the example's.
    """
    *_, bidirectional, batch_first = options
    states = [hx] if isinstance(hx, Tensor) else hx
    steps = x.transpose(0, 1) if batch_first else x
    output = x.new_empty(*steps.shape[:2], states[0].shape[-1] * (1 + bidirectional))
    output = output.transpose(0, 1) if batch_first else output
    return output, *(x.new_empty(state.shape) for state in states)


def whole_lstm(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Calls the LSTM from a decomposition.

    Autograd would unroll the op before it reaches the fake mode.
    """
    with private("torch._C", "_AutoDispatchBelowAutograd")():
        return tuple(torch.ops.aten.lstm.input(*args))


def _adaptive_average_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Gives the op's shape without a guard. torch would ask whether the sizes divide evenly."""
    return x.new_empty(*x.shape[: x.ndim - len(sizes)], *sizes)


def even_parts(x: Tensor, count: int, dim: int = 0) -> list[Tensor]:
    """Computes `tensor_split` without a guard.

    torch would ask how many parts get one more element.
    """
    length = x.shape[dim]
    cuts = [n * (length // count) + torch.sym_min(n, length % count) for n in range(count + 1)]
    return [torch.ops.aten.slice(x, dim, *cut) for cut in itertools.pairwise(cuts)]


_FOR_EVERY_SIZE: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(PLAIN_RNNS, _recurrent_layer),
    torch.ops.aten.adaptive_avg_pool1d.default: _adaptive_average_pool,
    torch.ops.aten.adaptive_avg_pool2d.default: _adaptive_average_pool,
    torch.ops.aten.adaptive_avg_pool3d.default: _adaptive_average_pool,
    torch.ops.aten.tensor_split.sections: even_parts,
}


@contextlib.contextmanager
def shapes_for_every_size(is_dynamic: bool) -> Iterator[None]:
    """Replaces the kernels that would guard on a size.

    A capture records these ops whole, and runs their kernels only for the shapes.

    torch swaps in such kernels for the LSTM and the GRU, but the dispatcher remembers earlier ones.
    """
    key = private("torch._C", "DispatchKey").CompositeImplicitAutograd
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_kernels)
        for op, kernel in _FOR_EVERY_SIZE.items() if is_dynamic else ():
            stack.enter_context(mock.patch.dict(op.py_kernels, {key: kernel}))
        _forget_kernels()
        yield


def _forget_kernels() -> None:
    for op in (*RECURRENT_LAYERS, *_FOR_EVERY_SIZE):
        op._dispatch_cache.clear()


@contextlib.contextmanager
def keeping_sizes_dynamic(fake_mode: Any) -> Iterator[None]:
    """Inside, a dynamic size of 1 does not broadcast, and a recurrent layer is not unrolled."""
    oblivious = private("torch.fx.experimental._config", "patch")(backed_size_oblivious=True)
    with oblivious, _own_fake_kernels(fake_mode):
        yield

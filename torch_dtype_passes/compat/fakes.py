"""Making fake tensors, and running or tracing ops on them."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .dispatch import in_place_of_each_op
from .fake_kernels import keeping_sizes_dynamic
from .lookup import private
from .operators import autocast_disabled
from .symbols import example_size
from .tracing_lock import TRACING_LOCK
from .trees import tree_leaves

_FakeTensor = private("torch._subclasses.fake_tensor", "FakeTensor")
_no_dispatch = private("torch.utils._mode_utils", "no_dispatch")


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, _FakeTensor)


def mode_in(values: Any) -> Any:
    """Returns the fake mode of the first fake tensor, or None."""
    return next((value.fake_mode for value in tree_leaves(values) if is_fake(value)), None)


@contextlib.contextmanager
def fake_mode_of(values: Any) -> Iterator[None]:
    """Enters the fake mode of ``values``, and adds no guard to its shared shape environment."""
    with TRACING_LOCK, contextlib.ExitStack() as stack:
        if (mode := mode_in(values)) is not None:
            stack.enter_context(mode)
            stack.enter_context(keeping_sizes_dynamic(mode))
            if mode.shape_env is not None:
                stack.enter_context(mode.shape_env.suppress_guards())
                stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def fake_like(like: Any, dtype: torch.dtype, *, zero_dim: bool = False) -> torch.Tensor:
    """Returns a fake tensor with the layout of ``like`` (or no dimensions) and another dtype."""
    size, stride = ((), ()) if zero_dim else (like.size(), like.stride())
    if not is_fake(like):
        return torch.empty_strided(size, stride, dtype=dtype, device="meta")
    if all(type(n) is int for n in (*size, *stride)):
        return _described(
            like, lambda: torch.empty_strided(size, stride, dtype=dtype, device="meta")
        )
    with fake_mode_of(like):
        return torch.empty_strided(size, stride, dtype=dtype, device=like.device)


def recorded_like(like: Any, dtype: torch.dtype) -> torch.Tensor:
    """Makes a node's recorded value.

    It is `fake_like` without the slow step of sizing a symbolic storage.
    """
    if not is_fake(like) or all(type(n) is int for n in (*like.size(), *like.stride())):
        return fake_like(like, dtype)
    layout = like.size(), like.stride()
    return _described(like, lambda: torch.empty(0, dtype=dtype, device="meta").as_strided(*layout))


def fake_at_example_sizes(like: Any, dtype: torch.dtype) -> torch.Tensor:
    """Returns a dense fake tensor with no symbolic size, on which ops run many times faster."""
    sizes = [2 if (size := example_size(n)) is None else size for n in like.size()]
    return _described(like, lambda: torch.empty(sizes, dtype=dtype, device="meta"))


def _described(like: Any, make_meta: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Wraps a meta tensor as a fake one, ten times faster than the fake mode would."""
    with TRACING_LOCK, _no_dispatch():
        return _FakeTensor(like.fake_mode, make_meta(), like.device)


@contextlib.contextmanager
def refusals_unlogged() -> Iterator[None]:
    """Silences the traceback that torch logs for an op that raises.

    The caller only asks whether it does.
    """
    logger = logging.getLogger(_FakeTensor.__module__)

    def is_no_refusal(record: logging.LogRecord) -> bool:
        return record.exc_info is None

    logger.addFilter(is_no_refusal)
    try:
        yield
    finally:
        logger.removeFilter(is_no_refusal)


def run_fake(op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with fake_mode_of((args, kwargs)), autocast_disabled(), refusals_unlogged():
        return op(*args, **kwargs)


def kernel_calls(
    op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, list[tuple[Any, list[Any], list[Any]]]]:
    """Runs ``op`` with autocast as it is.

    Returns its result, and each call that reached a kernel as the op, its arguments and its
    results.
    """
    calls = []

    def logged(kernel: Any, given: Sequence[Any], named: Mapping[str, Any]) -> Any:
        result = kernel(*given, **named)
        calls.append((kernel, tree_leaves((given, named)), tree_leaves(result)))
        return result

    mode = in_place_of_each_op(logged)
    with fake_mode_of((args, kwargs)), torch.no_grad(), refusals_unlogged(), mode:
        return op(*args, **kwargs), calls


def trace_kernels(function: Callable[..., Any], inputs: Sequence[Any], like: Any) -> fx.Graph:
    """Traces the kernels that ``function`` reaches, with the casts of any autocast in it."""
    make_fx = private("torch.fx.experimental.proxy_tensor", "make_fx")
    with fake_mode_of(like), autocast_disabled(), torch.no_grad():
        return make_fx(function)(*inputs).graph


def trace_function(function: Callable[..., Any], inputs: Sequence[Any], like: Any) -> fx.Graph:
    """Traces the aten ops that ``function`` calls in ``like``'s fake mode.

    Composite ones stay whole.
    """
    make_fx = private("torch.fx.experimental.proxy_tensor", "make_fx")
    with fake_mode_of(like), autocast_disabled(), torch.no_grad():
        return make_fx(function, pre_dispatch=True)(*inputs).graph


def fresh_fake_mode() -> Any:
    """Returns a fake mode that shares nothing with a trace.

    It runs a graph at plain sizes without data.
    """
    shape_env = private("torch.fx.experimental.symbolic_shapes", "ShapeEnv")()
    mode = private("torch._subclasses.fake_tensor", "FakeTensorMode")
    return mode(allow_non_fake_inputs=True, shape_env=shape_env)

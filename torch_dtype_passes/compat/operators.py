"""What the dispatcher knows about an op."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch

from .lookup import private

if TYPE_CHECKING:
    from torch._ops import OpOverload, OpOverloadPacket
else:
    OpOverload = private("torch._ops", "OpOverload")
    OpOverloadPacket = private("torch._ops", "OpOverloadPacket")

ASSERT_METADATA = private("torch", "ops.aten._assert_tensor_metadata.default")
ASSERTIONS = {
    private("torch", f"ops.aten.{name}")
    for name in """_assert_async.default _assert_async.msg _assert_scalar.default
    _assert_tensor_metadata.default sym_constrain_range_for_size.default""".split()
}
ASSERT_SCALAR = private("torch", "ops.aten._assert_scalar.default")
SET_DATA = private("torch", "ops.aten._has_compatible_shallow_copy_type.default")  # `x.data = y`
LEGIT_BATCH_NORM = private("torch", "ops.aten._native_batch_norm_legit.default")
COMPLEX_FFT = private("torch", "ops.aten._fft_c2c.default")
INVERSE_REAL_FFT = private("torch", "ops.aten._fft_c2r.default")
REAL_FFT = private("torch", "ops.aten._fft_r2c.default")
CHECK_ERRORS = private("torch", "ops.aten._linalg_check_errors.default")
TO_COPY = private("torch", "ops.aten._to_copy.default")
ITEM = private("torch", "ops.aten._local_scalar_dense.default")


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def aten_ops() -> list[OpOverload]:
    """Lists every aten overload that the dispatcher knows."""
    names = private("torch._C", "_dispatch_get_all_op_names")()
    split = (name[6:].partition(".") for name in sorted(names) if name.startswith("aten::"))
    return [getattr(getattr(torch.ops.aten, name), kind or "default") for name, _, kind in split]


def _has_kernel(op: OpOverload, key: str) -> bool:
    return bool(private("torch._C", "_dispatch_has_kernel_for_dispatch_key")(op.name(), key))


@functools.cache
def is_dispatched(op: OpOverload) -> bool:
    """Whether the dispatcher knows the op.

    It lacks TorchScript's own overloads, such as ``aten.add.int``.
    """
    return bool(private("torch._C", "_dispatch_has_kernel")(op.name()))


def takes_dimension_names(op: OpOverload) -> bool:
    """Whether it is an overload for named tensors.

    Older releases have those, and export cannot capture them.
    """
    return any(a.name.startswith("dim") and "str" in str(a.type) for a in op._schema.arguments)


@functools.cache
def is_composite(op: OpOverload) -> bool:
    return is_dispatched(op) and _has_kernel(op, "CompositeImplicitAutograd")


@functools.cache
def has_autocast_kernel(op: OpOverload) -> bool:
    keys = ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS")
    return is_dispatched(op) and any(_has_kernel(op, key) for key in keys)


def skips_autocast_in_export(op: OpOverload) -> bool:
    """Whether export runs a Python stand-in for a composite op, whose inner ops may be others."""
    return private("torch._C", "DispatchKey.Autograd") in op.py_kernels


def autocast_disabled() -> contextlib.AbstractContextManager[None]:
    """Turns autocast off on every device."""
    return private("torch._C", "_DisableAutocast")()


def known_op_count() -> int:
    """Grows when an import defines more ops, which outdates any table of all ops."""
    return len(private("torch._C", "_dispatch_get_all_op_names")())


def is_random(op: Any) -> bool:
    """Whether the op may draw random numbers."""
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())

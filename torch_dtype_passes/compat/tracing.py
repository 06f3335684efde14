"""Working from inside a trace that torch is making, such as that of ``run_decompositions``."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import traceback

from .fakes import is_fake
from .lookup import private
from .operators import autocast_disabled


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hides what runs inside from the trace, and lets it make traces of its own."""
    keys, key_set = private("torch._C", "DispatchKey"), private("torch._C", "DispatchKeySet")
    # A kernel runs with the keys above its own switched off. These are the keys of a plain call.
    included = key_set(keys.BackendSelect).add(keys.ADInplaceOrView)
    with (
        private("torch.utils._python_dispatch", "_disable_current_modes")(),
        private("torch._C", "_ForceDispatchKeyGuard")(included, key_set(keys.Undefined)),
        private("torch._C", "_DisablePythonDispatcher")(),
        autocast_disabled(),
    ):
        yield


@contextlib.contextmanager
def noting(notes: Mapping[str, str]) -> Iterator[None]:
    """Adds to ``meta["custom"]`` of the nodes traced inside. torch 2.9 has no ``annotate``."""
    meta = traceback.get_current_meta()
    before = meta.get("custom")
    meta["custom"] = {**(before or {}), **notes}
    try:
        yield
    finally:
        del meta["custom"]
        meta.update({} if before is None else {"custom": before})


def fake_stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a plain fake tensor for one that may be real, or wrapped by functionalization."""
    if isinstance(tensor, private("torch._subclasses.functional_tensor", "FunctionalTensor")):
        tensor = private("torch", "_from_functional_tensor")(tensor.elem)
    if is_fake(tensor):
        return tensor
    with _spare_fake_mode():
        return torch.empty_strided(
            tensor.size(), tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )


@functools.cache
def _spare_fake_mode() -> Any:
    return private("torch._subclasses.fake_tensor", "FakeTensorMode")()

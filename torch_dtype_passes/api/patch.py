"""`patch_torch_onnx`: for an export call that is made by another library's code."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from ..compat.onnx_exporter import dynamo_entry_point
from ..compat.operators import OpOverload
from ..errors import warn
from ..fx.passes.promote import Policy
from ..rules.opmath import Opmath
from ..rules.rule import Rule
from ..targets.target import Target, as_target
from .export import export

_lock = threading.Lock()
# The thread and the options of each open block, the innermost last.
_blocks: dict[object, tuple[int, dict[str, Any]]] = {}
_patches = contextlib.ExitStack()


@contextlib.contextmanager
def patch_torch_onnx(
    opmath: bool | Opmath = False,
    target: str | Target = "onnx",
    *,
    rules: Mapping[OpOverload, Rule] | None = None,
    decompositions: Mapping[OpOverload, Callable[..., Any]] | None = None,
) -> Iterator[None]:
    """Inside this block, ``torch.onnx.export`` is `export` with these options, in every thread.

    A thread gets the options of its own innermost block, or if it has none, of the latest block.
    A call with ``dynamo=False`` goes to the stock exporter, with a warning.
    """
    Policy.of(opmath, rules, decompositions)  # A bad argument fails here, and not in foreign code.
    block = object()
    options = {
        "opmath": opmath,
        "target": as_target(target),
        "rules": rules,
        "decompositions": decompositions,
    }
    with _lock:
        if not _blocks:
            # The second is for code that ran `from torch.onnx import export` before the block.
            for owner, name in ((torch.onnx, "export"), dynamo_entry_point()):
                _patches.enter_context(
                    mock.patch.object(owner, name, _redirected(getattr(owner, name)))
                )
        _blocks[block] = threading.get_ident(), options
    try:
        yield
    finally:
        with _lock:
            del _blocks[block]
            if not _blocks:
                _patches.close()


def _current_options() -> dict[str, Any] | None:
    with _lock:
        blocks = list(_blocks.values())
    own = [block for block in blocks if block[0] == threading.get_ident()]
    return (own or blocks)[-1][1] if blocks else None


def _redirected(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)  # Libraries read the signature to tell what their torch can do.
    def redirect(model: Any, *args: Any, **kwargs: Any) -> Any:
        options = _current_options()
        if options is None:  # Someone kept this function beyond its block.
            return stock(model, *args, **kwargs)
        if kwargs.get("dynamo", True) or isinstance(model, ExportedProgram):
            return export(model, *args, **{**options, **kwargs, "dynamo": True})
        warn(
            "This torch.onnx.export call has dynamo=False, so it goes to the stock exporter and "
            "torch_dtype_passes is not applied. Make its caller pass dynamo=True."
        )
        return stock(model, *args, **kwargs)

    return redirect

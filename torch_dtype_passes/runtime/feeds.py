"""What a runner takes: the graph's inputs, and tensors that are checked to fit them."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
import torch

from ..errors import DtypeError, InputError
from ..onnx.graph.nodes import TO_ONNX, TO_TORCH, onnx_dtype_name


def fed_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def fits_a_tensor(value: ir.Value) -> bool:
    """Whether a torch tensor can hold the value.

    None holds a sequence, strings, or numbers that share a byte.
    """
    is_known = isinstance(value.type, ir.TensorType) and value.dtype in TO_TORCH
    return is_known and value.dtype is not None and value.dtype.bitwidth >= 8


def require_tensors(model: ir.Model) -> None:
    for value in (*fed_inputs(model), *model.graph.outputs):
        if value.type is not None and not fits_a_tensor(value):
            raise DtypeError(
                f"The graph cannot be run here: its input or output {value.name!r} is "
                f"{value.type}, which no tensor holds. Convert it inside the graph."
            )


def checked_feeds(inputs: Sequence[ir.Value], given: Sequence[Any]) -> list[torch.Tensor]:
    """Tensors for tensors and numbers. Raises if one does not fit its input."""
    if len(given) != len(inputs):
        names = [value.name for value in inputs]
        raise InputError(f"The ONNX graph takes {len(names)} inputs {names}, but got {len(given)}.")
    return list(map(_fitted, inputs, given))


def _fitted(value: ir.Value, given: Any) -> torch.Tensor:
    feed = given if torch.is_tensor(given) else torch.tensor(given, dtype=TO_TORCH[value.dtype])
    feed = torch.view_as_real(feed.resolve_conj()) if feed.is_complex() else feed
    dtype, shape = TO_ONNX[feed.dtype], list(feed.shape)
    sizes = shape if value.shape is None else list(value.shape)
    fits = len(sizes) == len(shape) and all(
        not isinstance(size, int) or size == n for size, n in zip(sizes, shape, strict=True)
    )
    if dtype != value.dtype or not fits:
        raise InputError(
            f"The ONNX input {value.name!r} is {onnx_dtype_name(value.dtype)}{value.shape or []}, "
            f"but got {onnx_dtype_name(dtype)}{shape}. Give inputs like those it was exported with."
        )
    return feed


class Runner(Protocol):
    """Runs one graph: the simulation of half rounding, or a real backend."""

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        """Returns the graph's outputs, for tensors and numbers in the order of its inputs."""


def tensor_from(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":  # From ml_dtypes, which torch does not know.
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def array_from(tensor: torch.Tensor) -> np.ndarray:
    return tensor.numpy() if tensor.dtype != torch.bfloat16 else np.array(ir.tensor(tensor).numpy())

"""Samples in the files that people save them in. A file's suffix says how it is read."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.torch
import torch

from ..errors import InputError, warn

_LOADERS: Mapping[str, Callable[[Path], Any]] = {
    ".npz": lambda path: dict(np.load(path, allow_pickle=False).items()),
    ".npy": lambda path: np.load(path, allow_pickle=False),
    ".pt": lambda path: torch.load(path, map_location="cpu", weights_only=True),
    ".pth": lambda path: torch.load(path, map_location="cpu", weights_only=True),
    ".safetensors": safetensors.torch.load_file,
    ".json": lambda path: json.loads(path.read_bytes()),
    ".pb": lambda path: onnx.numpy_helper.to_array(onnx.load_tensor(path)),
}


def is_a_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def sample_paths(paths: Iterable[Any]) -> Iterator[Path]:
    """Yields files and ``test_data_set`` folders. Any other folder stands for those in it."""
    for path in map(Path, paths):
        if not path.is_dir() or _test_inputs(path):
            yield path
            continue
        visible = (each for each in path.iterdir() if not each.name.startswith("."))
        found = [p for p in visible if p.suffix.lower() in _LOADERS or _test_inputs(p)]
        if not found:
            raise InputError(f"{path} holds no samples. Put files there that end in {_suffixes()}.")
        yield from sorted(found, key=_by_number)


def load_sample(path: Path) -> dict[str, Any]:
    """Returns the arrays by name. Those without one are ``arr_0`` and so on, as numpy has it."""
    if inputs := _test_inputs(path):
        return by_position([_loaded(each) for each in inputs])
    loaded = _loaded(path)
    if isinstance(loaded, Mapping):
        return dict(loaded)
    holds_several = isinstance(loaded, tuple | list) and path.suffix.lower() != ".json"
    return by_position(loaded if holds_several else [loaded])


def by_position(arrays: Sequence[Any]) -> dict[str, Any]:
    return {f"arr_{position}": array for position, array in enumerate(arrays)}


def for_inputs(arrays: Mapping[str, Any], names: Sequence[str], what: str) -> dict[str, Any]:
    """Returns an array for each name, and warns of any others."""
    if arrays.keys() == (positions := by_position(names)).keys():
        return {name: arrays[position] for position, name in positions.items()}
    if not arrays.keys() >= set(names):
        raise InputError(
            f"The model's inputs are {list(names)}, but {what} has {list(arrays)}. Give one array "
            "under each of those names."
        )
    if others := [name for name in arrays if name not in names]:
        warn(f"The model does not take {others}, which is left out.")
    return {name: arrays[name] for name in names}


def require_one_sample(shape: Sequence[int], rank: int, what: str) -> None:
    if len(shape) == rank + 1:
        raise InputError(
            f"{what} has the shape {list(shape)}, with one axis more than its input. If it stacks "
            f"{shape[0]} samples, give each by itself: array[0], array[1] and so on, from a shell "
            "as one file each in a folder."
        )


def _loaded(path: Path) -> Any:
    path.stat()  # A missing file is named as such, whatever its suffix.
    if (load := _LOADERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path} is no known kind of sample. Give one that ends in {_suffixes()}.")
    try:
        return load(path)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Mend it there.") from error
    except Exception as error:  # The loaders share no error type.
        raise InputError(
            f"{path} is not a {path.suffix} file of plain arrays, or is truncated. Save it again, "
            "with no other objects in it: a tokenizer's output as dict(output)."
        ) from error


def _test_inputs(path: Path) -> list[Path]:
    return sorted(path.glob("input_*.pb"), key=_by_number) if path.is_dir() else []


def _by_number(path: Path) -> list[str]:
    """Puts ``step2`` before ``step10``, since the order of a stream's samples matters."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def _suffixes() -> str:
    return ", ".join(_LOADERS)

"""The command line's files, with one clear error for a bad one."""

import os
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from ..atomic import require_writable
from ..errors import InputError
from ..fx.nodes import user_inputs
from ..onnx.files.weights import external_tensors
from ..samples.arrays import read_array
from ..samples.calls import Call, converted_for_input
from ..samples.files import for_inputs, load_sample, require_one_sample

_KNOWN_HOMES = {"grouped_mm_fallback": "transformers.integrations.moe"}


def check_destinations(destinations: list[Path | None], sources: list[Path | None]) -> None:
    """Raises if one cannot be written, or is a source, an imported module or another of them."""
    names = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    modules = (Path(name) for name in names if isinstance(name, str))
    taken = {_identity(path) for path in (*sources, *modules) if path}
    for path in filter(None, destinations):
        require_writable(path)
        if _identity(path) in taken:
            raise InputError(
                f"Writing {path} would overwrite another file of this command. Choose another name."
            )
        taken.add(_identity(path))


def _identity(path: Path) -> object:
    """Returns a key that is the same for every name of one file."""
    return (path.stat().st_dev, path.stat().st_ino) if path.is_file() else os.path.realpath(path)


def data_files(program: ExportedProgram | ir.Model) -> set[Path]:
    tensors = external_tensors(program) if isinstance(program, ir.Model) else ()
    return {Path(tensor.path) for tensor in tensors}


def is_archive(path: Path) -> bool:
    """Whether the file is a zip archive, as a .pt2 file is and an ONNX file is not."""
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def load_program(path: Path) -> ExportedProgram:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise InputError(
                f"{path} is not a .pt2 file, or is truncated. Write it with torch.export.save."
            )
        file.seek(0)
        try:
            return torch.export.load(file)
        except Exception as error:  # The loader has no error type of its own.
            _require_imports(path)
            raise InputError(
                f"{path} holds no program that torch {torch.__version__} can load. Write it with "
                "torch.export.save; --debug shows the cause."
            ) from error


def _require_imports(path: Path) -> None:
    """Raises if the program needs a module that was not imported.

    The import registers its result classes and its custom ops.
    """
    with zipfile.ZipFile(path) as archive:
        programs = (name for name in archive.namelist() if re.search("models/.*json$", name))
        text = "".join(archive.read(name).decode(errors="replace") for name in programs)
    for module in re.findall(r'type\\": \\"([\w.]+)\.\w+', text):
        if module not in sys.modules:
            raise InputError(f"{path} uses a class of {module}. Add --import {module}.")
    for space, op in re.findall(r'"torch\.ops\.(\w+)\.(\w+)', text):
        if not hasattr(getattr(torch.ops, space), op):
            module = _KNOWN_HOMES.get(op, "with the module that defines it")
            raise InputError(f"{path} uses the custom op {space}::{op}. Add --import {module}.")


def load_inputs(path: Path, program: ExportedProgram) -> Call:
    """Args and kwargs from arrays that are named like the inputs, or ``arr_0``, ``arr_1``..."""
    inputs = user_inputs(program)
    # Export took the other inputs for constants.
    names = [
        node.name for node in inputs if isinstance(node.meta["val"], torch.Tensor | torch.SymInt)
    ]
    arrays = for_inputs(load_sample(path), names, str(path))
    leaves = [
        _as_input(arrays[node.name], node.meta["val"], f"The array {node.name!r} in {path}")
        if node.name in arrays
        else node.meta["val"]
        for node in inputs
    ]
    return Call(*program.call_spec.in_spec.unflatten(leaves))


def _as_input(array: Any, example: Any, what: str) -> Any:
    tensor = read_array(array, what)
    if torch.is_tensor(example):
        require_one_sample(tensor.shape, example.ndim, what)
        return converted_for_input(tensor, example.dtype, what)
    if tensor.numel() != 1:
        raise InputError(f"{what} has the shape {list(tensor.shape)}. Save one integer there.")
    return converted_for_input(tensor, torch.int64, what).item()

"""Reaching a private name, with a clear error if this release of torch lacks it."""

import functools
import importlib
from typing import Any

import torch

TESTED_VERSIONS = "2.9 to 2.14"


def private(module: str, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"torch_dtype_passes needs {module}.{path}, which torch {torch.__version__} does not "
            f"provide. Install a tested torch version ({TESTED_VERSIONS})."
        ) from error

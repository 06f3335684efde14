"""Reads the tables of kernels that ship with the package. The files in `scripts/` write them."""

import functools
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..onnx.graph.nodes import DataType
from ..onnx.graph.signatures import Binding, Signature

_DTYPES = {dtype.name.lower(): dtype for dtype in DataType}


@dataclass(frozen=True)
class _Kernel:
    schema_versions: range
    allowed: Mapping[str, frozenset[DataType]]


@dataclass(frozen=True)
class KernelTable:
    version: str  # The release that the table was made from.
    kernels: Mapping[str, list[_Kernel]]
    found: Mapping[str, Any]  # What else its script found out.

    def of(self, signature: Signature) -> list[_Kernel]:
        kernels = self.kernels.get(signature.name, ())
        return [k for k in kernels if signature.schema.since_version in k.schema_versions]

    def has_kernel(self, signature: Signature, binding: Binding) -> bool:
        return any(
            all(dtype in kernel.allowed.get(name, (dtype,)) for name, dtype in binding.items())
            for kernel in self.of(signature)
        )


def table_path(name: str) -> Path:
    """Returns where a target's table lies: in its folder.

    The two editions of TensorRT share a folder.
    """
    return Path(__file__).parent / name.removesuffix("-rtx").replace("-", "_") / f"{name}.json"


@functools.cache
def kernel_table(name: str) -> KernelTable:
    stored = json.loads(table_path(name).read_bytes())
    kernels = defaultdict(list)
    for op, first, last, types in stored["kernels"]:
        allowed = {
            parameter: frozenset(_DTYPES[word] for word in words.split() if word in _DTYPES)
            for parameter, words in types.items()
        }
        kernels[op].append(_Kernel(range(first, last + 1), allowed))
    return KernelTable(stored["version"], dict(kernels), stored.get("found", {}))

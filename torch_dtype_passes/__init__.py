"""Get dtypes right when PyTorch models go to ONNX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .decompositions.table import decomposition_table
    from .errors import DtypeError
    from .exporting import export, legalize
    from .lowering import lower_precision
    from .onnx.targets import Target
    from .passes.inference import infer_dtypes
    from .promoting import promote_types
    from .reports.casts import explain
    from .reports.verification import verify
    from .rules.opmath import Opmath
    from .rules.rule import Rule

__all__ = [
    "DtypeError",
    "Opmath",
    "Rule",
    "Target",
    "decomposition_table",
    "explain",
    "export",
    "infer_dtypes",
    "legalize",
    "lower_precision",
    "promote_types",
    "verify",
]

# Names load on first use, so `--help` does not wait for torch, nor the FX passes for ONNX.
_HOMES = {
    "DtypeError": "errors",
    "Opmath": "rules.opmath",
    "Rule": "rules.rule",
    "Target": "onnx.targets",
    "decomposition_table": "decompositions.table",
    "explain": "reports.casts",
    "export": "exporting",
    "infer_dtypes": "passes.inference",
    "legalize": "exporting",
    "lower_precision": "lowering",
    "promote_types": "promoting",
    "verify": "reports.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)

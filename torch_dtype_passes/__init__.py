"""Get dtypes right when PyTorch models go to ONNX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.exporting import export, legalize
    from .api.patching import patch_torch_onnx
    from .api.recording import record_samples
    from .api.session import Session
    from .api.substituting import substitute
    from .backends.target import Target
    from .errors import DtypeError
    from .exporter.drop_in import promote_types
    from .fx.decomposition_table import decomposition_table
    from .fx.inference import infer_dtypes
    from .fx.promotion_pass import PromoteTypes
    from .precision.lowering import lower_precision
    from .reports.explanation import explain
    from .rules.opmath import Opmath
    from .rules.rule import Rule
    from .verification.verifying import verify

__all__ = [
    "DtypeError",
    "Opmath",
    "PromoteTypes",
    "Rule",
    "Session",
    "Target",
    "decomposition_table",
    "explain",
    "export",
    "infer_dtypes",
    "legalize",
    "lower_precision",
    "patch_torch_onnx",
    "promote_types",
    "record_samples",
    "substitute",
    "verify",
]

# Names load on first use, so `--help` does not wait for torch, nor the FX passes for ONNX.
_HOMES = {
    "DtypeError": "errors",
    "Opmath": "rules.opmath",
    "PromoteTypes": "fx.promotion_pass",
    "Rule": "rules.rule",
    "Session": "api.session",
    "Target": "backends.target",
    "decomposition_table": "fx.decomposition_table",
    "explain": "reports.explanation",
    "export": "api.exporting",
    "infer_dtypes": "fx.inference",
    "legalize": "api.exporting",
    "lower_precision": "precision.lowering",
    "patch_torch_onnx": "api.patching",
    "promote_types": "exporter.drop_in",
    "record_samples": "api.recording",
    "substitute": "api.substituting",
    "verify": "verification.verifying",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)

"""Get dtypes right when PyTorch models go to ONNX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.export import export, legalize
    from .api.patch import patch_torch_onnx
    from .api.record_samples import record_samples
    from .api.session import Session
    from .api.substitute import substitute
    from .errors import DtypeError
    from .exporter.drop_in.promote_types import promote_types
    from .fx.decomposition_table import decomposition_table
    from .fx.inference import infer_dtypes
    from .fx.promote_types import PromoteTypes
    from .precision.lower_precision import lower_precision
    from .reports.explanation import explain
    from .rules.opmath import Opmath
    from .rules.rule import Rule
    from .targets.target import Target
    from .verification.verify import verify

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
    "PromoteTypes": "fx.promote_types",
    "Rule": "rules.rule",
    "Session": "api.session",
    "Target": "targets.target",
    "decomposition_table": "fx.decomposition_table",
    "explain": "reports.explanation",
    "export": "api.export",
    "infer_dtypes": "fx.inference",
    "legalize": "api.export",
    "lower_precision": "precision.lower_precision",
    "patch_torch_onnx": "api.patch",
    "promote_types": "exporter.drop_in.promote_types",
    "record_samples": "api.record_samples",
    "substitute": "api.substitute",
    "verify": "verification.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)

"""The plan of a lowering as plain data, and its file: see docs/lowering-precision.md."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..atomic import staged
from ..errors import InputError

_FORMAT = "torch_dtype_passes.plan/1"
EVERY_OP = "*"

OpId = tuple[str, str]  # A module's path, and an op within it, such as "linear#2".


@dataclass(frozen=True)
class PlannedScale:
    """The ops whose results are multiplied by ``2 ** exponent``."""

    exponent: int
    ops: tuple[OpId, ...]


@dataclass(frozen=True)
class ExportIds:
    """What a program's plan needs to apply to the program's float32 export.

    Attributes:
        program: The fingerprint that the export carries.
        renamed: The id of each op that has another one there, as an in-place op does.
        scales: The plan's scales, with the ids of the export.
    """

    program: str
    renamed: Mapping[OpId, OpId]
    scales: tuple[PlannedScale, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        renamed = {"/".join(own): "/".join(there) for own, there in self.renamed.items()}
        return {"program": self.program, "renamed": renamed, "scales": _write_scales(self.scales)}

    @staticmethod
    def from_dict(data: Any) -> "ExportIds":
        names = _entry(data, "renamed", dict)
        renamed = {parse_id(own): parse_id(_entry(names, own, str)) for own in names}
        return ExportIds(_entry(data, "program", str), renamed, _read_scales(data))


@dataclass(frozen=True)
class PrecisionPlan:
    """What `lower_precision` decided for one architecture. Every op not in it runs in half.

    Attributes:
        model: A fingerprint of the ops and of the shapes of the weights.
        metric: The name of the user's metric, if ``tolerance`` is in one.
        lower_io: As in `lower_precision`.
        float32: Why each op stays in float32. The op ``"*"`` is a module and all inside it.
        compensated_sums: The running sums that get their rounding errors added back.
        half_weights: The layers whose weights are stored in half, even if they run in float32.
    """

    dtype: str
    model: str
    tolerance: float
    metric: str | None = None
    lower_io: bool | tuple[str, ...] = False
    float32: Mapping[OpId, str] = field(default_factory=dict, repr=False)
    scales: tuple[PlannedScale, ...] = field(default=(), repr=False)
    compensated_sums: tuple[OpId, ...] = ()
    half_weights: tuple[OpId, ...] = field(default=(), repr=False)
    export: ExportIds | None = field(default=None, repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON, one op a line in the order of the graph."""
        text = json.dumps(self.to_dict(), indent=2, ensure_ascii=False)
        with staged(path) as file:
            file.write_text(text + "\n", encoding="utf-8")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "PrecisionPlan":
        try:
            return PrecisionPlan.from_dict(
                json.loads(Path(path).read_bytes(), object_pairs_hook=_merged)
            )
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"The plan {path} is damaged, or is no plan: {error}. Mend it, or make a new one "
                "by lowering without plan=."
            ) from error

    def to_dict(self) -> dict[str, Any]:
        float32: dict[str, dict[str, str]] = {}
        for (module, op), why in self.float32.items():
            float32.setdefault(module, {})[op] = why
        return {
            "format": _FORMAT,
            "model": self.model,
            "dtype": self.dtype,
            "tolerance": self.tolerance,
            "metric": self.metric,
            "lower_io": self.lower_io if isinstance(self.lower_io, bool) else list(self.lower_io),
            "float32": float32,
            "scales": _write_scales(self.scales),
            "compensated_sums": _by_module(self.compensated_sums),
            "half_weights": _by_module(self.half_weights),
        } | ({"export": self.export.to_dict()} if self.export else {})

    @staticmethod
    def from_dict(data: Any) -> "PrecisionPlan":
        """Raises a ValueError that names the entry at fault."""
        if (found := _entry(data, "format", str)) != _FORMAT:
            raise ValueError(f"its format is {found!r}, and this release reads {_FORMAT!r}")
        kept, lower_io = _entry(data, "float32", dict), _entry(data, "lower_io", bool | list, False)
        if not 0 <= (tolerance := _entry(data, "tolerance", int | float)) <= sys.float_info.max:
            raise ValueError(f"'tolerance' cannot be {tolerance!r:.60}")
        return PrecisionPlan(
            _entry(data, "dtype", str),
            _entry(data, "model", str),
            tolerance,
            _entry(data, "metric", str | None, None),
            lower_io if isinstance(lower_io, bool) else _names(data, "lower_io"),
            {
                (module, op): _entry(kept[module], op, str) or "the plan keeps it"
                for module in kept
                for op in _entry(kept, module, dict)
            },
            _read_scales(data),
            _keys(_entry(data, "compensated_sums", dict, {})),
            _keys(_entry(data, "half_weights", dict, {})),
            ExportIds.from_dict(data["export"]) if "export" in data else None,
        )


def parse_id(text: str) -> OpId:
    """Reads an id that is written as ``module/linear#2``."""
    module, _, name = text.rpartition("/")
    return module, name


def _write_scales(scales: Iterable[PlannedScale]) -> list[dict[str, Any]]:
    return [{"exponent": scale.exponent, "ops": _by_module(scale.ops)} for scale in scales]


def _read_scales(data: Any) -> tuple[PlannedScale, ...]:
    scales = _entry(data, "scales", list, [])
    exponents = [_entry(scale, "exponent", int) for scale in scales]
    if any(abs(exponent) > 60 for exponent in exponents):
        raise ValueError(f"the exponents {exponents} would leave the range of float32")
    read = map(PlannedScale, exponents, (_keys(_entry(scale, "ops", dict)) for scale in scales))
    return tuple(scale for scale in read if scale.ops)


def _entry(data: Any, name: str, kind: Any, *default: Any) -> Any:
    if not isinstance(data, dict) or not (name in data or default):
        raise ValueError(f"it has no {name!r}")
    if not isinstance(value := data.get(name, *default), kind):
        raise ValueError(f"{name!r} cannot be {value!r:.60}")
    return value


def _names(data: Any, name: str) -> tuple[str, ...]:
    if not all(isinstance(item, str) for item in _entry(data, name, list)):
        raise ValueError(f"{name!r} is a list of names, and cannot be {data[name]!r:.60}")
    return tuple(data[name])


def _merged(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Merges repeated keys.

    Someone who adds a module that is listed already means both entries, and not the last.
    """
    merged: dict[str, Any] = {}
    for name, value in pairs:
        are_both_objects = isinstance(merged.get(name), dict) and isinstance(value, dict)
        merged[name] = merged[name] | value if are_both_objects else value
    return merged


def _by_module(keys: Iterable[OpId]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for module, op in keys:
        grouped.setdefault(module, []).append(op)
    return grouped


def _keys(grouped: dict[str, Any]) -> tuple[OpId, ...]:
    return tuple((module, op) for module in grouped for op in _names(grouped, module))

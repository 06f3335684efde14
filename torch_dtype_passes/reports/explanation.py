"""`explain`: every cast in a program, and why it is there."""

import collections
import dataclasses
import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir
from torch import fx
from torch.export import ExportedProgram

from ..compat.symbols import example_size
from ..compat.tracing_lock import graph_work
from ..exporter.passes.copy_fx_notes import CopyFxNotes
from ..exporter.records import lowering_record_of
from ..formats.keys import ELEMENTS_KEY, FLOAT32_KEY, LOWERING_KEY, ON_CPU_KEY, REASON_KEY
from ..formats.lowering_record import LoweringRecord
from ..formats.plan import PrecisionPlan
from ..fx.nodes import all_nodes, is_cast, origin_of, reason_of, value_of
from ..onnx.files.load import AnyModel, as_model
from ..onnx.files.normalize import infer_shapes
from ..onnx.graph.metadata import every_node, example_sizes, note_names, onnx_origin, size_at
from ..onnx.graph.nodes import is_op, onnx_dtype_name, operand
from ..onnx.graph.signatures import is_typed
from ..onnx.passes.check_validity import blaming_invalid_nodes, find_invalid
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..origin import Origin
from ..rules import lattice
from .base import SOURCE, Report, Rows, fold_layers, render_tables, without_empty_columns, wrapped
from .charts import lowering_charts
from .lowering import conclusion, gains, remarks

_PLOTTED = "tried", "error_growth"
_SIZE = re.compile(r"(?<=reach )\d[\d.e+]*")


@dataclasses.dataclass(frozen=True)
class Cast:
    """One cast. ``bytes`` is what it reads plus what it writes, or None if a size is unknown."""

    reason: str
    from_dtype: str
    to_dtype: str
    op: str
    module: str
    source: str
    bytes: int | None


@dataclasses.dataclass(frozen=True)
class CpuOp:
    """One ONNX op that a GPU target leaves to the CPU, with a copy to it and one back."""

    onnx_op: str
    dtype: str
    op: str
    module: str
    source: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Report):
    """The casts of a program, in graph order.

    Attributes:
        kept_float32: For each module that `lower_precision` kept partly in float32, the reasons.
        on_cpu: The ops that the GPU target of the graph runs on the CPU, shape arithmetic aside.
        lowering: What `lower_precision` reached, if the program comes from it.
    """

    casts: tuple[Cast, ...]
    kept_float32: dict[str, list[str]]
    on_cpu: tuple[CpuOp, ...] = ()
    lowering: LoweringRecord | None = None

    def __iter__(self) -> Iterator[Cast]:
        return iter(self.casts)

    def __len__(self) -> int:
        return len(self.casts)

    @property
    def by_reason(self) -> dict[str, int]:
        return dict(collections.Counter(cast.reason for cast in self).most_common())

    @property
    def by_module(self) -> dict[str, int]:
        return dict(collections.Counter(cast.module for cast in self).most_common())

    @property
    def bytes(self) -> int:
        """Returns what the casts of known size read and write in one run."""
        return sum(cast.bytes or 0 for cast in self)

    @property
    def plan(self) -> PrecisionPlan | None:
        """Returns what `lower_precision` decided, to review, to save and to give as ``plan=``."""
        return self.lowering.plan if self.lowering else None

    @property
    def headline(self) -> str:
        unknown = sum(cast.bytes is None for cast in self)
        note = (
            f", moving {self.bytes:,} bytes"
            + f", not counting {unknown} of unknown size" * bool(unknown)
        )
        note = " of unknown size" if 0 < unknown == len(self) else note
        if self.on_cpu:
            note += f"; {len(self.on_cpu)} op{'s' * (len(self.on_cpu) != 1)} on the CPU"
        return f"{len(self)} cast{'s' * (len(self) != 1)}{note}"

    @property
    def totals(self) -> str:
        """The headline, with the count of each reason."""
        counts = ", ".join(f"{count} {reason}" for reason, count in self.by_reason.items())
        return self.headline + f" ({counts})" * bool(counts)

    @property
    def lowering_summary(self) -> list[str]:
        if (record := self.lowering) is None:
            return []
        figures = (f"  {label + ':':9}{text}" for label, text in gains(record).items())
        return [conclusion(record), *figures, *remarks(record)]

    @property
    def kept_by_reason(self) -> dict[str, str]:
        """Lists the modules under each reason, with the range of the sizes that it names."""
        kept: dict[str, dict[str, str]] = {}
        for module, reasons in self.kept_float32.items():
            for why in reasons:
                kept.setdefault(_SIZE.sub("", why), {})[module] = why
        return {
            _with_all_sizes(list(whys.values())): ", ".join(
                module + f" ({len(rows)} times)" * (len(rows) > 1)
                for (module,), rows in fold_layers(zip(whys)).items()
            )
            for whys in kept.values()
        }

    @property
    def tables(self) -> dict[str, Rows]:
        """Returns each table under its title. Repeated layers are one row."""
        casts = (
            (
                c.module,
                c.op * (c.op != "Cast"),
                c.reason,
                c.from_dtype,
                c.to_dtype,
                _short(c.source),
                c.bytes,
            )
            for c in self
        )
        on_cpu = ((c.module, c.op, c.onnx_op, c.dtype, _short(c.source)) for c in self.on_cpu)
        return {
            "Casts": without_empty_columns(
                ("module", "op", "reason", "from", "to", "times", "bytes", SOURCE),
                [
                    (*key[:5], len(rows), _total(row[-1] for row in rows), key[5])
                    for key, rows in fold_layers(casts, by=-1).items()
                ],
            ),
            "Left to the CPU": without_empty_columns(
                ("module", "op", "on the CPU", "dtype", "times", SOURCE),
                [(*key[:4], len(rows), key[4]) for key, rows in fold_layers(on_cpu).items()],
            ),
        }

    def _html_context(self) -> dict[str, Any]:
        if (record := self.lowering) is None:
            return {"explanation": self}
        words = {
            "conclusion": conclusion(record),
            "gains": gains(record),
            "remarks": remarks(record),
        }
        return {"explanation": self, "lowering": words | lowering_charts(record)}

    def __str__(self) -> str:
        lines = [*self.lowering_summary, self.totals]
        if kept := self.kept_by_reason:
            lines += ["", "Kept in float32", *(f"- {why}: {where}" for why, where in kept.items())]
        return "\n".join([*wrapped(lines), "", render_tables(*self.tables.values())]).rstrip()

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": "torch_dtype_passes.explain/1",
            "lowering": self.lowering and self.lowering.to_dict(),
            "casts": [dataclasses.asdict(cast) for cast in self],
            "by_reason": self.by_reason,
            "by_module": self.by_module,
            "bytes": self.bytes,
            "kept_float32": self.kept_float32,
            "on_cpu": [dataclasses.asdict(op) for op in self.on_cpu],
        }

    def summary(self) -> dict[str, Any]:
        record = self.lowering and self.lowering.to_dict()
        return {
            "lowering": record and {key: x for key, x in record.items() if key not in _PLOTTED},
            "casts": len(self),
            "by_reason": self.by_reason,
            "bytes": self.bytes,
            "ops_on_cpu": len(self.on_cpu),
        }


def _with_all_sizes(reasons: list[str]) -> str:
    """Merges reasons that differ only in a size, as in "values reach 2e+04 to 9e+04"."""
    sizes = sorted({size for why in reasons for size in _SIZE.findall(why)}, key=float)
    return _SIZE.sub(" to ".join(dict.fromkeys(sizes[:1] + sizes[-1:])), reasons[0])


def _total(sizes: Iterable[int | None]) -> int | None:
    known = [size for size in sizes if size is not None]
    return sum(known) if known else None


def _short(source: str) -> str:
    place, separator, code = source.partition(": ")
    return os.path.basename(place) + separator + code


@graph_work()
def explain(program: ExportedProgram | AnyModel) -> Explanation:
    """Returns every cast in an ExportedProgram, an ONNXProgram or an ONNX file, with its reason."""
    if isinstance(program, ExportedProgram):
        fx_nodes = list(all_nodes(program.graph_module))
        notes = ((n, n.meta.get("custom", {}).get(FLOAT32_KEY)) for n in fx_nodes)
        return Explanation(
            tuple(map(_fx_cast, filter(is_cast, fx_nodes))),
            _by_module((origin_of(node), why) for node, why in notes if why),
            lowering=lowering_record_of(program),
        )
    model = as_model(program, "explain")
    with blaming_invalid_nodes(model):
        return explain_model(model, getattr(program, "exported_program", None))


@graph_work()
def explain_model(model: ir.Model, exported: ExportedProgram | None = None) -> Explanation:
    model = model.clone()
    if exported is not None:
        CopyFxNotes(exported)(model)
    elif LOWERING_KEY not in model.metadata_props:
        note_names(model)
    sizes = example_sizes(model)
    onnx_nodes = list(every_node(model))
    casts = [node for node in onnx_nodes if is_op(node, "Cast", "CastLike")]
    if not all(map(is_typed, casts)) and find_invalid(model) is None:  # Many files store no dtypes.
        infer_shapes(model)
        SettleDtypes()(model)
    return Explanation(
        tuple(_onnx_cast(node, sizes) for node in casts),
        _by_module(
            (onnx_origin(n), why) for n in onnx_nodes if (why := n.metadata_props.get(FLOAT32_KEY))
        ),
        tuple(_cpu_op(node) for node in onnx_nodes if ON_CPU_KEY in node.metadata_props),
        lowering_record_of(model, exported),
    )


def _cpu_op(node: ir.Node) -> CpuOp:
    origin = onnx_origin(node)
    return CpuOp(
        node.op_type, node.metadata_props[ON_CPU_KEY], origin.op, origin.module, origin.source
    )


def _by_module(notes: Iterable[tuple[Origin, str]]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for origin, why in notes:
        if why not in found.setdefault(origin.module, []):
            found[origin.module].append(why)
    return found


def _bytes(sizes: list[int | None], itemsizes: float) -> int | None:
    return None if None in sizes else int(math.prod(size or 0 for size in sizes) * itemsizes)


def _fx_cast(node: fx.Node) -> Cast:
    before, after = value_of(node.args[0]), value_of(node)
    origin = origin_of(node)
    return Cast(
        reason_of(node),
        lattice.dtype_name(before.dtype),
        lattice.dtype_name(after.dtype),
        origin.op,
        origin.module,
        origin.source,
        _bytes([example_size(n) for n in after.shape], before.itemsize + after.itemsize),
    )


def _onnx_cast(node: ir.Node, sizes: dict[str, int]) -> Cast:
    source, result = operand(node), node.outputs[0]
    to = node.attributes.get("to")
    before = source.dtype
    after = ir.DataType(to.as_int()) if to is not None and not to.is_ref() else result.dtype
    shape = source.shape if result.shape is None else result.shape
    moved = None
    if (noted := node.metadata_props.get(ELEMENTS_KEY, "")).isdecimal():
        shape = ir.Shape([int(noted)])
    if shape is not None and before is not None and after is not None:
        moved = _bytes([size_at(dim, sizes) for dim in shape], before.itemsize + after.itemsize)
    origin = onnx_origin(node)
    return Cast(
        node.metadata_props.get(REASON_KEY, "unlabelled"),
        onnx_dtype_name(before),
        onnx_dtype_name(after),
        origin.op,
        origin.module,
        origin.source,
        moved,
    )

"""Replaces the kernels of composite ops for one trace, as ``run_decompositions`` does.

torch registers some 11,000 kernels for that each time, which is most of a small export. Here it
does so once, and later traces put the same kernels in place.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .lookup import private
from .operators import known_op_count

Table = Mapping[Any, Callable[..., Any]]
_PROGRAMS = "torch.export.exported_program"


@contextlib.contextmanager
def overriding_composites(table: Table) -> Iterator[Table]:
    """Overrides the composite ops by a decomposition table, and gives the rest of that table."""
    composite, others = _split(tuple(table.items()), known_op_count())
    usual = tuple(tuple(op.py_kernels.items()) for op, _ in composite)
    overridden, fake_rules = _record(composite, usual)
    ops = [op for op, _ in composite]
    added = fake_rules.keys() - _fake_rules().keys()
    try:
        _install(ops, overridden)
        _fake_rules().update({op: fake_rules[op] for op in added})
        yield others
    finally:
        for op in added:
            _fake_rules().pop(op, None)
        _install(ops, usual)


@functools.lru_cache(maxsize=8)
def _split(table: tuple[Any, ...], _known_ops: int) -> tuple[tuple[Any, ...], Table]:
    """Parts the composite ops of a table from the others. That lists every op of torch."""
    split = private(_PROGRAMS, "_split_decomp_table_to_cia_and_python_decomp")
    composite, others = split(dict(table))
    return tuple(composite.items()), others


@functools.lru_cache(maxsize=8)
def _record(composite: tuple[Any, ...], _usual: Any) -> tuple[list[Any], Table]:
    """Returns each op's kernels and fake rule under torch's own override."""
    with private(_PROGRAMS, "_override_composite_implicit_decomp")(dict(composite)):
        rules = {op: _fake_rules()[op] for op, _ in composite}
        return [dict(op.py_kernels) for op, _ in composite], rules


def _install(ops: list[Any], kernels: Any) -> None:
    for op, table in zip(ops, kernels, strict=True):
        op.py_kernels.clear()
        op.py_kernels.update(table)
        op._dispatch_cache.clear()


def _fake_rules() -> dict[Any, Callable[..., Any]]:
    return private("torch._subclasses.fake_impls", "op_implementations_dict")

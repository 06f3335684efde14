"""What reports share: JSON, HTML and text tables. Users' text stays text in each."""

import abc
import functools
import io
import json
import math
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import jinja2
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..atomic import staged

Rows = tuple[list[str], list[list[Any]]]  # The headers of a table, and its rows.
SOURCE = "source"  # The header of a last column that holds a line of the user's code.
_NUMBER = re.compile(r"(\d+)")


class Report(abc.ABC):
    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain data."""

    @abc.abstractmethod
    def summary(self) -> dict[str, Any]:
        """Returns the few facts that a script needs, as plain data."""

    @abc.abstractmethod
    def _html_context(self) -> dict[str, Any]: ...

    def to_json(self, *, summary: bool = False) -> str:
        """Returns strict JSON. A number that is not finite is the string "inf", "-inf" or "nan"."""
        data = self.summary() if summary else self.to_dict()
        return json.dumps(_finite(data), indent=2, allow_nan=False)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Returns one self-contained page, also written to ``path`` if that is given."""
        page = _template().render(whole_page=True, **self._html_context())
        if path is not None:
            with staged(path) as staging:
                staging.write_text(page, encoding="utf-8", errors="backslashreplace")
        return page

    def _repr_html_(self) -> str:
        return _template().render(whole_page=False, **self._html_context())

    def __repr__(self) -> str:
        return str(self)


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("report.html")


def _finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(item) for item in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def wrapped(lines: Iterable[str]) -> list[str]:
    """Wraps printable lines at the terminal's width. Text for a file or a pipe stays as it is."""
    options: dict[str, Any] = {
        "subsequent_indent": "  ",
        "break_long_words": False,
        "break_on_hyphens": False,
    }
    return [textwrap.fill(printable(line), _width(), **options) for line in lines]


def fold_layers(
    rows: Iterable[tuple[Any, ...]], at: int = 0, by: int | None = None
) -> dict[tuple[Any, ...], list[tuple[Any, ...]]]:
    """Groups the rows whose first ``by`` cells differ only in the numbers of the module ``at``.

    The key of a group of several layers has a ``*`` for each number that differs.
    """
    groups: dict[tuple[Any, ...], list[tuple[Any, ...]]] = {}
    for row in rows:
        key = *row[:at], _NUMBER.sub("*", row[at]), *row[at + 1 : by]
        groups.setdefault(key, []).append(row)

    def pattern(group: list[tuple[Any, ...]]) -> str:
        parts = zip(*(_NUMBER.split(row[at]) for row in group), strict=False)
        return "".join(part[0] if len(set(part)) == 1 else "*" for part in parts) or "(top level)"

    return {(*key[:at], pattern(group), *key[at + 1 :]): group for key, group in groups.items()}


def without_empty_columns(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> Rows:
    filled = [i for i in range(len(headers)) if any(row[i] != "" for row in rows)]
    return [headers[i] for i in filled], [[row[i] for i in filled] for row in rows]


def render_tables(*tables: tuple[Sequence[str], Iterable[Sequence[Any]]]) -> str:
    """Returns the tables that have rows as plain text, each followed by a blank line."""
    filled = ((headers, rows) for headers, given in tables if (rows := list(given)))
    return "".join(f"{line}\n" for table in filled for line in (*_fitted(*table), ""))


def _fitted(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[str]:
    """Where a terminal is too narrow, the first column and the source become headings."""
    width, lines = _width(), _lines(headers, rows)
    if max(map(len, lines)) <= width:
        return lines
    has_source = headers[-1] == SOURCE
    inner = slice(1, -1 if has_source else None)
    header, rule, *rest = _lines(headers[inner], [row[inner] for row in rows])
    lines, above = [headers[0], f"  {header}", f"  {rule}"], None
    for row, line in zip(rows, rest, strict=True):
        heading = [_cell(row[0])]
        if has_source and row[-1]:
            heading.append(textwrap.shorten(f"at {_cell(row[-1])}", width, placeholder="..."))
        if heading != above:
            lines += (above := heading)
        lines.append(f"  {line}")
    return lines


def _lines(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[str]:
    columns = [
        Column(header, justify="left" if isinstance(cell, str) else "right")
        for header, cell in zip(headers, rows[0], strict=True)
    ]
    table = Table(*columns, box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_cell(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=sys.maxsize, color_system=None, force_jupyter=False).print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return printable(value)
    return "?" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2g}"

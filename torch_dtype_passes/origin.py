"""Where in the user's code an op came from."""

import functools
import importlib.util
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

_FRAME = re.compile(
    r'File "(?P<file>.*)", line (?P<line>\d+), in .*(?:\n +(?!File ")(?P<code>.*))?'
)
_TORCH = importlib.util.find_spec("torch")
# A stored program names the torch of the machine that made it.
_INSTALLED_TORCH = re.compile(r"-packages[/\\]torch[/\\]")


@dataclass(frozen=True)
class Origin:
    """An op, its module's path in ``named_modules()``, and its line of source.

    In an ONNX model that the user gave, ``node`` says which node it is.
    """

    op: str
    module: str = ""
    source: str = ""
    node: str = ""

    def __str__(self) -> str:
        if self.node and not self.source:
            return f"{self.op} ({self.node})"
        module = f"module {self.module!r}" if self.module else "the top-level module"
        node = f" ({self.node})" if self.node else ""
        return f"{self.op} in {module}{node}" + (f" at {self.source}" if self.source else "")


@functools.cache
def is_in_torch(file: str) -> bool:
    folders = tuple(
        folder + os.sep for folder in (_TORCH and _TORCH.submodule_search_locations) or ()
    )
    return file.startswith(folders) or bool(_INSTALLED_TORCH.search(file))


@functools.cache
def is_in_a_library(file: str) -> bool:
    """Whether the file is in torch or in this package, and so is not the user's to change."""
    return is_in_torch(file) or file.startswith(os.path.dirname(__file__) + os.sep)


def source_line(stack_trace: str | None) -> str:
    """Returns the innermost frame outside torch itself, as ``file:line: code``."""
    frames = list(_FRAME.finditer(stack_trace or ""))
    if not frames:
        return ""
    frame = next((f for f in reversed(frames) if not is_in_torch(f["file"])), frames[-1])
    place = f"{frame['file']}:{frame['line']}"
    return f"{place}: {frame['code'].strip()}" if frame["code"] else place


def is_in_modules(path: str, modules: Iterable[str]) -> bool:
    """Whether the module at ``path`` is one of ``modules``, or lies inside one."""
    return any(f"{path}.".startswith(f"{module}.") for module in modules)

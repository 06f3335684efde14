"""What a trace assumed about its dynamic sizes, as torch's shape environment knows it."""

import contextlib
import enum
import linecache
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram

from ..origin import is_in_a_library, is_in_torch, source_line
from .lookup import private
from .operators import ASSERT_SCALAR
from .programs import shape_env_of
from .tracing_lock import TRACING_LOCK

_FX = "torch.fx.experimental"
_SHAPES = f"{_FX}.symbolic_shapes"
# `bool(size > 4)` passes through these on its way to the shape environment.
_MESSENGERS = {"torch", _SHAPES, f"{_FX}.sym_node", f"{_FX}.recording"}
# Under `strict=True`, these functions of Dynamo decide for the user's code.
_DYNAMO_BRANCHES = {"evaluate_expr", "guard_if_dyn", "inner"}
# Such as `torch.nn.functional`. The code that finds an op's shapes lies in private modules.
_TORCHS_PYTHON_API = re.compile(r"[/\\]torch[/\\](nn|functional|masked|distributions|signal)\b")


class Level(enum.Enum):
    """Says whose code asked about a size."""

    USER = "user"  # The graph holds only the way that this code took.
    UNKNOWN = "unknown"  # In a program that the user captured, it may be a branch or an op's.
    TORCH = "torch"  # Most of torch's branches are shortcuts or checks.
    OP = "op"  # The graph holds the op itself, and only its recorded shapes depend on the answer.
    LIMIT = "limit"  # Nobody's, as far as a program shows. It is the `max` of a `Dim`.


@dataclass(frozen=True)
class SizeAssumption:
    """A sympy expression that was true at the example, and the line that relies on it."""

    claim: Any
    level: Level
    source: str = ""


@contextlib.contextmanager
def noting_size_assumptions(is_dynamic: bool) -> Iterator[dict[Any, list[SizeAssumption]]]:
    """Lists, for each shape environment, every question about a size that this thread asks.

    torch's own guards leave out those that a size's range decides, such as ``size > 1``.
    """
    if not is_dynamic:
        yield {}
        return
    shape_envs, thread = private(_SHAPES, "ShapeEnv"), threading.get_ident()
    noted: dict[Any, list[SizeAssumption]] = {}
    seen: set[Any] = set()
    outer = len(list(traceback.walk_stack(sys._getframe(2))))

    def evaluate(env: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        result, asker = usual(env, node, *args, **kwargs), sys._getframe(1)
        while asker.f_globals.get("__name__") in _MESSENGERS and asker.f_back:
            asker = asker.f_back
        key = env, node._expr, asker.f_code
        if threading.get_ident() == thread and key not in seen:
            seen.add(key)
            claim = _claim(node._expr, result)
            noted.setdefault(env, []).append(SizeAssumption(claim, *_blamed(asker, outer)))
        return result

    with TRACING_LOCK:
        usual = shape_envs.evaluate_sym_node
        # torch's errors name the innermost frame outside this set, which must stay the user's.
        skipped = private(_SHAPES, "uninteresting_files")()
        is_outermost = __file__ not in skipped
        skipped.add(__file__)
        try:
            with mock.patch.object(shape_envs, "evaluate_sym_node", evaluate):
                yield noted
        finally:
            if is_outermost:
                skipped.remove(__file__)


def _claim(expression: Any, result: Any) -> Any:
    if isinstance(result, bool | sympy.logic.boolalg.BooleanAtom):
        return expression if result else sympy.Not(expression)
    return sympy.Eq(expression, result)


def _blamed(asker: FrameType, outer: int) -> tuple[Level, str]:
    """Finds whose code asked, and its source line.

    The ``outer`` frames were there before the trace began, and are none of the model's.
    """
    frames = list(traceback.walk_stack(asker))[:-outer]
    places = [(frame.f_code.co_filename, line) for frame, line in frames if _is_written(frame)]
    in_dynamo = private("torch._guards", "TracingContext").extract_stack()
    places[:0] = ((frame.filename, frame.lineno) for frame in reversed(in_dynamo))
    place = next((place for place in places if not is_in_a_library(place[0])), None)
    source = _quoted(*place) if place else ""
    source = source or source_line(fx.traceback.get_current_meta().get("stack_trace"))
    if _is_written(asker) and not is_in_torch(asker.f_code.co_filename):
        return Level.USER, source
    if in_dynamo and _is_a_branch_in_dynamo(asker.f_code.co_filename, asker.f_code.co_name):
        return Level.TORCH if is_in_torch(places[0][0]) else Level.USER, source
    is_in_an_op = any(frame.f_code.co_name == "__torch_dispatch__" for frame, _ in frames)
    return Level.OP if is_in_an_op else Level.TORCH, source


def _is_written(frame: FrameType) -> bool:
    """Whether a person wrote the frame's code.

    Generated code and the standard library's decorators do not count.
    """
    module, file = frame.f_globals.get("__name__"), frame.f_code.co_filename
    is_generated = file.startswith("<") and module != "__main__"
    return not is_generated and str(module).partition(".")[0] not in sys.stdlib_module_names


def _is_a_branch_in_dynamo(file: str, function: str) -> bool:
    return "_dynamo" in file and function in _DYNAMO_BRANCHES


def _quoted(file: str, line: int) -> str:
    return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")


def guarded_size_assumptions(program: ExportedProgram) -> Iterator[SizeAssumption]:
    """Yields the assumptions that the program's shape environment and its assertions still hold."""
    for guard in getattr(shape_env_of(program), "guards", ()):
        frame, in_dynamo = guard.sloc.framework_loc, guard.sloc.maybe_user_loc or ""
        if not isinstance(frame, traceback.FrameSummary):
            yield SizeAssumption(guard.expr, Level.OP)
        elif not is_in_a_library(frame.filename):
            yield SizeAssumption(guard.expr, Level.USER, _quoted(frame.filename, frame.lineno or 0))
        elif _TORCHS_PYTHON_API.search(frame.filename):
            yield SizeAssumption(guard.expr, Level.UNKNOWN)
        else:
            is_branch = _is_a_branch_in_dynamo(frame.filename, frame.name)
            source = re.sub(r"(?s)(.*)  # (.*) in \S+", r"\2: \1", in_dynamo)
            yield SizeAssumption(guard.expr, Level.USER if is_branch else Level.OP, source)
    for check in program.graph.find_nodes(op="call_function", target=ASSERT_SCALAR):
        if isinstance(value := getattr(check.args[0], "meta", {}).get("val"), torch.SymBool):
            yield SizeAssumption(value.node._expr, Level.UNKNOWN)


def saved_guards(program: ExportedProgram, inputs: Mapping[str, str]) -> Iterator[str]:
    """Yields a loaded program's guards, as Python code.

    ``inputs`` names each by its path in the call.
    """
    if getattr(shape_env_of(program), "var_to_sources", None):  # It was never saved.
        return
    names = list(inputs.values())

    def named(found: re.Match[str]) -> str:
        first, *rest = re.findall(r"\w+", found[1])
        if first == "flat_args":
            name = names[int(rest[0])]
        else:  # The arguments that `*args` collects are numbered in their names.
            paths = ".".join([first, *rest]), f"{first}_{'.'.join(rest)}"
            name = next((inputs[path] for path in paths if path in inputs), found[0])
        return name

    for code in program._guards_code:
        code = re.sub(r"\bL((?:\[[^\]]+\]|\.(?!size\()\w+)+)", named, code)
        yield code.replace(".size()[", ".shape[")


def symbol_before_unifying(size: torch.SymInt) -> Any:
    """Returns the symbol that a size had at first.

    Sizes that the trace found equal share one symbol, but its claims still have their own.
    """
    return size.node._expr


def example_value(symbol: Any, like: torch.SymInt) -> int:
    env = like.node.shape_env
    return int(
        (env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val)[symbol]
    )


def unified(expression: Any, like: torch.SymInt) -> Any:
    return like.node.shape_env.replace(expression)


def as_python(expression: Any) -> str:
    return str(private("torch.utils._sympy.printers", "PythonPrinter")().doprint(expression))


@contextlib.contextmanager
def tracing_for(node: fx.Node) -> Iterator[None]:
    """Blames what is assumed inside this block on the node's line, as torch's own retrace does."""
    meta = fx.traceback.get_current_meta()
    with mock.patch.dict(meta, stack_trace=node.meta.get("stack_trace")):
        yield

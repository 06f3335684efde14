"""The opmath toggle, and matching its selectors against nodes."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..compat.operators import OpOverload, OpOverloadPacket
from ..errors import warn
from .schemas import functional_form


@dataclass(frozen=True)
class Opmath:
    """Selects the half ops that compute in float32 and round their result back.

    An op is selected if it matches any selector. Without selectors, none is.

    Attributes:
        ops: Ops such as ``aten.tanh`` (every overload) or ``aten.add.Tensor`` (that one). For
            an ONNX model, also its op types, such as ``"Softmax"``.
        modules: Patterns for paths in ``named_modules()``, such as ``"layers.*.norm"``, or module
            classes. Everything inside a matching module is selected. For an ONNX model, a pattern
            also matches the names of its nodes.
        safety: Whether an op still widens where half would be wrong by more than rounding.
    """

    ops: Sequence[OpOverload | OpOverloadPacket | str] = ()
    modules: Sequence[str | type[nn.Module]] = ()
    safety: bool = True

    def __post_init__(self) -> None:
        for field in ("ops", "modules"):
            given = getattr(self, field)
            is_list = isinstance(given, Iterable) and not isinstance(given, str | OpOverloadPacket)
            selectors = () if given is None else tuple(given) if is_list else (given,)
            object.__setattr__(self, field, selectors)
        for op in self.ops:
            is_onnx_op = isinstance(op, str) and op.isidentifier() and op[0].isupper()
            if not is_onnx_op and not isinstance(op, OpOverload | OpOverloadPacket):
                raise TypeError(
                    "Opmath(ops=) takes ops such as torch.ops.aten.tanh, or for an ONNX model "
                    f"'Tanh', not {op!r}."
                )
        for module in self.modules:
            is_class = isinstance(module, type) and issubclass(module, nn.Module)
            if not is_class and not isinstance(module, str):
                raise TypeError(
                    "Opmath(modules=) takes path patterns such as 'layers.*.norm' and nn.Module "
                    f"classes, not {module!r}."
                )
        if not isinstance(self.safety, bool):
            raise TypeError(f"Opmath(safety=) takes True or False, not {self.safety!r}.")


class Selection:
    """One run's use of an `Opmath`. It remembers which selectors matched."""

    def __init__(self, opmath: bool | Opmath, argument: str = "opmath") -> None:
        if not isinstance(opmath, bool | Opmath):
            raise TypeError(f"{argument}= takes False, True or an Opmath(...), not {opmath!r}.")
        self._everything = opmath is True
        self._opmath = opmath if isinstance(opmath, Opmath) else Opmath()
        self._matched: set[Any] = set()
        self._scopes: dict[tuple[str, Any], bool] = {}
        self.safety = self._opmath.safety

    def names_op(self, op: OpOverload, ancestors: Iterable[str] = ()) -> bool:
        """Whether ``ops=`` names this op, or one that it was decomposed from."""
        if not self._opmath.ops:
            return False
        return self.names_any({str(op), str(functional_form(op) or op), *ancestors})

    def names_any(self, names: set[str]) -> bool:
        names |= {name.rpartition(".")[0] for name in names}
        matches = [selector for selector in self._opmath.ops if str(selector) in names]
        self._matched.update(matches)
        return bool(matches)

    def covers(self, module_stack: Iterable[tuple[str, Any]]) -> bool:
        """Whether everything in these modules, given by path and class, is selected."""
        if not self._opmath.modules:
            return self._everything
        return sum(self._covers_scope(path, kind) for path, kind in module_stack) > 0

    def _covers_scope(self, path: str, kind: Any) -> bool:
        if (path, kind) not in self._scopes:
            matches = [s for s in self._opmath.modules if _matches_module(s, path, kind)]
            self._matched.update(matches)
            self._scopes[path, kind] = bool(matches)
        return self._scopes[path, kind]

    def warn_about_unmatched(self) -> None:
        for selector in (*self._opmath.ops, *self._opmath.modules):
            if selector not in self._matched:
                warn(
                    f"The Opmath selector {selector!r} matches nothing in this program. Check it "
                    "against model.named_modules() and the ops in the exported graph."
                )


def _matches_module(selector: str | type[nn.Module], path: str, kind: Any) -> bool:
    if not isinstance(selector, str):
        # Export records a class by its name.
        return (kind if isinstance(kind, str) else _class_name(kind)) in _family_names(selector)
    # A container such as ModuleList is never called, so it shows only as a prefix.
    parts = path.split(".")
    prefixes = (".".join(parts[: count + 1]) for count in range(len(parts)))
    return any(prefix == selector or fnmatch.fnmatchcase(prefix, selector) for prefix in prefixes)


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _family_names(kind: type) -> Iterator[str]:
    yield _class_name(kind)
    subclass: type
    for subclass in kind.__subclasses__():
        yield from _family_names(subclass)

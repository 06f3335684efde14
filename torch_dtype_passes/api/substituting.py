"""`substitute`: a module's calls run an ONNX file, inside the user's own pipeline."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..backends.feeds import fed_inputs
from ..backends.target import Target
from ..compat.trees import leaf_paths, tree_flatten, tree_leaves
from ..errors import InputError
from ..exporter.adapting import by_name, caches_in, with_plain_caches
from ..exporter.call_record import CallRecord, by_path
from ..exporter.kv_caches import copy_of, is_cache, refilled
from ..fx.execution import own_random_numbers, tensors_in
from ..onnx.graphs import TO_TORCH
from ..onnx.loading import AnyModel
from ..verification.output_order import pair_outputs
from ..verification.plain_calls import plain_call, wanted_by
from ..verification.real_backend import RunFile
from ..verification.samples import Call
from .intercepting import copied, intercepted, method_of
from .session import Session

_ONLY_SHAPES_THE_RESULT = "return_dict"


@contextlib.contextmanager
def substitute(
    module: torch.nn.Module | Callable[..., Any],
    file: AnyModel,
    *,
    target: str | Target | None = None,
    runner: str | RunFile | None = None,
) -> Iterator[Session]:
    """Inside this block, the module's calls run the file in a `Session`, which it yields.

    They take the same arguments, and give results of the same structure, dtypes and device. To
    learn that structure, the module itself runs once, on copies of its first call.

    Args:
        module: A module, or a bound method of one. It is restored however the block ends.
    """
    owner, name = method_of(module, "substitute")
    with (
        Session(file, target=target, runner=runner) as session,
        intercepted(owner, name, _Substitute(getattr(owner, name), session)),
    ):
        yield session


@dataclass(frozen=True)
class _Form:
    """What the module itself returned for a call, and where the file's outputs go in that."""

    result: Any
    arguments: dict[int, str]  # For each cache in it that was passed in, the argument's name.
    positions: list[int]


class _Substitute:
    def __init__(self, function: Callable[..., Any], session: Session) -> None:
        self._function, self._session = function, session
        self._inputs, self._wanted = fed_inputs(session.model), wanted_by(session.model)
        self._record = CallRecord.of_model(session.model)
        self._constants = self._record.constants if self._record else None
        parameters = inspect.signature(function).parameters.values()
        self._defaults = {p.name: repr(p.default) for p in parameters if p.default is not p.empty}
        self._forms: dict[str, _Form] = {}

    def __call__(self, call: Call) -> Any:
        leaves = by_path(by_name(self._function, *plain_call(self._function, call, self._wanted)))
        paths = self._paths_of_inputs(leaves)
        constants = {path: repr(leaf) for path, leaf in leaves.items() if path not in paths}
        self._require_same_constants(constants)
        feeds = [
            _as_fed(leaves[p], TO_TORCH[v.dtype]) for p, v in zip(paths, self._inputs, strict=True)
        ]
        try:
            outputs = self._session(*feeds)
        except InputError as error:
            raise _misfit(f"{error} Axes that vary must be dynamic") from None
        if (key := repr(constants)) not in self._forms:
            self._forms[key] = self._learn(call, outputs)
        return self._shaped(self._forms[key], outputs, call)

    def _paths_of_inputs(self, leaves: dict[str, Any]) -> list[str]:
        """A file from elsewhere is matched by its inputs' names, or else by their order."""
        tensors, wanted = [p for p, x in leaves.items() if torch.is_tensor(x)], list(self._wanted)
        if all(leaves.get(path) is not None for path in wanted) and set(tensors) <= set(wanted):
            return wanted
        if self._record is None and len(tensors) == len(wanted):
            names = list(inspect.signature(self._function).parameters)
            order = {name: position for position, name in enumerate(names)}
            return sorted(tensors, key=lambda path: order.get(path.partition(".")[0], len(order)))
        raise _misfit(f"The file takes {wanted}, and the call has the tensors {tensors}")

    def _require_same_constants(self, given: dict[str, str]) -> None:
        if self._constants is None:
            self._constants = given
        for path in (given.keys() | self._constants.keys()) - {_ONLY_SHAPES_THE_RESULT}:
            usual = self._defaults.get(path, "None")
            now, then = given.get(path, usual), self._constants.get(path, usual)
            if now != then:
                raise _misfit(f"The file holds {path} fixed at {then}, and the call has {now:.60}")

    def _learn(self, call: Call, outputs: list[torch.Tensor]) -> _Form:
        call = copied(call)
        caches = caches_in(self._function, *call)
        with torch.no_grad(), own_random_numbers(tensors_in(tuple(call))):
            result = self._function(*call.args, **call.kwargs)
        passed = {id(cache): name for name, cache in caches.items()}
        if lost := passed.keys() - set(map(id, tree_leaves(result))):
            raise _misfit(
                f"The module updates {passed[lost.pop()]} and does not return it, so no file can"
            )
        plain = with_plain_caches(result)
        names = [str(value.name) for value in self._session.model.graph.outputs]
        return _Form(
            result, passed, pair_outputs(names, outputs, tree_leaves(plain), leaf_paths(plain))
        )

    def _shaped(self, form: _Form, outputs: list[torch.Tensor], call: Call) -> Any:
        """A tensor that the file does not give is None."""
        given, count = dict(zip(form.positions, outputs, strict=True)), 0
        arguments, (parts, spec) = by_name(self._function, *call), tree_flatten(form.result)
        for position, part in enumerate(parts):
            own, inner = tree_flatten(with_plain_caches(part))
            new = inner.unflatten([_like(x, given.get(count + i)) for i, x in enumerate(own)])
            count += len(own)
            if is_cache(part):
                name = form.arguments.get(id(part))
                new = refilled(arguments[name] if name else copy_of(part), new)
            parts[position] = new
        return spec.unflatten(parts)


def _as_fed(value: Any, dtype: torch.dtype) -> Any:
    is_float = torch.is_tensor(value) and value.is_floating_point() and dtype.is_floating_point
    return value.to(dtype) if is_float else value


def _like(own: Any, output: torch.Tensor | None) -> Any:
    if not torch.is_tensor(own):
        return own if output is None else output.item()
    if output is None:
        return None
    return (torch.view_as_complex(output) if own.is_complex() else output).to(own)


def _misfit(problem: str) -> InputError:
    return InputError(
        f"The call does not fit the file. {problem}. Export it from calls like this one, as "
        "record_samples keeps them."
    )

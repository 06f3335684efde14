"""`substitute`: a module's calls run an ONNX file, inside the user's own pipeline."""

import contextlib
import hashlib
import inspect
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..comparison.output_order import pair_outputs
from ..comparison.same_function import find_other_output
from ..compat.trees import by_path, leaf_paths, tree_flatten, tree_leaves
from ..errors import InputError
from ..exporter.call_record import CallRecord
from ..exporter.capture.adapters import as_module, by_name, caches_in, method_of, with_plain_caches
from ..exporter.capture.interception import intercepted, original_methods
from ..exporter.capture.kv_caches import (
    Plain,
    copy_of,
    has_sliding_window,
    is_cache,
    is_of_the_encoder,
    refilled,
)
from ..fx.interpreter import own_random_numbers, tensors_in
from ..onnx.files.load import AnyModel
from ..onnx.graph.nodes import TO_TORCH
from ..rules.lattice import HALVES
from ..runtime.feeds import checked_feeds, fed_inputs
from ..runtime.real.runner import RunFile
from ..samples.calls import Call
from ..samples.loop_calls import plain_call, wanted_by
from ..samples.neutral_values import NeutralValues
from ..targets.target import Target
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
    learn that structure, the module itself runs on copies of its first call. A file whose
    answer to that call is plainly another function's is refused.

    Args:
        module: A module, or a bound method of one. It is restored however the block ends.
    """
    owner, name = method_of(module, "substitute")
    with (
        Session(file, target=target, runner=runner) as session,
        intercepted(
            owner, name, _Substitute(owner, getattr(owner, name), as_module(module), session)
        ),
    ):
        yield session


@dataclass(frozen=True)
class _Form:
    """What the module itself returned for a call, and where the file's outputs go in that."""

    result: Any
    arguments: dict[int, str]  # For each cache in it that was passed in, the argument's name.
    positions: list[int]
    constants: dict[int, Any]  # By position, the numbers and strings that export found fixed.


class _Substitute:
    def __init__(
        self,
        module: torch.nn.Module,
        function: Callable[..., Any],
        callee: torch.nn.Module,
        session: Session,
    ) -> None:
        self._module, self._function, self._session = module, function, session
        self._inputs, self._wanted = fed_inputs(session.model), wanted_by(session.model)
        self._record = CallRecord.of_model(session.model)
        self._constants = self._record.constants if self._record else None
        # The outputs after these are the next values of its state.
        self._count = len(session.model.graph.outputs) - len(
            self._record.state if self._record else ()
        )
        self._parameters = inspect.signature(function).parameters
        self._forms: dict[str, _Form] = {}
        flags = self._record.flags if self._record else {}
        self._neutral = NeutralValues(callee, self._wanted, flags, checks_each=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._neutral.completed(given := Call(args, kwargs))
        result = self._run(call)
        lacks_a_cache = len(caches_in(self._function, *call)) > len(
            caches_in(self._function, *given)
        )
        return self._neutral.as_without_cache(result, given) if lacks_a_cache else result

    def _run(self, call: Call) -> Any:
        leaves = by_path(by_name(self._function, *plain_call(self._function, call, self._wanted)))
        paths = self._paths_of_inputs(leaves)
        constants = {path: _as_text(leaf) for path, leaf in leaves.items() if path not in paths}
        self._require_same_constants(constants)
        is_new = (key := repr(constants)) not in self._forms
        # A new kind of call runs the module too, which updates its buffers.
        buffers = (x.clone() if is_new else x for x in self._buffers())
        given = [*(leaves[path] for path in paths), *buffers]
        feeds = [_as_fed(x, TO_TORCH[v.dtype]) for x, v in zip(given, self._inputs, strict=True)]
        try:
            outputs = self._session(*(feeds := checked_feeds(self._inputs, feeds)))
        except InputError as error:
            raise _misfit(f"{error} Axes that vary must be dynamic") from None
        if is_new:
            self._forms[key] = self._learn(call, feeds, outputs)
            self._constants = constants if self._constants is None else self._constants
        written = [leaves[path] for path in self._record.written] if self._record else []
        with torch.no_grad():
            for tensor, value in zip(
                [*written, *self._buffers()], outputs[self._count :], strict=True
            ):
                tensor.copy_(_like(tensor, value))
        return self._shaped(self._forms[key], outputs[: self._count], call)

    def _buffers(self) -> list[torch.Tensor]:
        names = self._record.buffers if self._record else ()
        try:
            return [operator.attrgetter(name)(self._module) for name in names]
        except AttributeError:
            raise _misfit(f"The file carries the buffers {names}, which the module lacks") from None

    def _paths_of_inputs(self, leaves: dict[str, Any]) -> list[str]:
        """Returns the path of the argument that feeds each input.

        In a file from elsewhere, only inputs that are named like no argument go by order.
        """
        tensors, wanted = [p for p, x in leaves.items() if torch.is_tensor(x)], list(self._wanted)
        if self._record is None:
            order = {name: position for position, name in enumerate(self._parameters)}
            tensors.sort(key=lambda path: order.get(path.partition(".")[0], len(order)))
            # The stock exporter writes a path with underscores, and in lower case.
            known = {path.replace(".", "_").lower(): path for path in (*order, *leaves)}
            known |= {path: path for path in (*order, *leaves)}
            named = {name: known[name] for name in wanted if name in known}
            # An input that is named after a list or a dict says nothing of which part it is.
            named = {n: p for n, p in named.items() if not any(_is_in(t, p) for t in tensors)}
            others = (path for path in tensors if path not in named.values())
            wanted = [named.get(name) or next(others, name) for name in wanted]
        if all(leaves.get(path) is not None for path in wanted) and set(tensors) <= set(wanted):
            return wanted
        raise _misfit(
            f"The file takes {list(self._wanted)}, and the call has the tensors {tensors}"
        )

    def _require_same_constants(self, given: dict[str, str]) -> None:
        held = given if self._constants is None else self._constants
        for path in (given.keys() | held.keys()) - {_ONLY_SHAPES_THE_RESULT}:
            default = getattr(self._parameters.get(path), "default", None)
            usual = repr(None if default is inspect.Parameter.empty else default)
            now, then = given.get(path, usual), held.get(path, usual)
            if now != then:
                raise _misfit(f"The file holds {path} fixed at {then}, and the call has {now:.60}")

    def _learn(self, call: Call, feeds: list[torch.Tensor], outputs: list[torch.Tensor]) -> _Form:
        call, model = call.copied(), self._session.model
        caches, given = caches_in(self._function, *call), tensors_in(tuple(call))
        with torch.no_grad(), own_random_numbers(given), original_methods():
            result = self._function(*call.args, **call.kwargs)
        passed = {id(cache): name for name, cache in caches.items()}
        if lost := passed.keys() - set(map(id, tree_leaves(result))):
            raise _misfit(
                f"The module updates {passed[lost.pop()]} and does not return it, so no file can"
            )
        plain = with_plain_caches(result)
        names, leaves = [str(value.name) for value in model.graph.outputs], tree_leaves(plain)
        positions = pair_outputs(
            names[: self._count], outputs[: self._count], leaves, leaf_paths(plain)
        )
        want = [torch.as_tensor(leaves[position]) for position in positions]
        if any(map(has_sliding_window, filter(is_cache, tree_leaves(result)))):
            want = list(map(_with_dropped_keys, want, outputs))
        tensors = [*given, *want, *self._module.parameters()]
        is_half = any(
            x.dtype in HALVES or torch.is_autocast_enabled(x.device.type) for x in tensors
        )
        if other := find_other_output(model, feeds, outputs, want, is_half):
            raise InputError(
                f"The file computes something else than the module: on the first call, its output "
                f"{other}. Export it from this module, with these weights and arguments."
            )
        fixed = self._record.results if self._record else {}
        constants = {
            position: leaf
            for position, (path, leaf) in enumerate(zip(leaf_paths(plain), leaves, strict=True))
            if isinstance(leaf, int | float | str) and fixed.get(".".join(path)) == repr(leaf)
        }
        return _Form(result, passed, positions, constants)

    def _shaped(self, form: _Form, outputs: list[torch.Tensor], call: Call) -> Any:
        """Arranges the file's outputs as the module's result.

        A part that the file lacks is None, and never left over from the first call.
        """
        given, count = form.constants | dict(zip(form.positions, outputs, strict=True)), 0
        arguments, (parts, spec) = by_name(self._function, *call), tree_flatten(form.result)
        for position, part in enumerate(parts):
            own, inner = tree_flatten(with_plain_caches(part))
            new = inner.unflatten([_like(x, given.get(count + i)) for i, x in enumerate(own)])
            count += len(own)
            if is_cache(part):
                name = form.arguments.get(id(part))
                if name and has_sliding_window(part):
                    _require_longer(new, arguments[name])
                new = refilled(arguments[name] if name else copy_of(part), new)
            parts[position] = new
        return spec.unflatten(parts)


def _with_dropped_keys(want: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """The file keeps the keys that the module's window has dropped, and that count as zeros."""
    return torch.where(want == 0, got.to(want), want) if got.shape == want.shape else want


def _require_longer(plain: Plain, cache: Any) -> None:
    lengths = (
        x.shape[-2]
        for path, x in by_path(plain).items()
        if path.endswith(".key") and not is_of_the_encoder(path)
    )
    if min(lengths, default=math.inf) <= cache.get_seq_length():
        raise _misfit("The file drops the keys that leave its window, and so loses count of them")


def _is_in(path: str, container: str) -> bool:
    return path.startswith(f"{container}.")


def _as_text(constant: Any) -> str:
    """Describes a constant argument.

    An array is hashed, since its ``repr`` leaves out the middle.
    """
    if isinstance(constant, np.ndarray):
        return f"an array {hashlib.sha256(constant.tobytes()).hexdigest()[:16]}{constant.shape}"
    return repr(constant)


def _as_fed(value: Any, dtype: torch.dtype) -> Any:
    is_float = torch.is_tensor(value) and value.is_floating_point() and dtype.is_floating_point
    return value.to(dtype) if is_float else value


def _like(own: Any, output: Any) -> Any:
    if not torch.is_tensor(output):
        return output
    if not torch.is_tensor(own):
        return output.item()
    return (torch.view_as_complex(output) if own.is_complex() else output).to(own)


def _misfit(problem: str) -> InputError:
    return InputError(
        f"The call does not fit the file. {problem}. Export it from calls like this one, as "
        "record_samples keeps them."
    )

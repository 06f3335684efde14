"""Captures a module for lowering, with the caches and the dynamic axes that its samples have."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from ...compat.trees import tree_leaves, tree_map
from ...errors import InputError
from ...exporter.capture.adapters import by_name, for_caches, has_plain_caches, with_named_keywords
from ...exporter.capture.kv_caches import is_cache
from ...exporter.capture.module_runs import run_module
from ...exporter.capture.program import capture
from ...fx.autocast import note_current_state
from ...samples.calls import Call, arranged_for, read_sample
from ...samples.loop_calls import Wanted, plain_call, wanted_by_samples
from ...samples.neutral_values import NeutralValues, NoNeutralValue, gives_the_same
from .dynamic_axes import AxisNames, axes_that_differ, example_for, names_in
from .size_checks import taking_all_steps

Samples = Iterator[tuple[str, Any]]
# How torch.export says that the code fixed a dynamic size.
_FIXES_A_SIZE = re.compile("specialized (it to be|due to)|inferred a static shape")


@dataclass(frozen=True)
class Captured:
    """A program, with the samples in the form that it takes."""

    program: ExportedProgram
    samples: Samples
    axis_names: AxisNames = field(default_factory=dict)
    has_caches: bool = False


def captured(
    module: torch.nn.Module, known: Sequence[tuple[str, Any]], samples: Samples, dynamic_shapes: Any
) -> Captured:
    """Captures the module.

    ``known`` are the samples that may be looked at beforehand: all of a list, or else the first.
    """
    function = module.forward
    calls = [read_sample(module, sample, what, copy=False) for what, sample in known]
    wanted = wanted_by_samples(function, calls)
    complete = _completer(
        module, dict(zip((what for what, _ in known), calls, strict=True)), wanted
    )
    completed = {what: complete(call, what) for (what, _), call in zip(known, calls, strict=True)}
    # The emptiest cache tells the adapter whether the graph has to serve a first step.
    first = min(
        completed.values(), key=lambda call: len(tree_leaves(tuple(plain_call(function, call))))
    )
    if (adapted := for_caches(module, *first)) is not module:
        _require_neutral_cache(module, adapted, first, wanted)
    calls = [plain_call(function, call, wanted) for call in completed.values()]

    def in_one_form(what: str, sample: Any) -> Call:
        call = completed.pop(what, None) or complete(
            read_sample(module, sample, what, copy=False), what
        )
        return plain_call(function, call, wanted)

    samples = ((what, in_one_form(what, sample)) for what, sample in samples)
    if are_axes_given := dynamic_shapes is not None:
        example, names = calls[0], names_in(function, calls[0], dynamic_shapes)
    elif names := axes_that_differ(function, calls):
        example, dynamic_shapes = example_for(function, calls, names)
    else:
        example = calls[0]
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        adapted = with_named_keywords(adapted, example.kwargs)
        dynamic_shapes = dynamic_shapes.dynamic_shapes(adapted, *example)
    example = read_sample(adapted, example, known[0][0])
    try:
        adapted, program = capture(adapted, *example, dynamic_shapes)
    except Exception as error:
        if are_axes_given or not names or not _FIXES_A_SIZE.search(str(error)):
            raise
        raise InputError(
            f"The samples differ in the shape of {', '.join(map(repr, list(names)[:3]))}"
            f"{' and more' * (len(names) > 3)}, but the model's code fixes such a size, as a "
            "Python loop over the tokens does. Give samples of one size there, such as a decoder's "
            "steps of one token, or lower a file for each size."
        ) from error
    program = taking_all_steps(program)
    note_current_state(program.graph_module)
    return Captured(program, samples, names, has_plain_caches(adapted))


def _completer(
    module: torch.nn.Module, calls: Mapping[str, Call], wanted: Wanted
) -> Callable[[Call, str], Call]:
    """Returns a function that gives a sample the arguments that only others have."""
    arguments = {what: by_name(module.forward, *call) for what, call in calls.items()}
    cached = next((each for each in arguments.values() if any(map(is_cache, each.values()))), {})
    flags = {name: value for name, value in cached.items() if isinstance(value, bool)}
    neutral = NeutralValues(module, wanted, flags, checks_each=True)

    parameters = inspect.signature(module.forward).parameters
    passed = {name for call in calls.values() for name, x in call.kwargs.items() if x is None}
    nones = [name for name, each in parameters.items() if name in passed and each.default is None]

    def complete(call: Call, what: str) -> Call:
        """An argument that is left out is the same as one that is given its default of None."""
        given = by_name(module.forward, *call)
        call = Call(call.args, {k: None for k in nones if k not in given} | call.kwargs)
        try:
            return neutral.completed(arranged_for(module, call) or call)
        except NoNeutralValue as error:
            other = next(w for w, each in arguments.items() if each.get(error.name) is not None)
            raise InputError(
                f"The argument {error.name!r} is in {other} and not in {what}, and no neutral "
                "value for it gives the same answer there. Pass it in every call, or lower the "
                "two kinds of call to a file each."
            ) from None

    return complete


def _require_neutral_cache(
    module: torch.nn.Module, adapted: torch.nn.Module, call: Call, wanted: Wanted
) -> None:
    """Raises unless the tensors that stand for an empty cache act as one."""
    plain = plain_call(module.forward, call, wanted)
    if len(tree_leaves(tuple(plain))) == len(tree_leaves(tuple(plain_call(module.forward, call)))):
        return
    result = run_module(module, call.copied())
    reference = tree_map(lambda leaf: None if is_cache(leaf) else leaf, result)
    if not gives_the_same(run_module(adapted, plain), reference):
        raise InputError(
            "The model gives another answer for a cache of zeros than for an empty one, so one "
            "file cannot serve all steps. Lower the first step and the later ones to a file each."
        )

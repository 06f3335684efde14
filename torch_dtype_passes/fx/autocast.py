"""What autocast does to one call, found by making the call on fake tensors.

A recorded dtype cannot tell: `nms` returns integers whatever it computed in, and `square` is not on
autocast's list although the `pow` inside it is.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..compat.fakes import fake_at_example_sizes, is_fake, kernel_calls, run_fake
from ..compat.operators import TO_COPY, has_autocast_kernel, is_composite
from ..compat.symbols import example_size
from ..compat.trees import tree_leaves, tree_map
from ..rules.lattice import HALVES
from ..rules.plan import plan_call
from ..rules.schemas import CASTS, aten, written_arguments
from ..rules.table import RULES
from .nodes import all_nodes, arguments_of, op_of, value_of, values_of

# For each device type, the dtype of its autocast, or None where that is off.
AutocastState = Mapping[str, torch.dtype | None]
STATE_KEY = "torch_dtype_passes.autocast"  # In a node's meta, until its autocast is resolved.
DEVICES = ("cpu", "cuda", "xpu", "mps")
_ELIGIBLE = HALVES | {torch.float32}
_COPIES = (TO_COPY, aten.clone.default, aten._unsafe_view.default)
_REFUSALS = (RuntimeError, AssertionError, ValueError)


def current_state() -> AutocastState:
    return {d: torch.get_autocast_dtype(d) for d in DEVICES if torch.is_autocast_enabled(d)}


def state_of_region(
    device: str, dtype: Any = None, enabled: bool = True, _cache: Any = None
) -> dict[str, torch.dtype | None]:
    """Returns the state that these arguments of ``torch.autocast`` enter."""
    return {device: (dtype or torch.get_autocast_dtype(device)) if enabled else None}


def note_current_state(root: torch.nn.Module) -> None:
    """Notes the current autocast on a graph that was just captured.

    Autocast around a capture leaves no region in it.
    """
    if state := current_state():
        for node in all_nodes(root):
            node.meta[STATE_KEY] = state


@contextlib.contextmanager
def entering(state: AutocastState) -> Iterator[None]:
    """Enters an autocast state.

    Unlike ``torch.autocast``, this works for a device that the machine lacks.
    """
    before = {d: (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in DEVICES}
    was_caching = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        for device in DEVICES:
            torch.set_autocast_enabled(device, state.get(device) is not None)
            torch.set_autocast_dtype(device, state.get(device) or before[device][1])
        yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)
        for device, (enabled, dtype) in before.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


def is_eligible(value: Any, device: str) -> bool:
    return (
        isinstance(value, torch.Tensor) and value.dtype in _ELIGIBLE and value.device.type == device
    )


def autocast_device(node: fx.Node) -> str | None:
    """Returns the device type whose autocast could change this call."""
    op = op_of(node)
    if op is None or not (has_autocast_kernel(op) or is_composite(op)):
        return None
    if op in CASTS or written_arguments(op) or (op.is_view and not has_autocast_kernel(op)):
        return None
    values = (operand.meta.get("val") for operand in node.all_input_nodes)
    devices = {
        v.device.type for v in values if isinstance(v, torch.Tensor) and v.dtype in _ELIGIBLE
    }
    return next(iter(devices - {"cpu"} or devices), None)  # A 0-dim tensor may stay on the CPU.


def dtypes_in(values: Any) -> list[torch.dtype | None]:
    return [getattr(value, "dtype", None) for value in tree_leaves(values)]


@dataclass(frozen=True)
class Effect:
    results: list[torch.dtype | None]
    operands: torch.dtype | None = None  # What the eligible operands are cast to, if anything.
    is_mixed: bool = False  # No one dtype will do: the ops inside a composite one differ.


_effects: dict[Any, Effect | None] = {}


def effect_of(node: fx.Node, device: str, low: torch.dtype) -> Effect | None:
    """Returns what autocast does to the call, or None if it cannot run on fake tensors."""
    key = (node.target, device, low, repr(fx.node.map_arg((node.args, node.kwargs), _outline)))
    if key not in _effects:
        _effects[key] = _observe(node, device, low)
    return _effects[key]


def _outline(operand: fx.Node) -> Any:
    """Returns what an op's choice of kernels depends on.

    For example, `einsum` multiplies where an axis has size 1.
    """
    value = value_of(operand)
    if not isinstance(value, torch.Tensor):
        return type(value)
    return value.dtype, value.device.type, [example_size(size) == 1 for size in value.shape]


def _observe(node: fx.Node, device: str, low: torch.dtype) -> Effect | None:
    truth = _Run.of(node, {device: low})
    if truth is None:
        return None
    runs = {}
    for dtype in (None, torch.float32, low):
        runs[dtype] = _Run.of(node, {}, device, dtype)
        if runs[dtype] == truth:
            return Effect(truth.results, dtype)
    # CUDA's `sum` takes a float32 `dtype=` in place of a cast, and `roi_align` casts back.
    if (wide := runs[torch.float32]) and wide.computes == truth.computes:
        return Effect(truth.results, torch.float32)
    return Effect(truth.results, is_mixed=True)


@dataclass(frozen=True)
class _Run:
    """The dtypes at each kernel of one call, leaving out those that only cast or move values."""

    results: list[torch.dtype | None]
    reads: list[list[torch.dtype]]
    computes: list[tuple[Any, list[torch.dtype]]]

    @staticmethod
    def of(
        node: fx.Node, state: AutocastState, device: str = "", dtype: torch.dtype | None = None
    ) -> "_Run | None":
        def stand_in(value: Any) -> Any:
            if isinstance(value, torch.SymInt):
                return example_size(value) or 2
            if not is_fake(value):
                return value
            return fake_at_example_sizes(
                value, dtype if dtype and is_eligible(value, device) else value.dtype
            )

        assert callable(node.target)
        args, kwargs = tree_map(stand_in, (value_of(node.args), values_of(dict(node.kwargs))))
        try:
            with entering(state):
                result, calls = kernel_calls(node.target, args, kwargs)
        except _REFUSALS:
            return None
        steps = [
            (op.overloadpacket, _floats(operands), _floats(results))
            for op, operands, results in calls
            if op.namespace != "prim"
            and op not in _COPIES
            and (not op.is_view or has_autocast_kernel(op))
        ]
        computes = [(op, results or operands) for op, operands, results in steps]
        return _Run(dtypes_in(result), [operands for _, operands, _ in steps], computes)


def _floats(values: list[Any]) -> list[torch.dtype]:
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return [t.dtype for t in tensors if t.is_floating_point() or t.is_complex()]


def recorded_autocast(node: fx.Node) -> torch.dtype | None:
    """Infers from the node's recorded result which dtype autocast gave its operands."""
    device, op = autocast_device(node), op_of(node)
    recorded = next(iter(dtypes_in(node.meta.get("val"))), None)
    if (
        device is None
        or op is None
        or recorded is None
        or (dtype := recorded.to_real()) not in _ELIGIBLE
    ):
        return None
    operands = {getattr(n.meta.get("val"), "dtype", None) for n in node.all_input_nodes} & _ELIGIBLE
    if operands == {dtype}:
        return None

    if (rule := RULES.get(op)) is not None:
        arguments = values_of(arguments_of(node))
        multiplied = set(dtypes_in([arguments.get(name) for name in rule.operands])) - {None}
        if rule.work == "contraction" and len(multiplied) > 1:
            return dtype  # Without autocast a contraction refuses operands of two dtypes.
        if (plan := plan_call(rule, arguments)) is None or plan.results[0] == recorded:
            return None
    try:
        plain = run_fake(op, value_of(node.args), values_of(dict(node.kwargs)))
    except _REFUSALS:
        return dtype
    return None if dtypes_in(plain)[0] == recorded else dtype

"""Writes autocast's casts into the graph, and dissolves its regions.

    with autocast(float16):             x16 = cast(x, float16)    # reason: autocast
        y = linear(x, w)        ->      w16 = cast(w, float16)    # reason: autocast
                                        y = linear(x16, w16)

A capture made inside ``torch.autocast`` has no region. Unless it was ours, that autocast shows only
in an op whose recorded dtype its operands cannot give.

Export also records wrong dtypes for some norms' statistics. They are corrected in the same walk,
since each kind of correction can change the operands that the other goes by.

Postcondition: every op gives its recorded dtype with autocast off.
"""

import functools
from typing import Any

import torch
from torch import fx

from ...compat.dynamo import ENTER_AUTOCAST, EXIT_AUTOCAST
from ...compat.fakes import run_fake, trace_kernels
from ...compat.operators import OpOverload, skips_autocast_in_export
from ...compat.trees import tree_leaves
from ...errors import DtypeError
from ...rules.lattice import HALVES
from ...rules.schemas import aten, unbind
from ..autocast import (
    STATE_KEY,
    AutocastState,
    Effect,
    autocast_device,
    dtypes_in,
    effect_of,
    entering,
    is_eligible,
    recorded_autocast,
    state_of_region,
)
from ..draft import Draft
from ..expansion import Expander
from ..nodes import (
    all_nodes,
    arguments_of,
    dtype_of,
    op_of,
    origin_of,
    subgraph_operands,
    subgraphs,
    value_of,
    values_of,
)
from ..rewriter import Rewriter

_REGION = torch.ops.higher_order.wrap_with_autocast
# Their kernels would unroll the sequence, so these stay whole, in their recorded dtype.
_RECURRENT = {aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu}
_NORMS_WITH_STATISTICS = {
    aten.native_layer_norm,
    aten.native_group_norm,
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
}


def resolve_autocast(draft: Draft) -> None:
    _dissolve_regions(draft, draft.root, {})
    surrounding = _surrounding_state(draft)
    if surrounding or any(
        STATE_KEY in node.meta or _has_wider_statistics(node) for node in all_nodes(draft.root)
    ):
        _Resolver(draft, surrounding).resolve(draft.root)


def _has_wider_statistics(node: fx.Node) -> bool:
    """Whether it is a half norm with float32 weights on the CPU.

    Its statistics are float32, but export records half.
    """
    if (op := op_of(node)) is None or op.overloadpacket not in _NORMS_WITH_STATISTICS:
        return False
    x, *weights = map(value_of, node.all_input_nodes)
    is_mixed = x.dtype in HALVES and torch.float32 in dtypes_in(weights)
    are_used = any(item.users and item.args[1] in (1, 2) for item in node.users)
    return is_mixed and are_used and x.device.type == "cpu"


def _dissolve_regions(draft: Draft, module: Any, outer: AutocastState) -> None:
    """Leaves on each node the state that its regions gave it."""
    rewriter, states = Rewriter(draft, module.graph), [outer]
    for node in list(module.graph.nodes):
        state = {**node.meta.get(STATE_KEY, {}), **states[-1]}
        if node.target is _REGION:
            *options, body = node.args[:5]
            _dissolve_regions(
                draft, getattr(module, body.target), state | state_of_region(*options)
            )
            rewriter.inline_subgraph(module, node, body, node.args[5:])
        elif node.target is ENTER_AUTOCAST:  # `make_fx` and Dynamo record calls, not regions.
            states.append(state | state_of_region(*node.args))
            node.args = (*node.args[:2], False, *node.args[3:])
        elif node.target is EXIT_AUTOCAST:
            states.pop()
        elif node.op.startswith("call_"):
            node.meta.update({STATE_KEY: state} if state else {})
            for subgraph in subgraphs(module, node):
                _dissolve_regions(draft, subgraph, state)


def _surrounding_state(draft: Draft) -> AutocastState:
    """Returns the autocast around the capture, as far as recorded dtypes show it."""
    shown: dict[str, set[torch.dtype]] = {}
    for node in all_nodes(draft.root):
        device, state = autocast_device(node), node.meta.get(STATE_KEY, {})
        if device is None or state.get(device) or (dtype := recorded_autocast(node)) is None:
            continue
        if device in state:
            raise DtypeError.at(
                origin_of(node),
                f"export recorded {dtype} here although autocast is disabled, which strict=True "
                "does when it is called inside torch.autocast",
                "Export with strict=False, or enter autocast inside forward",
            )
        shown.setdefault(device, set()).add(dtype)
    # If nothing was cast to half, which half it was makes no difference.
    return {device: next(iter(dtypes & HALVES), torch.float16) for device, dtypes in shown.items()}


class _Resolver:
    def __init__(self, draft: Draft, surrounding: AutocastState) -> None:
        self.draft, self.surrounding = draft, surrounding
        self.expander = Expander(trace_kernels, "autocast")
        # Export records float16 for CUDA's `interpolate`, and so for all that follows from it.
        self.corrected: set[fx.Node] = set()

    def resolve(self, module: Any) -> None:
        rewriter = Rewriter(self.draft, module.graph)
        for node in list(module.graph.nodes):
            known = node.meta.pop(STATE_KEY, {})
            is_stale = not self.corrected.isdisjoint(node.all_input_nodes)
            device = autocast_device(node)
            if device and (low := {**self.surrounding, **known}.get(device)):
                self._autocast(node, rewriter, device, low, is_stale, is_sure=device in known)
            elif bodies := subgraphs(module, node):
                self._resolve_bodies(node, rewriter, bodies, is_stale)
            elif is_stale:
                self._rerun(node, rewriter)
            if _has_wider_statistics(node):
                result = dtypes_in(value_of(node))[0]
                self._correct(node, rewriter, [result, torch.float32, torch.float32])
            rewriter.note_writes(node)

    def _autocast(
        self,
        node: fx.Node,
        rewriter: Rewriter,
        device: str,
        low: torch.dtype,
        is_stale: bool,
        is_sure: bool,
    ) -> None:
        op, arguments = op_of(node), arguments_of(node)
        assert op is not None
        effect = None if op.overloadpacket in _RECURRENT else effect_of(node, device, low)
        recorded = dtypes_in(value_of(node))
        may_correct = is_sure or is_stale or skips_autocast_in_export(op)
        if effect is None or (effect.results != recorded and not may_correct):
            effect = Effect(recorded, recorded_autocast(node))
        self._correct(node, rewriter, effect.results)

        if effect.is_mixed:
            call = functools.partial(_call_under_autocast, op, {device: low})
            result, _ = self.expander.expand(rewriter, node, (op, low), call, arguments)
            if not self.corrected.isdisjoint([node, *node.users]):
                self.corrected.update(tree_leaves(result))
            rewriter.replace(node, result)
        elif (dtype := effect.operands) is not None:

            def cast(operand: fx.Node) -> fx.Node:
                is_cast = is_eligible(operand.meta.get("val"), device)
                return rewriter.cast(operand, dtype, "autocast", node) if is_cast else operand

            rewriter.set_arguments(node, op, fx.node.map_arg(arguments, cast))
            # torchvision's `roi_align` computes in float32, and returns its input's dtype.
            if dtype == torch.float32 and (wanted := dtype_of(node)) in HALVES:
                rewriter.retype(node, [dtype])
                back = rewriter.new_cast(node, wanted, "autocast", node.next, node)
                rewriter.redirect(node, back)

    def _resolve_bodies(
        self, node: fx.Node, rewriter: Rewriter, bodies: list[fx.GraphModule], is_stale: bool
    ) -> None:
        for body in bodies:
            inputs = body.graph.find_nodes(op="placeholder") if is_stale else ()
            for inner, outer in zip(inputs, subgraph_operands(node), strict=False):
                if outer in self.corrected:
                    self._correct(inner, Rewriter(self.draft, body.graph), [dtype_of(outer)])
            self.resolve(body)
        output = bodies[-1].graph.output_node()
        if not self.corrected.isdisjoint(output.all_input_nodes):
            self._correct(node, rewriter, dtypes_in(value_of(output.args[0])))

    def _rerun(self, node: fx.Node, rewriter: Rewriter) -> None:
        if (op := op_of(node)) is not None and any(dtypes_in(node.meta.get("val"))):
            result = run_fake(op, value_of(node.args), values_of(dict(node.kwargs)))
            self._correct(node, rewriter, dtypes_in(result))

    def _correct(self, node: fx.Node, rewriter: Rewriter, dtypes: list[torch.dtype | None]) -> None:
        if dtypes != dtypes_in(value_of(node)):
            rewriter.retype(node, dtypes)
            self.corrected.update([node] if dtype_of(node) else node.users)


def _call_under_autocast(op: OpOverload, state: AutocastState, arguments: dict[str, Any]) -> Any:
    args, kwargs = unbind(op, arguments)
    with entering(state):
        return op(*args, **kwargs)

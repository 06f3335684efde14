"""Inserting, replacing and retyping nodes, and casting each value once."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ..compat.fakes import recorded_like
from ..compat.graph_modules import replace_in_long_list
from ..compat.operators import TO_COPY, OpOverload
from ..formats.keys import GUARD_KEY, OP_KEY, REASON_KEY, Reason
from ..rules.schemas import unbind
from .aliasing import Aliases
from .draft import Draft
from .nodes import annotate, dtype_of, value_of, written_by

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node")


class Editor:
    """Edits one graph. Its nodes must be visited in order: earlier casts serve later nodes."""

    def __init__(self, draft: Draft, graph: fx.Graph) -> None:
        self.draft, self.graph = draft, graph
        self._casts: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}
        self._aliases = Aliases(None if graph is draft.root.graph else graph)
        self._casts_by_base: dict[fx.Node, list[tuple[fx.Node, torch.dtype]]] = {}

    # Nodes

    def insert(
        self,
        before: fx.Node,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        like: Any,
        serves: fx.Node | None = None,
        dtype: torch.dtype | None = None,
    ) -> fx.Node:
        """Returns a new node, attributed to the module and source line of the node that it serves.

        It records a value of its own, with the layout of ``like``, in ``dtype`` if that is given.
        """
        meta = (serves or before).meta
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta = {key: meta[key] for key in _PROVENANCE if key in meta}
        custom = {
            k: v for k, v in meta.get("custom", {}).items() if k not in (REASON_KEY, GUARD_KEY)
        }
        node.meta["custom"] = {OP_KEY: str((serves or before).target), **custom}
        node.meta["val"] = _own_value(like, dtype)
        return node

    def redirect(self, old: fx.Node, new: fx.Node) -> None:
        """Makes every other user of ``old`` use ``new``."""
        for user in [user for user in old.users if user is not new]:
            if not replace_in_long_list(user, old, new):
                user.replace_input_with(old, new)
        self.draft.successors[old] = new

    def replace(self, old: fx.Node, new: fx.Node | Sequence[fx.Node]) -> None:
        if isinstance(new, fx.Node):
            self.redirect(old, new)
        else:
            for item in list(old.users):
                self.replace(item, new[item.args[1]])  # type: ignore[index]
        self.graph.erase_node(old)

    def inline_subgraph(
        self, module: torch.nn.Module, call: fx.Node, body: fx.Node, inputs: Sequence[Any]
    ) -> None:
        """Replaces a higher-order op that only wraps ``body`` by the body's nodes."""
        subgraph = getattr(module, str(body.target))
        copies = dict(zip(subgraph.graph.find_nodes(op="placeholder"), inputs, strict=True))
        with self.graph.inserting_before(call):
            outputs = self.graph.graph_copy(subgraph.graph, copies)
        for old in subgraph.graph.find_nodes(op="get_attr"):
            copies[old].target = f"{body.target}_{old.target}"
            setattr(module, copies[old].target, getattr(subgraph, old.target))
        self.replace(call, outputs)  # type: ignore[arg-type]
        if not body.users:
            self.graph.erase_node(body)
            delattr(module, str(body.target))

    def set_arguments(self, node: fx.Node, op: OpOverload, arguments: Mapping[str, Any]) -> None:
        node.target = op
        node.args, node.kwargs = unbind(op, arguments)

    def retype(self, node: fx.Node, dtypes: Sequence[torch.dtype | None]) -> None:
        """Records new dtypes for a node's outputs."""
        old = node.meta["val"]
        if isinstance(old, list | tuple):
            new = type(old)(map(_retyped, old, dtypes))
            for item in node.users:
                if item.target is operator.getitem:
                    self.retype(item, [dtypes[item.args[1]]])  # type: ignore[index]
        else:
            new = _retyped(old, dtypes[0])
        if new is not old:
            node.meta["val"] = new
            node.meta.pop("tensor_meta", None)

    # Casts

    def cast(self, node: fx.Node, dtype: torch.dtype, reason: Reason, before: fx.Node) -> fx.Node:
        """Returns ``node`` in ``dtype``. Each value is cast to a dtype once."""
        if dtype_of(node) == dtype:
            return node
        if (node, dtype) not in self._casts:
            self.remember_cast(self.new_cast(node, dtype, reason, before))
        return self._casts[node, dtype]

    def new_cast(
        self,
        node: fx.Node,
        dtype: torch.dtype,
        reason: Reason,
        before: fx.Node,
        serves: fx.Node | None = None,
    ) -> fx.Node:
        value = value_of(node)
        if any(type(stride) is int and stride == 0 for stride in value.stride()):
            self.draft.layouts_changed = True  # The cast of an expanded tensor is dense.
        cast = self.insert(before, TO_COPY, (node,), {"dtype": dtype}, value, serves, dtype)
        annotate(cast, REASON_KEY, reason)
        return cast

    def remember_cast(self, cast: fx.Node) -> None:
        source, dtype = cast.all_input_nodes[0], cast.meta["val"].dtype
        self._casts.setdefault((source, dtype), cast)
        if self.draft.has_mutation:
            for base in self._aliases.bases(source):
                self._casts_by_base.setdefault(base, []).append((source, dtype))

    def note_writes(self, node: fx.Node) -> None:
        """Forgets the casts that ``node`` makes stale, if it writes in place."""
        if not self.draft.has_mutation:
            return
        for tensor in written_by(node):
            for base in self._aliases.bases(tensor):
                for key in self._casts_by_base.pop(base, ()):
                    self._casts.pop(key, None)


def _own_value(like: Any, dtype: torch.dtype | None = None) -> Any:
    """Makes a separate recorded value.

    Other passes take two nodes that record one tensor for aliases.
    """
    if isinstance(like, list | tuple):
        return type(like)(map(_own_value, like))
    return recorded_like(like, dtype or like.dtype) if isinstance(like, torch.Tensor) else like


def _retyped(value: Any, dtype: torch.dtype | None) -> Any:
    is_other = isinstance(value, torch.Tensor) and dtype not in (None, value.dtype)
    return _own_value(value, dtype) if is_other else value

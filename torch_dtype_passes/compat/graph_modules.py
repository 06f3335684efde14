"""The private parts of a module, and of a GraphModule."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx, nn

from .trees import tree_leaves

_LONG = 64


def empty_graph_like(source: fx.Graph) -> fx.Graph:
    """Returns a graph that is called as ``source`` is, with nested or keyword arguments."""
    graph = fx.Graph()
    graph.set_codegen(copy.copy(source._codegen))
    return graph


def copy_modules(source: nn.Module, copy_graph: Callable[[fx.Graph], fx.Graph]) -> Any:
    """Copies a tree of modules with their hooks, and shares their tensors.

    A GraphModule's own copy drops unused weights, and puts constants into the state dict.
    """
    is_graph = isinstance(source, fx.GraphModule)
    clone: Any = (
        fx.GraphModule(nn.Module(), fx.Graph()) if is_graph else object.__new__(type(source))
    )
    for name, value in vars(source).items():
        vars(clone)[name] = copy.copy(value) if isinstance(value, dict | set | list) else value
    for name, child in source._modules.items():
        clone._modules[name] = None if child is None else copy_modules(child, copy_graph)
    if isinstance(source, fx.GraphModule):
        clone.graph = copy_graph(source.graph)
    return clone


def is_in_state_dict(root: nn.Module, path: str) -> bool:
    parent, _, name = path.rpartition(".")
    owner = root.get_submodule(parent)
    is_saved_buffer = name in owner._buffers and name not in owner._non_persistent_buffers_set
    return is_saved_buffer or name in owner._parameters


def replace_in_long_list(user: fx.Node, old: fx.Node, new: fx.Node) -> bool:
    """Replaces an operand of a ``stack`` of thousands in constant time.

    Returns False if ``user`` is no such call.

    FX rebuilds all of a node's arguments for each replacement, so replacing each takes quadratic
    time. This changes the one entry, and the two tables that say who reads whom.
    """
    items, *others = user.args or [None]
    if (
        not isinstance(items, list)
        or len(items) < _LONG
        or old in tree_leaves([others, user.kwargs])
    ):
        return False
    positions = _positions_in(items, user)
    for position in positions.pop(old):
        list.__setitem__(items, position, new)
        positions[new].append(position)
    del user._input_nodes[old], old.users[user]
    user._input_nodes[new] = new.users[user] = None
    return True


def _positions_in(items: list[Any], user: fx.Node) -> dict[Any, list[int]]:
    """Returns the positions of each operand in the list.

    They are cached on the node until FX gives it another list.
    """
    indexed, positions = vars(user).get("_positions", (None, None))
    if indexed is not items:
        positions = collections.defaultdict(list)
        for position, item in enumerate(items):
            positions[item].append(position)
        vars(user)["_positions"] = items, positions
    return positions


@contextlib.contextmanager
def abbreviating_long_calls(root: nn.Module) -> Iterator[None]:
    """Shortens the text of long calls.

    The exporter copies it to each ONNX node, and a ``stack`` becomes a node for each operand.
    """
    graphs = (module.graph for module in root.modules() if isinstance(module, fx.GraphModule))
    long = [node for graph in graphs for node in graph.nodes if len(node.all_input_nodes) >= _LONG]
    with contextlib.ExitStack() as stack:
        for node in long:
            text = f"{node.format_node():.1000}..."
            stack.enter_context(mock.patch.object(node, "format_node", lambda text=text: text))
        yield


def share_members(owner: torch.nn.Module, other: torch.nn.Module) -> None:
    """Shares the tables of weights and submodules.

    So a tracer that swaps a weight swaps it in both modules.
    """
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(other)[table] = vars(owner)[table]

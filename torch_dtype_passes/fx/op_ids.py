"""Identifies each op of a program by its module and its position there, as a saved plan does."""

import collections
import hashlib
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ..formats.keys import OP_ID_KEY
from ..formats.plan import OpId, parse_id
from ..rules.lattice import FLOATS
from .nodes import annotate, dtype_of, module_stack, op_of, subgraphs


def op_ids(root: torch.nn.Module) -> dict[fx.Node, OpId]:
    """Numbers the calls of the main graph first, and then those of its subgraphs."""
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    modules: list[Any] = [root]
    found = {}
    for module in modules:  # The list grows as subgraphs are found.
        for node in (node for node in module.graph.nodes if node.op == "call_function"):
            stack, name = module_stack(node), getattr(node.target, "overloadpacket", node.target)
            place = stack[-1][0] if stack else "", getattr(name, "__name__", node.op)
            counts[place] += 1
            found[node] = place[0], f"{place[1]}#{counts[place]}"
            modules += subgraphs(module, node)
    return found


def tag_ops(root: torch.nn.Module) -> str:
    """Notes each op's id on its node, from where it reaches the ONNX nodes that the op becomes.

    Returns a fingerprint of the program, which does not depend on the sizes of its inputs.
    """
    ids = op_ids(root)
    for node in ids:
        is_a_part = node.target is operator.getitem and node.args[0] in ids
        annotate(node, OP_ID_KEY, "/".join(ids[node.all_input_nodes[0] if is_a_part else node]))
    floats = [ids[n] for n in ids if op_of(n) and dtype_of(n) in FLOATS]
    return hashlib.sha256(repr(floats).encode()).hexdigest()[:16]


def tagged_id(notes: Mapping[str, str]) -> OpId | None:
    """Reads the id back from an FX node's custom metadata, or from an ONNX node's."""
    return parse_id(notes[OP_ID_KEY]) if OP_ID_KEY in notes else None

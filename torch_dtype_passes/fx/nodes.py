"""Reading FX nodes: values, dtypes, origins and cast labels."""

import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from ..compat.operators import OpOverload
from ..compat.trees import tree_leaves
from ..errors import DtypeError
from ..formats.keys import OP_KEY, REASON_KEY, Reason
from ..origin import Origin, source_line
from ..rules.lattice import HALVES
from ..rules.schemas import CASTS, aten, bind, written_arguments

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
STOCK_CAST = torch.ops.prims.convert_element_type.default  # What the stock promotion pass inserts.


def require_program(exported: object, function: str) -> None:
    if not isinstance(exported, ExportedProgram):
        raise TypeError(
            f"{function} takes a torch.export.ExportedProgram, not {type(exported).__name__}. "
            "Call torch.export.export(model, args) first."
        )


def input_specs(program: ExportedProgram) -> dict[fx.Node, InputSpec]:
    """Pairs each placeholder with its entry in the program's signature."""
    nodes = program.graph.find_nodes(op="placeholder")
    return dict(zip(nodes, program.graph_signature.input_specs, strict=True))


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    specs = input_specs(program)
    return [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]


def named_arguments(
    program: ExportedProgram, leaves: Iterable[Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Arranges one leaf for each user input as positional and keyword arguments, by name."""
    args, kwargs = program.call_spec.in_spec.unflatten(list(leaves))
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or ()
    if len(names) < len(args):
        names = [f"arg{position}" for position in range(len(args))]
    return dict(zip(names, args, strict=False)), kwargs


def reads_only_shape(node: fx.Node) -> bool:
    """Whether the op needs only the shape and the dtype of its first operand."""
    name = getattr(packet_of(node), "__name__", "")
    return name in ("copy", "fill", "zero", "sym_size") or bool(re.search("^new_|_like$", name))


def op_of(node: fx.Node) -> OpOverload | None:
    return node.target if isinstance(node.target, OpOverload) else None


def packet_of(node: Any) -> Any:
    """Returns ``aten.add`` for any of its overloads; None for a node that is no op."""
    return getattr(node.target, "overloadpacket", None)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Returns the arguments of an operator's node, by name."""
    assert isinstance(node.target, OpOverload)
    return bind(node.target, node.args, node.kwargs)


def value_of(argument: Any) -> Any:
    """Returns an argument with each node replaced by the value that export recorded for it."""
    if isinstance(argument, list | tuple):
        return [value_of(item) for item in argument]
    if not isinstance(argument, fx.Node):
        return argument
    if "val" not in argument.meta and argument.op != "get_attr":
        raise DtypeError.at(
            origin_of(argument),
            f'node {argument.name!r} has no meta["val"], so its dtype is unknown',
            "Export the program again, or make the pass that created the node set it",
        )
    return argument.meta.get("val")


def values_of(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value_of(argument) for name, argument in arguments.items()}


def dtype_of(argument: Any) -> torch.dtype | None:
    """Returns the dtype of a node that is a tensor; None for anything else."""
    value = argument.meta.get("val") if isinstance(argument, fx.Node) else None
    return value.dtype if isinstance(value, torch.Tensor) else None


def module_stack(node: fx.Node) -> list[tuple[str, Any]]:
    """Returns the path and class of each module that was running, outermost first."""
    return list((node.meta.get("nn_module_stack") or {}).values())


def origin_of(node: fx.Node) -> Origin:
    stack = module_stack(node)
    op = node.meta.get("custom", {}).get(OP_KEY) or str(node.target)
    return Origin(op, stack[-1][0] if stack else "", source_line(node.meta.get("stack_trace")))


def ancestor_ops(node: fx.Node) -> Iterator[str]:
    """Yields the ops that ``node`` was decomposed from, nearest first."""
    if served := node.meta.get("custom", {}).get(OP_KEY):
        yield served
    sources = node.meta.get("from_node")
    while sources:
        yield str(sources[0].target)
        sources = sources[0].from_node


def subgraphs(root: torch.nn.Module, node: fx.Node) -> list[fx.GraphModule]:
    """Returns the graphs that a higher-order op or a module call runs."""
    named = [n for n in node.all_input_nodes if n.op == "get_attr"]
    named += [node] if node.op == "call_module" else []
    found = (operator.attrgetter(str(n.target))(root) for n in named)
    return [module for module in found if isinstance(module, fx.GraphModule)]


def subgraph_operands(node: fx.Node) -> list[Any]:
    """Returns what a higher-order op passes to its subgraphs: the arguments that follow them."""
    leaves = tree_leaves(node.args)
    is_body = [getattr(leaf, "op", "") == "get_attr" and dtype_of(leaf) is None for leaf in leaves]
    return leaves[max((i + 1 for i, found in enumerate(is_body) if found), default=0) :]


def all_nodes(root: torch.nn.Module) -> Iterator[fx.Node]:
    for module in root.modules():
        if isinstance(graph := getattr(module, "graph", None), fx.Graph):
            yield from graph.nodes


def mutates(node: fx.Node) -> bool:
    op = op_of(node)
    # `torch.tensor(...)` is recorded with a `detach_`, which writes no data.
    return op is not None and op is not aten.detach_.default and bool(written_arguments(op))


def written_by(node: fx.Node) -> list[fx.Node]:
    """Returns the operands that the node may write to."""
    if (op := op_of(node)) is None:  # A subgraph may write to any of its inputs.
        has_subgraph = node.op == "call_module" or any(
            source.op == "get_attr" and dtype_of(source) is None for source in node.all_input_nodes
        )
        return node.all_input_nodes if has_subgraph else []
    if not mutates(node):
        return []
    arguments = arguments_of(node)
    written = tree_leaves([arguments.get(name) for name in written_arguments(op)])
    return [operand for operand in written if isinstance(operand, fx.Node)]


def is_cast(node: fx.Node) -> bool:
    """Whether the node is a conversion op that changes a dtype."""
    return node.target in CASTS and dtype_of(node.args[0]) != dtype_of(node)


def label_of(node: fx.Node) -> Reason | None:
    return node.meta.get("custom", {}).get(REASON_KEY)


def annotate(node: fx.Node, key: str, text: str) -> None:
    # Copies of a node share this dict, so it is replaced and never changed.
    node.meta["custom"] = {**node.meta.get("custom", {}), key: text}


_CAST_METHODS = frozenset(
    """to type type_as float double half bfloat16 long int short char byte bool cfloat
    cdouble tensor as_tensor asarray _to_copy convert_element_type""".split()
)
_AUTOCAST_METHODS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv", "einsum")


def reason_of(node: fx.Node) -> Reason:
    """Returns a cast's label, or for an unlabelled cast the reason that its history shows."""
    if label := label_of(node):
        return label
    if "torch_fn" not in node.meta:
        return "model"
    called = node.meta["torch_fn"][1].split(".")[1]
    if called in _CAST_METHODS:
        return "model"
    # Decomposing an autocast region forgets which call made each of its nodes.
    is_region = called == "wrap_with_autocast"
    callers = [str(user.target).partition(".")[2] for user in node.users] if is_region else [called]
    is_narrowing = dtype_of(node.args[0]) == torch.float32
    if is_narrowing and any(name.strip("_").startswith(_AUTOCAST_METHODS) for name in callers):
        return "autocast"
    return "model" if is_region else "lowering"


def is_stock_opmath(cast: fx.Node) -> bool:
    """Whether the stock promotion pass made this cast only to compute a half op in float32."""
    if cast.target is not STOCK_CAST or label_of(cast):
        return False
    source = cast.all_input_nodes[0]
    if dtype_of(cast) in HALVES:
        return any(map(is_stock_opmath, source.all_input_nodes))
    if dtype_of(source) not in HALVES or dtype_of(cast) != torch.float32:
        return False
    # A float32 partner would make it a promotion.
    partners = (operand for user in cast.users for operand in user.all_input_nodes)
    return all(p.target in (STOCK_CAST, aten.scalar_tensor.default) for p in partners)


def has_a_dynamic_length(layer: fx.Node) -> bool:
    """Whether an LSTM, a GRU or an RNN runs over a dynamic number of steps."""
    arguments = values_of(arguments_of(layer))
    return isinstance(arguments["input"].shape[int(arguments["batch_first"])], torch.SymInt)


def require_distinct_inputs(program: ExportedProgram) -> None:
    """Raises if the program was captured with one tensor as two inputs.

    ``torch.export`` takes those for one input.
    """
    inputs = user_inputs(program)
    by_tensor: dict[int, list[fx.Node]] = {}
    for node, leaf in zip(inputs, tree_leaves(program.example_inputs), strict=False):
        if torch.is_tensor(leaf):
            by_tensor.setdefault(id(leaf), []).append(node)
    for nodes in by_tensor.values():
        if len(nodes) > 1 and sum(bool(node.users) for node in nodes) == 1:
            raise DtypeError(
                f"The inputs {[node.name for node in nodes]} were one tensor when the program was "
                "captured, so it reads only one of them. Capture it with a clone for each, or "
                "give the module to torch_dtype_passes.export."
            )

"""Runs a functional draft on real tensors, one node at a time."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import OutputKind

from ..compat.operators import autocast_disabled
from ..compat.trees import tree_leaves
from .program_draft import ProgramDraft


class Execution:
    """Frees each value after its last use. Subclasses change how a node runs, in subgraphs too.

    Random ops draw the same numbers in every run.
    """

    def __init__(self, draft: ProgramDraft) -> None:
        self.draft = draft

    def outputs(self, inputs: Sequence[Any], *, grad: bool = False) -> list[Any]:
        """The outputs that the user sees, flattened. ``inputs`` includes the weights."""
        with torch.set_grad_enabled(grad), autocast_disabled(), own_random_numbers(inputs, seed=0):
            results = self._run(self.draft.root, *inputs)
        pairs = zip(results, self.draft.output_specs, strict=True)
        return [value for value, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]

    def take(self, node: fx.Node, value: Any) -> Any:
        return value

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        assert callable(node.target)
        return _CONTROL_FLOW.get(node.target, node.target)(*args, **kwargs)

    def _run(self, module: Any, *inputs: Any) -> Any:
        *nodes, output = module.graph.nodes
        readers = collections.Counter(s for n in (*nodes, output) for s in n.all_input_nodes)
        given, values = iter(inputs), dict[fx.Node, Any]()
        for node in nodes:
            if node.op == "placeholder":
                values[node] = self.take(node, next(given))
            elif node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                is_body = isinstance(found, fx.GraphModule)
                values[node] = functools.partial(self._run, found) if is_body else found
            else:
                operands: Any = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self.call(node, *operands)
            readers.subtract(node.all_input_nodes)
            for finished in (source for source in node.all_input_nodes if not readers[source]):
                del values[finished]
        return fx.node.map_arg(output.args[0], values.__getitem__)


def _cond(flag: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    return (if_true if flag else if_false)(*operands)


def _while_loop(goes_on: Any, body: Any, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    while goes_on(*carried, *fixed):
        carried = body(*carried, *fixed)
    return carried


# Under autograd torch's own would trace their bodies, and not run them.
_CONTROL_FLOW: dict[Any, Callable[..., Any]] = {
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.while_loop: _while_loop,
}


def gpus_of(values: Sequence[Any]) -> list[int]:
    return sorted({v.device.index for v in values if isinstance(v, torch.Tensor) and v.is_cuda})


@contextlib.contextmanager
def own_random_numbers(inputs: Sequence[Any], seed: int | None = None) -> Iterator[None]:
    """Leaves the user's random number generators as they were."""
    gpus = gpus_of(inputs)
    with torch.random.fork_rng(gpus):
        for generator in torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus):
            if seed is not None:
                generator.manual_seed(seed)
        yield


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]

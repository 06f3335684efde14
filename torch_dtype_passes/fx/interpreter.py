"""The one interpreter of FX graphs on real tensors."""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import OutputKind

from ..compat.operators import ASSERT_SCALAR, autocast_disabled
from ..compat.trees import tree_leaves
from ..errors import InputError
from .program_draft import ProgramDraft


class FxInterpreter:
    """Runs a graph one node at a time, and frees each value after its last use."""

    def run(self, module: Any, inputs: Iterable[Any]) -> Any:
        *nodes, output = module.graph.nodes
        readers = collections.Counter(s for n in (*nodes, output) for s in n.all_input_nodes)
        given, values = iter(inputs), dict[fx.Node, Any]()
        for node in nodes:
            if node.op == "placeholder":
                values[node] = self.take(node, next(given))
            elif node.op == "get_attr":
                values[node] = self.fetch(operator.attrgetter(node.target)(module))
            else:
                operands: Any = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self.call(node, *operands)
            readers.subtract(node.all_input_nodes)
            for finished in (n for n in (node, *node.all_input_nodes) if not readers[n]):
                del values[finished]
        return fx.node.map_arg(output.args[0], values.__getitem__)

    def take(self, node: fx.Node, value: Any) -> Any:
        """Returns the value of a placeholder."""
        return value

    def fetch(self, attribute: Any) -> Any:
        """Returns the value of an attribute.

        A subgraph becomes a function that this interpreter runs.
        """
        if isinstance(attribute, fx.GraphModule):
            return lambda *inputs: self.run(attribute, inputs)
        return attribute

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        assert callable(node.target)
        return _CONTROL_FLOW.get(node.target, node.target)(*args, **kwargs)


class Execution(FxInterpreter):
    """Runs a functional draft. Random ops draw the same numbers in every run."""

    def __init__(self, draft: ProgramDraft) -> None:
        self.draft = draft

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if node.target is ASSERT_SCALAR and not args[0]:
            raise InputError(
                f"A sample breaks what was assumed when the model was captured ({args[1]}). "
                "Leave that sample out, or capture with dynamic_shapes that allow it."
            )
        return super().call(node, args, kwargs)

    def outputs(self, inputs: Sequence[Any], *, grad: bool = False) -> list[Any]:
        """Returns the outputs that the user sees, flattened. ``inputs`` includes the weights."""
        with torch.set_grad_enabled(grad), autocast_disabled(), own_random_numbers(inputs, seed=0):
            results = self.run(self.draft.root, inputs)
        pairs = zip(results, self.draft.output_specs, strict=True)
        return [value for value, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]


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

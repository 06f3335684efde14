"""The graphs that ``torch.compile`` hands to a backend, which call torch's Python functions."""

import contextlib
from typing import Any

import torch
from torch import fx
from torch.fx import traceback

from .fakes import fake_like, fake_mode_of
from .lookup import private

ENTER_AUTOCAST = private("torch.amp.autocast_mode", "_enter_autocast")
EXIT_AUTOCAST = private("torch.amp.autocast_mode", "_exit_autocast")


def is_dynamo_graph(module: fx.GraphModule) -> bool:
    return any("example_value" in n.meta and "val" not in n.meta for n in module.graph.nodes)


def as_aten_graph(module: fx.GraphModule) -> fx.GraphModule:
    """Retraces a Dynamo graph to aten ops, with composite ones whole and autocast as it is now."""
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    inputs = [fake_like(x, x.dtype) if isinstance(x, torch.Tensor) else x for x in examples]
    make_fx = private("torch.fx.experimental.proxy_tensor", "make_fx")
    # The interpreter carries each node's module and source line over.
    with (
        fake_mode_of(examples),
        traceback.preserve_node_meta(),
        torch.set_grad_enabled(torch.is_grad_enabled()),
    ):
        return make_fx(lambda *args: _Retracer(module).run(*args), pre_dispatch=True)(*inputs)


class _Retracer(fx.Interpreter):
    """Applies autocast while it retraces.

    A plain tracer records the calls that enter and leave it, but does not make them.
    """

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as self._open_regions:
            return super().run(*args, **kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is ENTER_AUTOCAST:
            region = self._open_regions.enter_context(contextlib.ExitStack())
            region.enter_context(torch.autocast(*args))
            return region
        if target is EXIT_AUTOCAST:
            return args[0].close()
        return super().call_function(target, args, kwargs)

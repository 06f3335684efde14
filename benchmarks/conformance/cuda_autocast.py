"""CUDA's autocast without a GPU.

It runs on fake tensors. A trace below it holds every cast that it makes, and replays on the CPU.
"""

from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten


def available():
    """A context in which `torch.autocast` does not turn itself off for want of a GPU."""
    return mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)


def fakes(args):
    with FakeTensorMode():
        return tuple(torch.empty(a.shape, dtype=a.dtype, device="cuda") for a in args)


def on_the_cpu(module):
    """The same graph, as a function of real tensors."""

    def moved(argument):
        return torch.device("cpu") if isinstance(argument, torch.device) else argument

    for node in module.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
        if node.target in (aten._softmax.default, aten._log_softmax.default) and node.args[2]:
            softmax = node.target  # Only CUDA's kernel takes `half_to_float`.
            node.target = lambda x, dim, _, softmax=softmax: softmax(x.float(), dim, False)
    return torch.fx.Interpreter(module).run


def traced(function, args):
    """``function`` as it would run on a GPU, as a function of CPU tensors."""
    inputs = fakes(args)
    with available(), inputs[0].fake_mode:
        trace = make_fx(lambda *tensors: function(*tensors))(*inputs)
    records = [node.meta["val"] for node in trace.graph.output_node().args[0]]
    run = on_the_cpu(trace)

    def as_on_cuda(*tensors):
        """CUDA's batch norm returns its statistics in float32, and in inference too."""
        pairs = list(zip(run(*tensors), records, strict=True))
        if any(record.numel() and not result.numel() for result, record in pairs):
            raise NotImplementedError("The CPU has no values for what CUDA returns.")
        return [result.to(record.dtype) for result, record in pairs]

    return as_on_cuda

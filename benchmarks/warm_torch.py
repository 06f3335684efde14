"""Makes thousands of tiny exports affordable, for the tests and the sweep. Never for a timing."""

import copy
import functools

import torch
from torch._export import utils
from torch.onnx._internal.exporter._registration import ONNXRegistry


def cache_export_setup():
    """Each export rebuilds the same translation registry, and lists the same ops 54 times."""

    stock_registry = functools.cache(lambda opset, _ops: build_registry(opset))
    build_registry = ONNXRegistry.from_torchlib

    def from_torchlib(opset_version=18):
        # It holds only the ops that exist, and an export adds its own translations to it.
        ops = len(torch._C._dispatch_get_all_op_names())
        registry = copy.copy(stock_registry(opset_version, ops))
        registry.functions = {op: list(found) for op, found in registry.functions.items()}
        return registry

    ONNXRegistry.from_torchlib = staticmethod(from_torchlib)
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)

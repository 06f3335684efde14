"""Makes thousands of tiny exports affordable, for the tests and the sweep. Never for a timing."""

import copy
import functools

import torch
from torch._export import utils
from torch.onnx._internal.exporter._registration import ONNXRegistry


def cache_export_setup():
    """Each export rebuilds two tables that change only when an op is defined."""

    def op_count():
        return len(torch._C._dispatch_get_all_op_names())

    def cached(function):
        remembered = functools.cache(lambda _, *args: function(*args))
        return lambda *args: remembered(op_count(), *args)

    stock_registry = cached(ONNXRegistry.from_torchlib)

    def from_torchlib(opset_version=18):
        registry = copy.copy(stock_registry(opset_version))  # An export adds its own translations.
        registry.functions = {op: list(found) for op, found in registry.functions.items()}
        return registry

    ONNXRegistry.from_torchlib = staticmethod(from_torchlib)
    utils._materialize_cpp_cia_ops = cached(utils._materialize_cpp_cia_ops)

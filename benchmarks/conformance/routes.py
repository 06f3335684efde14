"""Compares the two routes through `export`: with the retrace, and without it."""

import collections
from unittest import mock

import torch

import torch_dtype_passes as tdp
from torch_dtype_passes.compat.single_calls import NeedsWholeProgram
from torch_dtype_passes.exporter.translation import decompose
from torch_dtype_passes.runtime.strict_runner import StrictRunner


def retraced(exported, **options):
    with mock.patch.object(decompose, "without_retrace", side_effect=NeedsWholeProgram):
        return tdp.export(exported, **options)


def direct(exported, **options):
    """None if it needed the retrace."""
    retrace = decompose.onnx_exporter.retrace
    with mock.patch.object(decompose.onnx_exporter, "retrace", side_effect=retrace) as spy:
        program = tdp.export(exported, **options)
    return None if spy.called else program


def _facts(program):
    graph = program.model.graph
    interface = [(v.name, v.dtype, str(v.shape)) for v in (*graph.inputs, *graph.outputs)]
    return interface, collections.Counter(cast.reason for cast in tdp.explain(program))


def difference(program, expected, calls):
    """How the direct route's graph is worse than the retraced one's, or None."""
    if _facts(program) != _facts(expected):
        return f"{_facts(program)} against {_facts(expected)}"
    nodes, limit = (len(list(p.model.graph.all_nodes())) for p in (program, expected))
    if nodes > limit:
        return f"{nodes} nodes against {limit}"
    runners = [StrictRunner(p.model) for p in (program, expected)]
    for args in calls:
        try:
            torch.testing.assert_close(
                *(run(*args) for run in runners), rtol=0, atol=0, equal_nan=True
            )
        except AssertionError as error:
            return str(error)
    return None

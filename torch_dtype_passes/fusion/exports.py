"""Fuses the graph that a program was exported to."""

from typing import Any

import onnx_ir as ir
from torch.export import ExportedProgram

from ..comparison.program.cases import Case
from ..compat.tracing_lock import graph_work
from ..errors import InputError
from ..exporter.call_record import CallRecord
from ..exporter.pipeline import target_passes
from ..onnx.files.weights import require_weights
from ..onnx.graph.nodes import opset_of
from ..onnx.passes.check_validity import CheckValidity
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..onnx.pipeline import run_pipeline
from ..runtime.feeds import checked_feeds, fed_inputs
from ..samples.calls import read_sample
from ..targets.target import Target, backend_for
from .fuse import fused


def fused_export(model: ir.Model, program: ExportedProgram, call: Any, target: Target) -> ir.Model:
    """``call`` has the arguments on which a fusion is checked. By default, the program's own do."""
    if (call := call or program.example_inputs) is None:
        raise InputError("fuse=True checks each fusion on example inputs. Give them as args.")
    require_weights(model)
    inputs, record = fed_inputs(model), CallRecord.of_model(model)
    case = Case(
        0, "the example", program, program, read_sample(program, call, "the example"), record
    )
    result = fused(model, checked_feeds(inputs, case.feeds(inputs, None)), target)
    backend = backend_for(target, opset_of(result))
    with graph_work():
        run_pipeline([SettleDtypes(), *target_passes(backend), CheckValidity()], result)
    return result

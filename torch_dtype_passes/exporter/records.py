"""Storing and reading what a program hands on to its graph: its lowering and its example sizes."""

import dataclasses

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from ..compat.symbols import example_size
from ..formats.keys import LOWERING_KEY
from ..formats.lowering_record import LoweringRecord
from ..fx.nodes import SYMBOLIC, annotate, is_cast, user_inputs
from ..onnx.graph.contractions import share_of_work_in_half
from ..onnx.graph.metadata import store_example_sizes


def store_lowering_record(record: LoweringRecord, program: ExportedProgram | ir.Model) -> None:
    if isinstance(program, ir.Model):
        program.metadata_props[LOWERING_KEY] = record.to_json()
        return
    # A .pt2 file keeps the notes of ops only. Two hold it, in case a pass removes one.
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    ops = [node for node in calls if not is_cast(node)] or calls
    for node in (*ops[:1], *ops[-1:]):
        annotate(node, LOWERING_KEY, record.to_json())


def lowering_record_of(*programs: ir.Model | ExportedProgram | None) -> LoweringRecord | None:
    """Returns the record of the first program or model that has one."""
    for program in programs:
        if isinstance(program, ExportedProgram):
            notes = [node.meta.get("custom", {}) for node in program.graph.nodes]
        else:
            notes = [] if program is None else [program.metadata_props]
        if text := next((note[LOWERING_KEY] for note in notes if LOWERING_KEY in note), None):
            return LoweringRecord.from_json(text)
    return None


def with_share_of(model: ir.Model, record: LoweringRecord) -> LoweringRecord:
    """Updates the share of work in half, since a target may widen some of the model's products."""
    share = share_of_work_in_half(model)
    return record if share is None else dataclasses.replace(record, matmul_share=share)


def record_example_sizes(model: ir.Model, exported: ExportedProgram) -> None:
    """Stores what each dynamic size was at the example inputs, so that bytes can be counted."""
    values = [node.meta["val"] for node in user_inputs(exported)]
    tensors = [value for value in values if isinstance(value, (torch.Tensor, *SYMBOLIC))]
    pairs = (
        (dim, example_size(size))
        for value, tensor in zip(model.graph.inputs, tensors, strict=False)
        for dim, size in zip(value.shape or (), getattr(tensor, "shape", ()), strict=False)
    )
    store_example_sizes(model, pairs)

"""Writing an ONNX program to a file or a stream."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from torch.onnx import ONNXProgram

from ...atomic import data_paths, is_stream, staged
from ...formats.keys import ELEMENTS_KEY
from ..graph.contrib import is_in_onnx
from ..graph.nodes import is_op, opset_of
from .maps import hides_maps, restore_maps
from .weights import external_tensors, load_all_weights, load_constants, load_weights_from


class AtomicProgram(ONNXProgram):
    """An ONNXProgram whose `save` leaves the old files as they were if it fails.

    Attributes:
        stores_shapes: Whether the file has the types and shapes that ONNX can infer. They can
            outweigh what half saves in a small model.
    """

    stores_shapes = True

    @property
    def model_proto(self) -> onnx.ModelProto:
        return restore_maps(ir.to_proto(self.as_stored()))

    def as_stored(self) -> ir.Model:
        return self.model if self.stores_shapes else _without_shapes(self.model.clone())

    def save(
        self,
        destination: Any,
        *,
        include_initializers: bool = True,
        keep_initializers_as_inputs: bool = False,
        external_data: bool | None = None,
    ) -> None:
        is_file = isinstance(destination, str | os.PathLike) and not is_stream(destination)
        if is_file:
            load_weights_from(self.model, [Path(destination), *data_paths(destination)])
        model = self.model.clone() if self.stores_shapes else self.as_stored()
        graph = model.graph
        if keep_initializers_as_inputs:
            graph.inputs.extend([v for v in graph.initializers.values() if not v.is_graph_input()])
        if not include_initializers:
            graph.initializers.clear()
        if not is_file:
            load_all_weights(model)
            onnx.save(restore_maps(ir.to_proto(model)), destination)
            return
        # Otherwise the new file would point at its source's data, by a path that leads nowhere.
        load_constants(model)
        external_data = external_data or bool(external_tensors(model))
        with staged(destination) as path:
            ONNXProgram(model, None).save(path, external_data=external_data)
            _require_whole_data(path, destination)
            if hides_maps(model):
                proto = onnx.load(path, format="protobuf", load_external_data=False)
                path.write_bytes(restore_maps(proto).SerializeToString())


def has_stored_shapes(model: ir.Model) -> bool:
    return any(value.shape is not None for value in _inferable(model))


def _without_shapes(model: ir.Model) -> ir.Model:
    weights = (value for graph in model.graphs() for value in graph.initializers.values())
    inner = (v for v in weights if not (v.is_graph_input() or v.is_graph_output()))
    for value in (*_inferable(model), *inner):
        value.type = value.shape = None
    return model


def _inferable(model: ir.Model) -> Iterator[ir.Value]:
    """A cast keeps its shape, unless a note tells `explain` the bytes that it moves."""
    for node in model.graph.all_nodes():
        needs_shape = is_op(node, "Cast") and ELEMENTS_KEY not in node.metadata_props
        if is_in_onnx(node.domain, node.op_type, opset_of(model)) and not needs_shape:
            yield from (value for value in node.outputs if not value.is_graph_output())


def _require_whole_data(path: Path, destination: Any) -> None:
    """Raises if the data file is too short.

    numpy reports no error if a disk fills up while it flushes the end of an array.
    """
    if (data := Path(f"{path}.data")).exists():
        tensors = external_tensors(ir.load(path))
        if any((tensor.offset or 0) + tensor.nbytes > data.stat().st_size for tensor in tensors):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), os.fspath(destination))

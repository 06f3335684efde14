"""Writing an ONNX program to a file or a stream."""

import errno
import os
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from torch.onnx import ONNXProgram

from ...atomic import data_paths, is_stream, staged
from .weights import external_tensors, load_all_weights, load_weights_from


class AtomicProgram(ONNXProgram):
    """An ONNXProgram whose `save` leaves the old files as they were if it fails."""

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
        model = self.model.clone()
        graph = model.graph
        if keep_initializers_as_inputs:
            graph.inputs.extend([v for v in graph.initializers.values() if not v.is_graph_input()])
        if not include_initializers:
            graph.initializers.clear()
        if not is_file:
            load_all_weights(model)
            onnx.save(ir.to_proto(model), destination)
            return
        with staged(destination) as path:
            ONNXProgram(model, None).save(path, external_data=external_data)
            _require_whole_data(path, destination)


def _require_whole_data(path: Path, destination: Any) -> None:
    """Raises if the data file is too short.

    numpy reports no error if a disk fills up while it flushes the end of an array.
    """
    if (data := Path(f"{path}.data")).exists():
        tensors = external_tensors(ir.load(path))
        if any((tensor.offset or 0) + tensor.nbytes > data.stat().st_size for tensor in tensors):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), os.fspath(destination))

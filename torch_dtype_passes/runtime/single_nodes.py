"""An onnxruntime session for each distinct node of a graph."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ..onnx.graph.nodes import DataType, bodies, opset_of, values_read
from ..onnx.passes.legalize import Legalize
from ..onnx.passes.make_names_unique import MakeNamesUnique
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..targets.onnxruntime_cpu.backend import OnnxruntimeCpu
from ..targets.onnxruntime_cpu.session import (
    new_session,
    require_onnxruntime,
    tensor_from_ort,
    tensor_to_ort,
    to_ort,
)
from .errors import explained
from .python_nodes import run_in_python, runs_in_python

Run = Callable[[list[Any]], list[Any]]


class SingleNodes:
    """Runs one node at a time.

    Values are arrays, or lists for sequences, and stay OrtValues if numpy lacks their dtype.
    """

    def __init__(self, model: ir.Model) -> None:
        require_onnxruntime("Running an ONNX graph")
        self._opset = opset_of(model)
        self._imports = [onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()]
        self._by_form: dict[bytes, Any] = {}
        self._of_node: dict[ir.Node, tuple[Any, list[str]]] = {}

    def run(self, node: ir.Node, operands: list[Any], *, in_parallel: bool) -> list[Any]:
        """Runs the node. For one with subgraphs, the operands are all the values that it reads."""
        if runs_in_python(node):
            tensors = (tensor_from_ort(_as_ort(x)) for x in operands if x is not None)
            return [_as_array(tensor_to_ort(tensor)) for tensor in run_in_python(node, tensors)]
        try:
            if node not in self._of_node:
                self._of_node[node] = self._open(node, operands, in_parallel)
            session, names = self._of_node[node]
            feeds = {name: x for name, x in zip(names, operands, strict=True) if name}
            if all(map(_is_in_numpy, (*filter(None, node.inputs), *node.outputs))):
                results = iter(session.run(None, feeds))
            else:
                given = {name: _as_ort(x) for name, x in feeds.items()}
                results = map(_as_array, session.run_with_ort_values(None, given))
        except Exception as error:  # onnxruntime's errors share no other base class.
            raise explained(error, node) from error
        return [next(results) if value.name else None for value in node.outputs]

    def _open(self, node: ir.Node, operands: list[Any], in_parallel: bool) -> tuple[Any, list[str]]:
        proto, names = self._alone(node, operands)
        if (form := proto.SerializeToString()) not in self._by_form:
            try:
                self._by_form[form] = new_session(form, threads=0 if in_parallel else 1)
            except Exception:  # The provider lacks a dtype, or needs the ranks.
                proto, _ = self._alone(node, operands, has_ranks=True)
                return new_session(self._legalized(proto), threads=1), names
        return self._by_form[form], names

    def _alone(
        self, node: ir.Node, operands: list[Any], has_ranks: bool = False
    ) -> tuple[onnx.ModelProto, list[str]]:
        """Returns a model of the node, and the name under which each operand is fed, if it is."""
        model = onnx.ModelProto(ir_version=10, opset_import=self._imports)
        graph, read = model.graph, list(values_read(node) if bodies(node) else node.inputs)
        graph.name, names = "alone", [str(value.name) if value else "" for value in read]
        copy = graph.node.add()
        ir.serde.serialize_node_into(copy, node)
        if not bodies(node):  # Then alike nodes make the same bytes.
            names = copy.input[:] = [name and f"x{i}" for i, name in enumerate(names)]
            copy.output[:] = [value.name and f"y{i}" for i, value in enumerate(node.outputs)]
        for field in ("name", "doc_string", "metadata_props"):
            copy.ClearField(field)
        for name in filter(None, copy.output):
            graph.output.add(name=name)
        for position, value, array in zip(itertools.count(), read, operands):
            if value is None or names[position] in names[:position]:
                names[position] = ""
            elif isinstance(array, np.ndarray) and value.dtype and _is_packed(value.dtype):
                graph.initializer.append(onnx.numpy_helper.from_array(array, names[position]))
                names[position] = ""
            else:
                kind = value.type or ir.TensorType(DataType.from_numpy(array.dtype))
                shape = (
                    ir.Shape([None] * array.ndim) if has_ranks and hasattr(array, "ndim") else None
                )
                given = ir.Value(name=names[position], type=kind, shape=shape)
                ir.serde.serialize_value_into(graph.input.add(), given)
        return model, names

    def _legalized(self, proto: onnx.ModelProto) -> bytes:
        model, backend = ir.from_proto(proto), OnnxruntimeCpu(self._opset)
        SettleDtypes()(model)
        Legalize(backend, advise=False, as_is=set(model.graph))(model)
        MakeNamesUnique()(model)
        return ir.to_proto(model).SerializeToString()


def _is_packed(dtype: DataType) -> bool:
    return dtype != DataType.STRING and dtype.bitwidth < 8


def _is_in_numpy(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.numpy().isbuiltin == 1


def _as_ort(value: Any) -> Any:
    is_array = isinstance(value, np.ndarray)
    return to_ort(value, DataType.from_numpy(value.dtype)) if is_array else value


def _as_array(value: Any) -> Any:
    is_plain = DataType(value.element_type()).numpy().isbuiltin == 1
    return np.array(value.numpy()) if is_plain else value

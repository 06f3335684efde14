"""Lowers a graph of a few nodes, and measures its error on a real backend."""

import onnx
import torch
from helpers import on_onnxruntime, parse_graph, relative_error

import torch_dtype_passes as tdp


def first_output(process, program, **feeds):
    process.open(program.model_proto.SerializeToString())
    return process.run(feeds)[0]


def lowered_on(process, nodes, x, tolerance, target=None, weights_only=False, **weights):
    """The record of the lowering, and its real error."""
    head = f"g (float{list(x.shape)} x) => (float[{','.join('?' * x.ndim)}] y)"
    model = parse_graph(f"{head} {{ {nodes} }}", **weights)
    if "com.microsoft" in nodes:
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    options = {"target": target or process.target, "weights_only": weights_only}
    program = tdp.lower_precision(model, torch.float16, [{"x": x}], tolerance, **options)
    error = relative_error(first_output(process, program, x=x), on_onnxruntime(model, x=x)[0])
    return tdp.explain(program).lowering, error

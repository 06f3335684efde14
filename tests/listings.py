"""Small graphs as text: a line for each node, with its dtype and its cast reason."""

import onnx
import onnx_ir as ir
import torch
from helpers import KEY, exported
from torch import fx

from torch_dtype_passes.fx.program_draft import ProgramDraft
from torch_dtype_passes.onnx.graph.nodes import constant_of, onnx_dtype_name


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def draft_of(model, *args, **options):
    return ProgramDraft(exported(model, *args, **options))


def fx_listing(graph):
    """Inputs are a, b, c..., and results are numbered. Assertions are left out."""
    graph.lint()
    names = dict(zip(graph.find_nodes(op="placeholder"), "abcdefgh", strict=False))
    inputs, listing = len(names), []

    def show(argument):
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(show, argument))}]"
        text = names[argument] if isinstance(argument, fx.Node) else str(argument)
        return text.removeprefix("torch.")

    for node in graph.nodes:
        if node.op == "output":
            listing.append(f"return {show(node.args[0])[1:-1]}")
        elif node.op != "placeholder" and "assert" not in str(node.target):
            names[node] = f"%{len(names) - inputs}"
            value, reason = node.meta.get("val"), node.meta.get("custom", {}).get(KEY)
            dtype = f" {show(value.dtype)}" if torch.is_tensor(value) else ""
            op = getattr(node.target, "__name__", node.target).partition(".")[0]
            call = f"{op}({show(node.args)[1:-1]})"
            if op in ("to", "_to_copy"):
                call = f"cast({show(node.args[0])})"
            listing.append(f"{names[node]}{dtype} = {call}" + f"  # {reason}" * bool(reason))
    return listing


def parse(text, opset=20):
    """A model from ONNX's text form, with the dtypes and shapes that ONNX can infer."""
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>{text}'
    )
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto))


def onnx_listing(graph):
    """Inputs and weights keep their names, results are numbered, and numbers stand in place."""
    names, listing = {}, []

    def show(value):
        tensor = None if value is None else constant_of(value)
        if tensor is not None and tensor.size == 1:
            return f"{tensor.numpy().item():.10g}"
        return names.get(value) or getattr(value, "name", "_")

    for node in graph:
        if node.op_type != "Constant" or constant_of(node.outputs[0]).size > 1:
            operands = ", ".join(map(show, node.inputs))
            names.update({value: f"%{len(names) + i}" for i, value in enumerate(node.outputs)})
            reason = node.metadata_props.get(KEY)
            result = f"{names[node.outputs[0]]} {onnx_dtype_name(node.outputs[0].dtype)}"
            listing.append(
                f"{result} = {node.op_type}({operands})" + f"  # {reason}" * bool(reason)
            )
    return [*listing, f"return {', '.join(map(show, graph.outputs))}"]


def check_pass(onnx_pass, model, expected):
    """It gives ``expected`` in a valid model, says if it changed anything, and is idempotent."""
    onnx_listing(model.graph)  # Reading a constant names its tensor.
    before = ir.to_proto(model)
    modified = onnx_pass(model).modified
    assert onnx_listing(model.graph) == lines(expected)
    assert modified == (ir.to_proto(model) != before)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert not onnx_pass(model).modified

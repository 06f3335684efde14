"""Building small programs, and holding the final ONNX to eager's answer."""

import contextlib
import io
import os
import re
import runpy
import subprocess
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import torch
from torch.utils import _pytree as pytree

import torch_dtype_passes as tdp
from torch_dtype_passes import cli
from torch_dtype_passes.runtime.strict_runner import StrictRunner

aten = torch.ops.aten
KEY = "pkg.torch_dtype_passes.cast_reason"
REASONS = {"model", "autocast", "promotion", "opmath", "safety", "target", "precision", "lowering"}
OLDEST_TORCH = torch.__version__ < "2.10"
CPU, WEBGPU = "onnxruntime-cpu", "onnxruntime-webgpu"
DYNAMIC = torch.export.Dim.DYNAMIC
HALVES = [torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64]
# A few roundings, relative to the value and to the typical value of its tensor.
TOLERANCES = {
    torch.float16: 4e-3,
    torch.bfloat16: 3.2e-2,
    torch.float32: 1e-5,
    torch.float64: 1e-12,
}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args):
        return self.function(*args)


def as_module(model):
    return model.eval() if isinstance(model, torch.nn.Module) else Function(model)


def module_of(forward, **members):
    """A plain tensor among the members becomes a buffer."""
    module = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        is_buffer = type(member) is torch.Tensor
        (module.register_buffer if is_buffer else module.__setattr__)(name, member)
    return module.eval()


def inside(function):
    """A model that calls ``function`` in its submodule ``1``."""
    parts = Function(torch.neg), Function(lambda x: function(-x)), Function(torch.neg)
    return torch.nn.Sequential(*parts).eval()


def first_axis_dynamic(args):
    """``dynamic_shapes`` for a `Function`."""
    return (tuple({0: DYNAMIC} for _ in args),)


def exported(model, *args, **options):
    return torch.export.export(as_module(model), args, **options)


def parse_graph(text, opset=20, ir_version=10, **weights):
    """From ONNX's text form. Keyword arrays become initializers."""
    imports = f'"": {opset}' + ', "com.microsoft": 1' * ("com.microsoft" in text)
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def on_onnxruntime(model, **feeds):
    """The outputs of a default session, for a path, a proto or an ONNXProgram."""
    model = getattr(model, "model_proto", model)
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(given).run(None, feeds)


def shell(*arguments):
    """The command line, in this process, which saves the seconds that importing torch takes."""
    with (
        mock.patch.object(cli, "_silence_torch"),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        code = cli.main(list(map(str, arguments)))
    return subprocess.CompletedProcess(arguments, code, out.getvalue(), errors.getvalue())


def relative_error(got, want):
    got, want = (torch.as_tensor(x).detach().double() for x in (got, want))
    return ((got - want).norm() / want.norm()).item()


def verdict_of(function, *args, exported_as=None, **options):
    """Of the function's own graph, or of another function's."""
    model = as_module(function)
    program = tdp.export(Function(exported_as) if exported_as else model, args)
    return tdp.verify(model, program, args, **options)


def half(*values):
    return torch.tensor(values, dtype=torch.float16)


def randn(*shape, dtype=torch.float16, scale=1):
    return (torch.randn(shape, dtype=torch.float64) * scale).to(dtype)


def normal(*shape, seed=0):
    """A float32 array that depends on its arguments alone."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "f")


def ints(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def copies(args):
    return pytree.tree_map_only(torch.Tensor, torch.clone, args)


def assert_same(got, want):
    got, want = ([t for t in pytree.tree_leaves(v) if torch.is_tensor(t)] for v in (got, want))
    assert len(got) == len(want)
    for ours, eager in zip(got, want, strict=True):
        if eager.is_complex() and not ours.is_complex():
            eager = torch.view_as_real(eager)
        tolerance = TOLERANCES.get(eager.dtype.to_real(), 0)
        atol = 0
        if tolerance and eager.isfinite().any():
            atol = tolerance * eager[eager.isfinite()].abs().double().median().item()
        torch.testing.assert_close(ours, eager, rtol=tolerance, atol=atol, equal_nan=True)


def casts(program):
    """The reason of each cast in an ONNX program."""
    nodes = program.model.graph.all_nodes()
    return [n.metadata_props.get(KEY) for n in nodes if n.op_type in ("Cast", "CastLike")]


def op_types(program):
    return [node.op_type for node in program.model.graph.all_nodes()]


def operand_dtypes(program, op_type):
    nodes = program.model.graph.all_nodes()
    return {node.inputs[0].dtype.name for node in nodes if node.op_type == op_type}


def assert_right(program, want, args, *, plain=True):
    """Valid, labelled, and eager's answer, both on onnxruntime and with true half rounding."""
    onnx.checker.check_model(program.model_proto, full_check=True)
    assert set(casts(program)) <= REASONS
    if plain:
        assert_same(program(*copies(args)), want)
    assert_same(StrictRunner(program.model)(*copies(args)), want)


def check_export(model, *args, **options):
    module = as_module(model)
    program = tdp.export(module, copies(args), **{"target": CPU, **options})
    assert_right(program, module(*copies(args)), args, plain=options.get("target", CPU) == CPU)
    return program


def check_calls(model, *calls, target=CPU, **options):
    """Exports at the first call, and runs them all. Axes that differ between them are dynamic."""
    module, calls = as_module(model), [c if isinstance(c, tuple) else (c,) for c in calls]
    shapes = torch.export.ShapesCollection()
    for first, *others in zip(*calls, strict=True):
        differing = {d for d in range(first.ndim) for x in others if x.size(d) != first.size(d)}
        shapes[first] = dict.fromkeys(differing, torch.export.Dim.AUTO)
    program = tdp.export(module, calls[0], dynamic_shapes=shapes, target=target, **options)
    for args in calls:
        assert_right(program, module(*copies(args)), args, plain=target == CPU)
    return program


def check_drop_in(model, *args, opmath=False, **options):
    module = as_module(model)
    promoted = tdp.promote_types(exported(module, *copies(args), **options), opmath)
    want = module(*copies(args))
    assert_same(promoted.module()(*copies(args)), want)
    program = tdp.legalize(torch.onnx.export(promoted, verbose=False), CPU)
    assert_right(program, want, args)
    return program


def run_examples(markdown, folder):
    """Runs a page's Python blocks in order, inside ``folder``, and returns their globals."""
    script, previous = folder / "examples.py", os.getcwd()
    blocks = re.findall(r"^```python\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)
    script.write_text("\n".join(blocks), encoding="utf-8")
    os.chdir(folder)
    try:
        return runpy.run_path(str(script))
    finally:
        os.chdir(previous)


def fx_casts(program):
    return [(cast.reason, cast.from_dtype, cast.to_dtype) for cast in tdp.explain(program)]


class Attention(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.project = torch.nn.Linear(8, 8)
        self.gain = gain

    def forward(self, x):
        q = (self.project(x) * self.gain).unsqueeze(1)
        return torch.nn.functional.scaled_dot_product_attention(q, q, x.unsqueeze(1)).squeeze(1)


class Overflowing(torch.nn.Module):
    """The scores of its second attention overflow float16."""

    def __init__(self, name="loud"):
        super().__init__()
        self.blocks = torch.nn.ModuleDict({"calm": Attention(1), name: Attention(900)})
        self.head = torch.nn.Linear(8, 4)
        self.eval()

    def forward(self, x):
        for block in self.blocks.values():
            x = x + block(x)
        return self.head(x)

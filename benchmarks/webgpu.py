"""python -m benchmarks.webgpu, inside `. .vulkan/env`: our word beside WebGPU's real shaders."""

import argparse
import contextlib
import functools
import statistics
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.real.process import BackendError, BackendProcess
from torch_dtype_passes.runtime.strict_runner import StrictRunner
from torch_dtype_passes.targets.target import backend_for

from . import models, precision
from .measures import median_seconds, quiet, relative_error, show, stock_export, timed

WEBGPU = "onnxruntime-webgpu"
PEERS = "model.half()", "onnxconverter-common"
# One product, in three ways. The second and the third keep the weight in half too.
WAYS = {
    "in half": "y = MatMul(x, w)",
    "in float32": "a = Cast<to=1>(x) b = Cast<to=1>(w) c = MatMul(a, b) y = Cast<to=10>(c)",
    "split in 16": """r = Reshape(x, rows) a = Transpose<perm=[1, 0, 2]>(r) b = Reshape(w, columns)
        p = MatMul(a, b) q = Cast<to=1>(p) c = ReduceSum<keepdims=0>(q, first)
        y = Cast<to=10>(c)""",
}


def on_shaders(process, proto, args):
    """The first output."""
    graph = ir.from_proto(proto)
    feeds = zip(graph.graph.inputs, precision.as_taken(graph, args), strict=True)
    process.open(proto.SerializeToString())
    return torch.from_numpy(process.run({value.name: x.numpy() for value, x in feeds})[0])


def simulation_of(model, target=WEBGPU):
    return StrictRunner(model, backend_for(tdp.Target(target), model.opset_imports[""]))


def both_errors(process, program, args, want):
    given = precision.as_taken(program.model, args)
    simulation = simulation_of(program.model)
    draws = [relative_error(simulation(*given, draw=draw)[0], want) for draw in range(3)]
    simulated = statistics.mean(draws)
    real = relative_error(on_shaders(process, program.model_proto, args), want)
    return simulated, real, f"{simulated / real:.2f}"


def peers(process, model, args, want):
    """The errors of `model.half()` through the stock exporter, and of onnxconverter-common."""
    with tempfile.TemporaryDirectory() as folder:
        stock_export(model, args, path := Path(folder, "model.onnx"), external_data=False)
        for convert in (precision.model_half, precision.onnxconverter_common):
            error = "fails"
            with contextlib.suppress(BackendError):
                proto, _ = convert(model, args, None, path)
                error = relative_error(on_shaders(process, proto, args), want)
            yield error


def architectures(process, names):
    columns = "simulated", "real", "ratio", *PEERS
    rows = []
    for name in (name for name in (*models.PRETRAINED, *models.TINY) if name in names):
        (model, args, _), (half, halves, _) = (models.build(name, m) for m in ("fp32", "fp16"))
        want, program = model(*args), tdp.export(half, halves, target=WEBGPU)
        rows.append(
            (name, *both_errors(process, program, args, want), *peers(process, model, args, want))
        )
    show(("in float16", *columns), rows)


def lowered(process, names):
    columns = "tolerance", "simulated", "real", "ratio", "unseen", "weights in half"
    columns += "matmul in half", "seconds", *PEERS
    rows = []
    for name in (name for name in precision.TOLERANCES if name in names):
        (model, args, unseen), tolerance = precision.build(name), precision.TOLERANCES[name]
        options = {"target": WEBGPU, "progress": False}
        result, seconds = timed(
            tdp.lower_precision, model, torch.float16, [args], tolerance, **options
        )
        program, want = tdp.export(result), precision.first_output(model, args)
        record, errors = tdp.explain(program).lowering, both_errors(process, program, args, want)
        new = on_shaders(process, program.model_proto, unseen)
        errors += (relative_error(new, precision.first_output(model, unseen)),)
        shares = (f"{share:.1%}" for share in (record.weight_share, record.matmul_share))
        rows.append(
            (
                name,
                tolerance,
                *errors,
                *shares,
                f"{seconds:.0f}",
                *peers(process, model, args, want),
            )
        )
    show(("lowered", *columns), rows)


def first_run(model, args, target):
    return simulation_of(model, target)(*args)


def cost(process, names):
    """Of the simulation alone, once it is set up and with that, and of a whole `verify`."""
    rows = []
    for name in (name for name in (*models.PRETRAINED, *models.TINY) if name in names):
        model, args, _ = models.build(name, "fp16")
        program = tdp.export(model, args, target=WEBGPU)
        runners = [simulation_of(program.model, target) for target in (WEBGPU, "onnx")]
        for runner in runners:
            runner(*args)
        run = functools.partial(first_run, program.model, args)
        verify = functools.partial(tdp.verify, model, program, args, tolerance=1)
        pairs = [
            [functools.partial(runner, *args) for runner in runners],
            [functools.partial(run, target) for target in (WEBGPU, "onnx")],
            [functools.partial(verify, target=WEBGPU), verify],
        ]
        times = map(median_seconds, pairs, (3, 1, 1))
        rows.append((name, *(f"{ours / default:.1f}" for ours, default in times)))
    show(("times the default", "a run", "with its set-up", "verify"), rows)


def ways(process, names):
    """The feed-forward product of MiniLM, on 128 tokens."""
    x, w = torch.randn(128, 1536).half(), (torch.randn(1536, 384) / 40).half()
    constants = {"w": w.numpy(), "first": [0], "rows": [128, 16, -1], "columns": [16, -1, 384]}
    rows = []
    for name, nodes in WAYS.items():
        graph = f"g (float16[128, 1536] x) => (float16[128, 384] y) {{ {nodes} }}"
        proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}')
        proto.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(array), key) for key, array in constants.items()
        )
        error = relative_error(on_shaders(process, proto, [x]), x.double() @ w.double())
        (seconds,) = median_seconds([functools.partial(process.run, {"x": x.numpy()})], 7)
        rows.append((name, error, seconds))
    show(("product", "error", "time"), [(*row[:2], f"{row[2] / rows[0][2]:.2f}") for row in rows])


@torch.no_grad()
def main():
    parts = {part.__name__: part for part in (architectures, lowered, cost, ways)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*precision.TOLERANCES, *models.TINY])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    quiet()
    with BackendProcess(WEBGPU) as process:
        for part in options.parts:
            parts[part](process, options.names)


if __name__ == "__main__":
    main()

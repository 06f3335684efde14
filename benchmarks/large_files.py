"""python -m benchmarks.large_files: lowering a file that outgrows the memory, and a long one."""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

import torch_dtype_passes as tdp

from .measures import quiet, show, timed


def residual_blocks(count, width, inner):
    """Its weights are drawn as they are written, and never all held."""
    tape = ir.tape.Tape()
    x = first = ir.val("x", ir.DataType.FLOAT, ir.Shape([4, width]))

    def weight(name, rows, columns):
        def draw():
            random = np.random.default_rng(list(name.encode()))
            return ir.tensor((random.random((rows, columns), "f") - 0.5) * rows**-0.5)

        lazy = ir.LazyTensor(draw, ir.DataType.FLOAT, ir.Shape([rows, columns]), name=name)
        return tape.initializer(lazy)

    gain = tape.initializer(ir.tensor(np.ones(width, "f"), name="gain"))
    for block in range(count):
        normed = tape.op("LayerNormalization", [x, gain])
        hidden = tape.op("Relu", [tape.op("MatMul", [normed, weight(f"up{block}", width, inner)])])
        x = tape.op("Add", [x, tape.op("MatMul", [hidden, weight(f"down{block}", inner, width)])])
    x.name, x.type, x.shape = "y", first.type, first.shape
    parts = {"nodes": tape.nodes, "initializers": tape.initializers, "opset_imports": {"": 18}}
    return ir.Model(ir.Graph([first], [x], name="blocks", **parts), ir_version=10)


def from_the_shell(line, folder, limit):
    def restrict():
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    command = [sys.executable, "-m", "torch_dtype_passes", *line.split()]
    options = {"cwd": folder, "preexec_fn": restrict, "capture_output": True, "text": True}
    done, seconds = timed(subprocess.run, command, **options)
    if done.returncode:
        sys.exit(f"{line} ended with {done.returncode}: {done.stdout}{done.stderr[-2000:]}")
    return line, f"{seconds:.0f}", done.stdout.splitlines()[0][:70]


def memory(folder):
    ir.save(residual_blocks(12, 4096, 16384), folder / "big.onnx", external_data="big.onnx.data")
    np.savez(folder / "a.npz", x=np.random.default_rng(0).standard_normal((4, 4096), "f"))
    lines = "lower big.onnx -o half.onnx", "verify big.onnx half.onnx", "verify half.onnx"
    rows = [from_the_shell(f"{line} --samples a.npz", folder, 4 * 10**9) for line in lines]
    sizes = [(folder / f"{name}.onnx.data").stat().st_size / 1e9 for name in ("big", "half")]
    show(("{:.1f} GB to {:.1f} GB, with 4 GB".format(*sizes), "seconds", "it says"), rows)


def scaling(folder):
    samples, rows = [{"x": np.random.default_rng(0).standard_normal((4, 32), "f")}], []
    for count in (10, 200, 2000):  # The first warms up.
        ir.save(residual_blocks(count, 32, 64), path := folder / f"{count}.onnx")
        arguments = path, torch.float16, samples, 0.1
        rows.append((5 * count, timed(tdp.lower_precision, *arguments, progress=False)[1]))
    show(
        ("nodes", "seconds", "times"),
        [(n, f"{s:.1f}", f"{s / rows[1][1]:.1f}") for n, s in rows[1:]],
    )


def main():
    parts = {part.__name__: part for part in (scaling, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    quiet()
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()

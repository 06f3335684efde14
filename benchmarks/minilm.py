"""all-MiniLM-L6-v2 with dynamic batch and length: what opmath off buys, bfloat16, and `verify`."""

import onnx.reference
import torch

import torch_dtype_passes as tdp
from torch_dtype_passes.exporter.records import record_example_sizes
from torch_dtype_passes.runtime.strict_runner import StrictRunner

from . import models
from .measures import median_seconds, quiet, relative_error, show, stock_export, strict_error, timed

CPU = "onnxruntime-cpu"


def latencies(programs, args):
    for program in programs:
        program(*args)  # Creates the session.
    return median_seconds([lambda program=program: program(*args) for program in programs], 40)


def opmath(model, args, options):
    exports = {
        "stock": timed(stock_export, model, args, **options),
        "opmath off": timed(tdp.export, model, args, target=CPU, **options),
        "opmath on": timed(tdp.export, model, args, target=CPU, opmath=True, **options),
    }
    other = models.tokenize("minilm", models.TEXTS * 2, length=64)  # Not the exported sizes.
    eager = model(*other)
    times = latencies([program for program, _ in exports.values()], other)
    rows = []
    for (name, (program, seconds)), latency in zip(exports.items(), times, strict=True):
        record_example_sizes(program.model, program.exported_program)
        casts = tdp.explain(program)
        errors = (
            relative_error(program(*other)[0], eager),
            strict_error(program.model, other, eager),
        )
        rows.append(
            (name, len(casts), casts.bytes, *errors, f"{latency / times[0]:.2f}", f"{seconds:.1f}")
        )
    show(
        (
            "float16",
            "casts",
            "cast bytes",
            "error against eager",
            "with true rounding",
            "latency / stock",
            "export s",
        ),
        rows,
    )
    return exports["opmath off"][0]


def bfloat16():
    programs = []
    for mode in ("fp32", "bf16"):
        model, args, options = models.build("minilm", mode, dynamic=True)
        programs.append(tdp.export(model, args, target=CPU, **options))
    rows = []
    for inputs in (args, models.tokenize("minilm", models.TEXTS * 2, length=128)):
        single, half = latencies(programs, inputs)
        rows.append((str(list(inputs[0].shape)), f"{half / single:.2f}"))
    show(("input", "bfloat16 latency / float32"), rows)


def verification(model, args, program):
    verdict, seconds = timed(tdp.verify, model, program, args)
    runner, reference = (
        StrictRunner(program.model),
        onnx.reference.ReferenceEvaluator(program.model_proto),
    )
    feeds = {value.name: arg.numpy() for value, arg in zip(runner.inputs, args, strict=True)}
    runner(*args)
    ours, theirs = median_seconds([lambda: runner(*args), lambda: reference.run(None, feeds)], 3)
    gpt2, tokens, _ = models.build("distilgpt2", "fp16")
    other = tdp.verify(gpt2, tdp.export(gpt2, tokens), tokens)
    row = (str(verdict.ok), f"{seconds:.1f}", f"{theirs / ours:.0f}", str(other.ok))
    show(("verify passes", "seconds", "onnx.reference / runner", "passes distilgpt2"), [row])


@torch.no_grad()
def main():
    quiet()
    stock_export(torch.nn.Tanh().eval(), (torch.ones(1),))  # Imports, off the clock.
    model, args, options = models.build("minilm", "fp16", dynamic=True)
    program = opmath(model, args, options)
    bfloat16()
    verification(model, args, program)


if __name__ == "__main__":
    main()

"""python -m scripts.half_sweep BACKEND [OP ...]: each half op on a real backend.

Each case runs over every kind of values and every length: as it is, in our model of the kernel,
and as the target writes it. The reference is eager in float64.
"""

import argparse
import collections
import contextlib
import dataclasses
import logging
import math
import sys

import onnx_ir as ir
import torch
from rich.progress import track

import torch_dtype_passes as tdp
from torch_dtype_passes.onnx.graph.contractions import PRODUCTS
from torch_dtype_passes.reports.base import render_tables
from torch_dtype_passes.runtime.real.process import BackendError
from torch_dtype_passes.runtime.strict_runner import StrictRunner
from torch_dtype_passes.targets.kernel_table import kernel_table
from torch_dtype_passes.targets.onnxruntime_webgpu.backend import form_of
from torch_dtype_passes.targets.target import backend_for

from .half_cases import CASES, VALUES
from .real_backends import BACKENDS, WEBGPU, Web

ONE_ROUNDING = 2**-10
LONG_SUMS = (*PRODUCTS, "MatMulNBits")
WORSE_ON_THE_WEB = """DFT Gemm GlobalAveragePool LayerNormalization MatMulNBits MultiHeadAttention
Resize""".split()
NEAR_THE_LARGEST = 0.85 * 65504


@dataclasses.dataclass(frozen=True)
class Expected:
    """One sample. ``of_inputs`` is how far the rounding of its inputs alone moves the result."""

    values: str
    inputs: list
    reference: torch.Tensor
    of_eager: float
    of_inputs: float

    @property
    def limit(self):
        """That of `verify`."""
        return 3 * self.of_eager + ONE_ROUNDING if self.reference.is_floating_point() else 0

    @property
    def wrong_from(self):
        """No kernel is to blame for an error that its half inputs have already."""
        return self.limit + 3 * self.of_inputs


def error(got, reference):
    """Relative, over the elements that half can hold. For integers, the share that differ."""
    if got.shape != reference.shape:
        return math.inf
    if not reference.is_floating_point():
        return (got != reference).float().mean().item()
    fits = reference.abs() < 65000
    distance = (got.double() - reference)[fits].norm().nan_to_num(math.inf, math.inf)
    return (distance / reference[fits].norm().clamp(min=1e-30)).item()


def samples(case, n):
    for values in VALUES:
        unrounded = case.inputs(values, n)
        inputs = [x.half() for x in unrounded]
        reference = case.eager(*(x.double() for x in inputs))
        moved = error(case.eager(*unrounded), reference) if reference.is_floating_point() else 0
        yield Expected(values, inputs, reference, error(case.eager(*inputs), reference), moved)


def on_backend(process, proto, expected):
    """The error for each sample. None if the provider fails."""
    with contextlib.suppress(BackendError):
        process.open(proto.SerializeToString())
        feeds = (dict(zip("abcde", (x.numpy() for x in e.inputs), strict=False)) for e in expected)
        results = [torch.from_numpy(process.run(given)[0]) for given in feeds]
        return [error(got, e.reference) for got, e in zip(results, expected, strict=True)]
    return None


def simulated(proto, expected, target):
    model = ir.from_proto(proto)
    runner = StrictRunner(model, backend_for(tdp.Target(target), model.opset_imports[""]))
    return [error(runner(*e.inputs)[0], e.reference) for e in expected]


def is_foreseen(real, model, expected, may_be_better):
    """Either way: `verify` fails what is wrong, and passes what is well within its limit."""
    if real > 2 * expected.limit:
        return model > expected.limit
    if math.isinf(model) and expected.reference.abs().max() > NEAR_THE_LARGEST:
        return True  # Whether the running total overflows is chance, and the model assumes so.
    return may_be_better or model <= 2 * expected.limit or real > expected.limit


def faults_of(process, case, n, errors):
    """What is silently wrong at one length. Adds the errors of each sample to ``errors``."""
    proto, expected = case.model(n), list(samples(case, n))
    legal = tdp.legalize(proto, process.target).model_proto
    is_same = [node.op_type for node in legal.graph.node] == [n.op_type for n in proto.graph.node]
    real = on_backend(process, proto, expected)
    written = real if is_same else on_backend(process, legal, expected)
    if written is None:
        yield f"length {n}: the target's graph does not run"
        return
    if (
        form_of(ir.from_proto(proto).graph[-1])
        in kernel_table(process.target).found["fail_in_half"]
    ):
        real = None  # The target never leaves it in half, so it has no model.
    # One model serves two sets of shaders, so it foresees the worse.
    may_be_better = isinstance(process, Web) or (
        process.target == WEBGPU and case.op in WORSE_ON_THE_WEB
    )
    model = real and simulated(proto, expected, process.target)
    # A product stays in half, and a DFT has no half kernel to blame. Their error must be foreseen.
    foreseen = None
    if any(n.op_type in (*LONG_SUMS, "DFT") for n in legal.graph.node):
        foreseen = model if is_same else simulated(legal, expected, process.target)
    for i, sample in enumerate(expected):
        where = f"length {n}, {sample.values} values"
        errors.append((real[i], model[i], written[i]) if real else (math.nan, math.nan, written[i]))
        if real and not is_foreseen(real[i], model[i], sample, may_be_better):
            yield f"{where}: {real[i]:.2g} on the backend, {model[i]:.2g} in the model"
        excuse = 2 * foreseen[i] if foreseen else 0
        if written[i] > max(sample.wrong_from, excuse):
            yield f"{where}: the target's graph is {written[i]:.2g} off"


def is_garbage(errors, expected):
    """Whether ordinary values come out so wrong that no rounding explains it."""
    return any(e > 0.1 and x.values == "ordinary" for e, x in zip(errors, expected, strict=True))


def half_faults(process):
    """The ops that are wrong where eager is right, and the forms that fail in half."""
    wrong, failing = set(), set()
    for case in track(CASES, "Running each op"):
        for n in case.lengths:
            proto, expected = case.model(n), list(samples(case, n))
            errors = on_backend(process, proto, expected)
            if errors is None or (n == case.lengths[0] and is_garbage(errors, expected)):
                failing.add(form_of(ir.from_proto(proto).graph[-1]))
                break
            # The error of a product's long sum is a matter of tolerance, and is foreseen.
            for error, sample in zip(errors or (), expected, strict=False):
                is_excused = case.op in LONG_SUMS and (error < 0.5 or sample.values != "ordinary")
                is_excused |= case.op == "DFT"  # Its float32 kernel is as far off.
                if error > sample.wrong_from and not is_excused:
                    wrong.add(case.op)
    return sorted(wrong), sorted(failing)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=BACKENDS)
    parser.add_argument("ops", nargs="*")
    chosen = (options := parser.parse_args()).ops
    logging.disable(logging.WARNING)
    faults, errors = [], collections.defaultdict(list)
    with BACKENDS[options.backend]() as process:
        for case in (case for case in CASES if case.op in chosen or not chosen):
            for n in case.lengths:
                found = faults_of(process, case, n, errors[case.op])
                faults += [f"{case.call:.60} at {case.shapes}, {fault}" for fault in found]
    rows = [(op, *map(max, zip(*runs, strict=True))) for op, runs in sorted(errors.items()) if runs]
    print(render_tables((("op", "worst as it is", "in the model", "for the target"), rows)))
    count = sum(map(len, errors.values()))
    print(*faults, f"{len(faults)} faults in {count} runs of {len(errors)} ops", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()

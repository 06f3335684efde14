"""Takes one call through export, the full checker, loading and running, and compares with eager."""

import contextlib
import functools
import re
from dataclasses import replace

import onnx
import torch

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.real.process import BackendProcess
from torch_dtype_passes.runtime.real.runner import NamedRunner, RealRunner, file_of
from torch_dtype_passes.runtime.strict_runner import StrictRunner

from . import routes
from .call import FLOATS, HALVES

TARGET, WEBGPU = "onnxruntime-cpu", "onnxruntime-webgpu"
OUTCOMES = {
    "right": "eager's dtypes, shapes and values",
    "guarded": "the same, except that a guard stops it at some other size",
    "refused": "a DtypeError that names the cause",
    "no lowering": "the exporter has no translation of an op",
    "export error": "any other error from the export",
    "invalid": "a graph that ONNX's full checker rejects",
    "no kernel": "a valid graph that the runtime has no kernel for",
    "does not build": "TensorRT builds no engine",
    "does not run": "any other error from the runtime, or a crash",
    "silently wrong": "it runs, with another dtype, shape or value than eager",
    "retraced": "of the routes: export has no other for this call",
    "routes differ": "in the interface, values or cast reasons, or by more nodes",
}
PICKS_AN_INDEX = re.compile("^(kthvalue|mode|median|nanmedian|max|min|topk)$")
# A value may be off by this share of itself, plus this share of its output's typical size.
TOLERANCES = {
    torch.float16: 4e-3,
    torch.bfloat16: 3.2e-2,
    torch.float32: 1e-5,
    torch.float64: 1e-11,
}


def stock(exported):
    return torch.onnx.export(exported, verbose=False)


def ours(exported):
    return tdp.export(exported, target=TARGET)


def drop_in(exported):
    """The graph must be valid as it is. It is legalized only for the runtime's missing kernels."""
    program = stock(tdp.promote_types(exported))
    onnx.checker.check_model(program.model_proto, full_check=True)
    return tdp.legalize(program, TARGET)


PATHS = {"stock": stock, "export": ours, "drop-in": drop_in}
# These are built with TensorRT-RTX, and run with true half rounding only.
TENSORRT_PATHS = {
    "stock on TensorRT": stock,
    "default on TensorRT": tdp.export,
    "tensorrt-rtx": functools.partial(tdp.export, target="tensorrt-rtx"),
}
# This one runs on the real shaders only.
WEBGPU_PATHS = {WEBGPU: functools.partial(tdp.export, target=WEBGPU)}


@functools.cache
def _shaders():
    return NamedRunner(BackendProcess(WEBGPU))


def _on_shaders(program, inputs):
    with file_of(program, program.model) as path:
        return RealRunner(_shaders(), path, program.model)(*inputs)


def _run_eager(call):
    return [torch.view_as_real(r.resolve_conj()) if r.is_complex() else r for r in call.eager()]


def _precise(call, eager):
    """The same call in float64, which shows how far eager's own rounding goes."""
    try:
        wide = _run_eager(call.in_float64())
    except Exception:
        return eager
    return [w if w.shape == e.shape else e for w, e in zip(wide, eager, strict=True)]


def _conditioning(call, precise):
    """How far a layer's exact result moves when its inputs move by one rounding.

    Attention, say, is that sensitive to its scores, which the contract keeps in half.
    """
    spread = [torch.full_like(value, call.noise, dtype=torch.float64) for value in precise]
    # Where an FFT has 0 in eager, one rounding of its largest value is left.
    for most, value in zip(spread, precise, strict=True) if call.name.startswith("fft.") else ():
        if value.numel() and (value.is_floating_point() or value.is_complex()):
            most += torch.finfo(value.dtype).eps * value.abs().nan_to_num(0, 0, 0).max()
    floats = [tensor.dtype for tensor in call.tensors if tensor.dtype in (*HALVES, torch.float32)]
    floats += call.autocast[1:] if call.autocast else ()
    if not floats or not call.is_composite:
        return spread
    wide = call.in_float64()
    noise = max(torch.finfo(dtype).eps for dtype in floats) / 2
    for _ in range(8):
        moved = [
            t * (1 + noise * torch.randn_like(t).sign()) if t.is_floating_point() else t
            for t in wide.tensors
        ]
        with contextlib.suppress(Exception):
            for most, value, exact in zip(
                spread, _run_eager(wide.with_tensors(moved)), precise, strict=True
            ):
                torch.maximum(most, (value - exact).abs().nan_to_num(0, 0, 0), out=most)
    return spread


def mismatch(got, want, precise, conditioning=0):
    """A description of how ``got`` is wrong, or None."""
    if want.is_floating_point():
        tolerance = TOLERANCES[want.dtype]
        got, want, precise = got.double(), want.double(), precise.double()
        finite = want[want.isfinite()].abs()
        typical = finite.median().item() if finite.numel() else 0.0
        own = (want - precise).abs().nan_to_num(0, 0, 0) + conditioning
        is_half = tolerance > 1e-3
        slack = tolerance * (want.abs() + typical) + (
            2 * own + 1.2e-7 if is_half else 2 * conditioning
        )
        right = (
            (got == want)
            | (got.isnan() & want.isnan())
            | (want.isfinite() & ((got - want).abs() <= slack))
        )
        if is_half:  # Being nearer to the truth than eager is, where eager overflows, is no fault.
            right |= (
                ~want.isfinite()
                & precise.isfinite()
                & ((got - precise).abs() <= tolerance * precise.abs())
            )
    else:
        right = got == want
    if right.all():
        return None
    wrong = ~right
    examples = f"got {got[wrong][:3].tolist()}, eager {want[wrong][:3].tolist()}"
    return f"{int(wrong.sum())}/{wrong.numel()} differ: {examples}"


def difference(call, program, *, plain=True, on_shaders=False):
    """How the program's outputs differ from eager's, or None.

    A half graph runs with true half rounding, and with ``plain`` on onnxruntime as it is too.
    """
    inputs, outputs = (
        [v.name for v in vs] for vs in (program.model.graph.inputs, program.model.graph.outputs)
    )
    written = (inputs.index(name[:-5]) for name in outputs if name.endswith(".next"))
    eager = _run_eager(call := replace(call, written=tuple(written)))
    runs = [program(*call.copies())] if plain else []
    if on_shaders:
        runs.append(_on_shaders(program, call.copies()))
    elif not plain or call.autocast or any(t.dtype in HALVES for t in (*call.tensors, *eager)):
        runs.append(StrictRunner(program.model)(*call.copies()))
    precise = _precise(call, eager)
    conditioning = _conditioning(call, precise)
    for run in runs:
        outputs = _in_eagers_form(call, list(run), eager)
        got, want = ([(t.dtype, list(t.shape)) for t in ts] for ts in (outputs, eager))
        if got != want:
            return f"got {got}, eager {want}"
        for values in (
            [] if call.is_random else zip(outputs, eager, precise, conditioning, strict=True)
        ):
            # Plain onnxruntime skips the rounding of a half intermediate, so it may be exact.
            is_exact = (
                run is not runs[-1]
                and values[0].dtype in FLOATS
                and not mismatch(values[0], values[2].to(values[0].dtype), values[2])
            )
            if not is_exact and (detail := mismatch(*values)):
                return detail
    return None


def _in_eagers_form(call, outputs, eager):
    """An axis of size 1 that eager squeezes is no fault, nor is the index of an equal element."""
    if "squeeze" in call.name and outputs[0].squeeze().shape == eager[0].squeeze().shape:
        outputs[0] = outputs[0].reshape(eager[0].shape)
    if PICKS_AN_INDEX.search(call.name) and len(outputs) == len(eager) == 2:
        x, (values, indices) = call.tensors[0], outputs
        for dim in range(x.ndim):
            with contextlib.suppress(RuntimeError):
                shape = [*x.shape[:dim], -1, *x.shape[dim + 1 :]]
                if x.gather(dim, indices.reshape(shape)).equal(values.reshape(shape)):
                    return [values, eager[1].to(indices.dtype).reshape(indices.shape)]
    return outputs


def _verdict_at_every_size(call, program, **options):
    stopped = ""
    for each in (call, *call.resized):
        try:
            if detail := difference(each, program, **options):
                return "silently wrong", f"at {[list(t.shape) for t in each.tensors]}: {detail}"
        except Exception as error:
            if each is call or not (stopped := _guard_in(str(error), program)):
                raise
    return ("guarded", stopped) if stopped else ("right", "")


def _guard_in(error, program):
    """The message of the guard that failed. On the drop-in path, it is the node's stack trace."""
    for node in program.model.graph:
        message = f"{node.name} {node.metadata_props.get('pkg.torch.onnx.stack_trace')}"
        if "was traced only for" in message and f"'{node.name}'" in error:
            return message[message.index("was traced only for") :][:100]
    return ""


def failure(error, outcome):
    """The outcome and the detail for an error, given what it is if nothing more is known."""
    is_ours = isinstance(error, tdp.DtypeError)
    while not is_ours and error.__cause__ is not None:
        error = error.__cause__
    detail = f"{type(error).__name__}: {error}"[:600]
    if isinstance(error, onnx.checker.ValidationError | onnx.shape_inference.InferenceError):
        return "invalid", detail
    if "No ONNX function found" in detail or "No decompositions registered" in detail:
        return "no lowering", detail
    if outcome == "does not run" and "NOT_IMPLEMENTED" in detail:
        return "no kernel", detail
    return "refused" if is_ours and outcome == "export error" else outcome, detail


def _build_error(call, program):
    from scripts.tensorrt_builder import build_error

    # A profile must lie within the guards.
    is_guarded = any("was traced only for" in str(node.name) for node in program.model.graph)
    ends = call, call if is_guarded or not call.resized else call.resized[-1]
    shapes = zip(*([t.shape for t in c.tensors] for c in ends), strict=True)
    return build_error(program.model_proto, list(shapes) if call.resized else ())


def _compare_routes(call):
    try:
        program = routes.direct(call.capture(), target=TARGET)
    except Exception as error:
        program = error
    if program is None:
        return "retraced", ""
    try:
        expected = routes.retraced(call.capture(), target=TARGET)
    except Exception:  # The other path says whether the direct route is right.
        return "retraced" if isinstance(program, Exception) else "right", ""
    if isinstance(program, Exception):
        return "routes differ", repr(program)[:600]
    calls = [c.copies() for c in (call, *call.resized) if not call.is_random]
    try:
        detail = routes.difference(program, expected, calls)
    except tdp.DtypeError:  # So does it for a graph that does not run.
        detail = routes.difference(program, expected, [])
    return ("routes differ", detail) if detail else ("right", "")


def judge(call, path):
    """One of `OUTCOMES`, and a detail. None if ``torch.export`` cannot capture the call."""
    with call.conditions():
        try:
            exported = call.capture()
        except Exception:
            return None
        if path == "routes":
            return _compare_routes(call)
        outcome = "export error"
        try:
            program = (PATHS | TENSORRT_PATHS | WEBGPU_PATHS)[path](exported)
            if path in TENSORRT_PATHS and (detail := _build_error(call, program)):
                return "does not build", detail
            outcome = "invalid"
            onnx.checker.check_model(program.model_proto, full_check=True)
            outcome = "does not run"
            options = {"plain": path in PATHS, "on_shaders": path == WEBGPU}
            return _verdict_at_every_size(call, program, **options)
        except Exception as error:
            return failure(error, outcome)


def evaluate(call, paths=tuple(PATHS)):
    """Each path's verdict, or None. Stock is always asked where ``export`` is not right."""
    verdicts = {path: judge(call, path) for path in paths}
    if None in verdicts.values():
        return None
    if verdicts.get("export", ["right"])[0] != "right" and "stock" not in verdicts:
        verdicts["stock"] = judge(call, "stock")
    return verdicts

"""Takes one call through export, the full checker, loading and running, and compares with eager."""

import contextlib

import onnx
import torch
from torch.onnx._internal.exporter._errors import TorchExportError
from torch.utils import _pytree as pytree

import torch_dtype_passes as tdp
from torch_dtype_passes.backends.strict_runner import StrictRunner

from .calls import FLOATS, HALVES

TARGET = "onnxruntime-cpu"
SILENTLY_WRONG = ("dtype", "value")
# A value may be off by this share of itself, plus this share of its output's typical size.
TOLERANCES = {
    torch.float16: 4e-3,
    torch.bfloat16: 3.2e-2,
    torch.float32: 1e-5,
    torch.float64: 1e-11,
}


class Wrapper(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, *tensors):
        return tuple(pytree.tree_leaves(self.call(*tensors)))


def stock(module, tensors):
    return torch.onnx.export(module, tensors, verbose=False)


def ours(module, tensors):
    return tdp.export(module, tensors, target=TARGET)


def drop_in(module, tensors):
    promoted = tdp.promote_types(torch.export.export(module, tensors))
    return tdp.legalize(torch.onnx.export(promoted, verbose=False), TARGET)


PATHS = {"stock": stock, "export": ours, "drop-in": drop_in}


def _fresh(call):
    return tuple(tensor.clone() for tensor in call.tensors)


def _run_eager(call):
    results = Wrapper(call)(*_fresh(call))
    return [torch.view_as_real(r.resolve_conj()) if r.is_complex() else r for r in results]


def _precise(call, eager):
    """The same call in float64, which shows how far eager's own rounding goes."""
    try:
        wide = _run_eager(call.converted(lambda d: torch.float64 if d.is_floating_point else d))
    except Exception:
        return eager
    return [w if w.shape == e.shape else e for w, e in zip(wide, eager, strict=True)]


def _conditioning(call, precise):
    """How far a layer's exact result moves when its inputs move by one rounding.

    Attention, say, is that sensitive to its scores, which the contract keeps in half.
    """
    spread = [torch.zeros_like(value, dtype=torch.float64) for value in precise]
    floats = [tensor.dtype for tensor in call.tensors if tensor.dtype in (*HALVES, torch.float32)]
    if not floats or not call.is_composite:
        return spread
    wide = call.converted(lambda d: torch.float64 if d.is_floating_point else d)
    noise = max(torch.finfo(dtype).eps for dtype in floats) / 2
    for _ in range(8):
        moved = [
            t * (1 + noise * torch.randn_like(t).sign()) if t.is_floating_point() else t
            for t in wide.tensors
        ]
        with contextlib.suppress(Exception):
            for most, value, exact in zip(spread, Wrapper(wide)(*moved), precise, strict=True):
                torch.maximum(most, (value - exact).abs().nan_to_num(0, 0, 0), out=most)
    return spread


def mismatch(got, want, precise, conditioning=0):
    """A description of how ``got`` is wrong, or None."""
    if got.shape != want.shape:
        return f"shape {list(got.shape)}, eager {list(want.shape)}"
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


def judge(call, path):
    """The stage at which the call fails, or "pass", and a detail."""
    stage = "export"
    try:
        program = PATHS[path](Wrapper(call).eval(), _fresh(call))
        stage = "invalid"
        onnx.checker.check_model(program.model_proto, full_check=True)
        stage = "load"
        runs = [program(*_fresh(call))]
        eager = _run_eager(call)
        if any(tensor.dtype in HALVES for tensor in (*call.tensors, *eager)):
            runs.append(StrictRunner(program.model)(*_fresh(call)))
    except tdp.DtypeError as error:
        return "refused", str(error)
    except Exception as error:
        stage = "capture" if isinstance(error, TorchExportError) else stage
        while error.__cause__ is not None:
            error = error.__cause__
        return stage, f"{type(error).__name__}: {error}"[:400]

    precise = _precise(call, eager)
    conditioning = _conditioning(call, precise)
    for outputs in runs:
        got, want = [o.dtype for o in outputs], [e.dtype for e in eager]
        if got != want:
            return "dtype", f"got {got}, eager {want}"
        for values in zip(outputs, eager, precise, conditioning, strict=True):
            # Plain onnxruntime skips the rounding of a half intermediate, so it may be exact.
            is_exact = (
                outputs is not runs[-1]
                and values[0].dtype in FLOATS
                and not mismatch(values[0], values[2].to(values[0].dtype), values[2])
            )
            if not is_exact and (detail := mismatch(*values)):
                return "value", detail
    return "pass", ""


def evaluate(call, paths=tuple(PATHS)):
    """Each path's verdict, or None if ``torch.export`` cannot capture the call for any exporter.

    Stock is always asked about a call that ``export`` does not pass.
    """
    verdicts = {path: judge(call, path) for path in paths}
    if verdicts["export"][0] == "capture":
        return None
    if verdicts["export"][0] != "pass" and "stock" not in verdicts:
        verdicts["stock"] = judge(call, "stock")
    return verdicts

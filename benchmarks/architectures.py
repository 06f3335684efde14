"""Real models in each half mode, stock beside ours: valid, loads, error, and casts by reason."""

import argparse
import sys

import torch

import torch_dtype_passes as tdp

from . import models
from .measures import is_valid, quiet, relative_error, show, stock_export, strict_error


def stock_result(model, args, options):
    """How far stock gets, and its casts if its graph is valid."""
    try:
        program = stock_export(model, args, **options)
    except torch.onnx.OnnxExporterError:
        return "no export", None
    if not is_valid(program):
        return "invalid", None
    try:
        program(*args)
    except Exception:
        return "valid", len(tdp.explain(program))
    return "loads", len(tdp.explain(program))


def measure(name, mode, dynamic, reference):
    model, args, options = models.build(name, mode, dynamic)
    eager = model(*args)
    stock, stock_casts = stock_result(model, args, options)
    portable = tdp.export(model, args, **options)
    program = tdp.legalize(portable, "onnxruntime-cpu")  # The last step of `export(target=)`.
    (output,) = program(*args)
    own = relative_error(eager, reference)
    ratios = [
        error / own
        for error in (
            relative_error(output, reference),
            strict_error(program.model, args, reference),
        )
    ]
    reasons = tdp.explain(program).by_reason
    sound = (
        is_valid(portable)
        and output.dtype == eager.dtype
        and (max(ratios) <= 2.5 or not eager.isfinite().all())
        and not {"opmath", "unlabelled"} & reasons.keys()
    )
    by_reason = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
    case = f"{name} {mode}" + " dynamic" * dynamic
    return (
        case,
        stock,
        "loads" if sound else "FAILS",
        *ratios,
        stock_casts,
        sum(reasons.values()),
        by_reason,
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=models.PRETRAINED + models.TINY)
    parser.add_argument("--modes", nargs="+", default=models.HALF_MODES)
    options = parser.parse_args()
    quiet()
    rows = []
    for name in options.names:
        model, args, _ = models.build(name, "fp32")
        reference = model(*args)
        for dynamic in (False, True) if name in models.DYNAMIC else (False,):
            for mode in options.modes:
                rows.append(measure(name, mode, dynamic, reference))
                print(*rows[-1], file=sys.stderr)
    headers = (
        "case",
        "stock",
        "ours",
        "error / eager's",
        "with true rounding",
        "stock casts",
        "our casts",
        "by reason",
    )
    show(headers, rows)


if __name__ == "__main__":
    main()

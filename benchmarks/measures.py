"""What the benchmarks measure with."""

import gc
import logging
import statistics
import time
import warnings

import onnx
import onnxruntime
import torch

from torch_dtype_passes.reports.base import render_tables
from torch_dtype_passes.runtime.strict_runner import StrictRunner


def quiet():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(4)


def timed(function, *args, **kwargs):
    """The result and the seconds."""
    gc.collect()
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def median_seconds(functions, repeats):
    """Takes turns, so that a busy moment hits every function alike."""
    times = [[] for _ in functions]
    for _ in range(repeats):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def strict_error(model, args, want):
    """With true half rounding."""
    return relative_error(StrictRunner(model)(*args)[0], want)


def is_valid(program):
    try:
        onnx.checker.check_model(program.model_proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def stock_export(*args, **kwargs):
    return torch.onnx.export(*args, verbose=False, **kwargs)


def show(headers, rows):
    print(render_tables((headers, rows)), flush=True)

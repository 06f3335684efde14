"""Dtype-faithful decompositions: one small function per aten op, one file per family.

A function gets the op's arguments in schema order, defaults filled in, with its operands already in
the dtype to compute in. It must not upcast (widening is the rule's business), and it may call only
ops that have an ONNX translation or a decomposition here.
"""

from . import (
    activations,
    adaptive_pooling,
    arithmetic,
    attention,
    bit_casts,
    convolution,
    division,
    error_function,
    factories,
    indexing,
    integers,
    joining,
    losses,
    normalization,
    reductions,
    resampling,
    sampling,
    scans,
    searching,
    shapes,
    transcendental,
)

__all__ = [
    "activations",
    "adaptive_pooling",
    "arithmetic",
    "attention",
    "bit_casts",
    "convolution",
    "division",
    "error_function",
    "factories",
    "indexing",
    "integers",
    "joining",
    "losses",
    "normalization",
    "reductions",
    "resampling",
    "sampling",
    "scans",
    "searching",
    "shapes",
    "transcendental",
]

"""Dtype-faithful decompositions: one small function per aten op, one file per family.

A function gets the op's arguments in schema order, defaults filled in, with its operands already in
the dtype to compute in. It must not upcast (widening is the rule's business), and it may call only
ops that have an ONNX translation or a decomposition here.
"""

# Importing a family registers its decompositions.
# ruff: noqa: F401
from . import (
    activations,
    arithmetic,
    attention,
    bit_casts,
    division,
    factories,
    indexing,
    integers,
    joining,
    losses,
    masked_writes,
    normalization,
    ordering,
    random_ops,
    recurrent,
    reductions,
    scans,
    searching,
    shapes,
    transcendental,
)
from .linalg import diagonals, distances, einsum, solvers
from .spatial import adaptive_pooling, convolution, grid_sample, nearest, resize
from .special import bessel, error_function, gamma

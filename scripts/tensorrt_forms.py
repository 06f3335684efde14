"""Kernels of TensorRT-RTX that no single node of ONNX's test cases shows."""

import itertools

import numpy as np
import onnx

from .tensorrt_builder import build_error

FLOATS = ("float", "float16", "bfloat16")
CODES = "int8 uint8 int4 uint4 int16 uint16 float8e4m3fn float8e5m2 float4e2m1".split()
# The first and last schema version, and the names of the dtypes of Q's and DQ's codes and floats.
GENERATIONS = [
    (10, 13, ("T2", "T1"), ("T",)),
    (19, 21, ("T2", "T1"), ("T1", "T2")),
    (23, 25, ("T3", "T1", "T2"), ("T1", "T2", "T3")),
]
# Its parser goes by an op's name alone, so only those that mean the same to it are tried.
CONTRIB_CALLS = [
    "com.microsoft.Gelu(x)",
    "com.microsoft.SkipSimplifiedLayerNormalization(x, x, gain)",
    "ImageScaler<bias=[0.0, 1.0]>(x)",
    "LayerNormalization(x, gain, gain)",
    "ParametricSoftplus<alpha=1.0, beta=1.0>(x)",
    "ScaledTanh<alpha=1.0, beta=1.0>(x)",
    "SimplifiedLayerNormalization(x, gain)",
    "ThresholdedRelu(x)",
]


def filled(shape, number, dtype):
    code = getattr(onnx.TensorProto, dtype.upper())
    return np.full(shape, number).astype(onnx.helper.tensor_dtype_to_np_dtype(code))


def builds(dtype, nodes, opset, **constants):
    tensor = f"{dtype}[1, 2, 4, 32]"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> '
        f"g ({tensor} x) => ({tensor} y) {{ {nodes} }}"
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in constants.items()
    )
    return build_error(model, architecture="SM120") is None  # The first with 4-bit floats.


def quantizing_kernels():
    """Codes exist only between the two ops, or as a weight."""
    pair = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = MatMul(d, w)"
    weight = "d = DequantizeLinear<axis=0, block_size=16>(w, s) y = MatMul(x, d)"
    for codes, dtype in itertools.product(CODES, FLOATS):
        scale, zero = filled((), 0.5, dtype), filled((), 0, codes)
        as_pair = builds(dtype, pair, 23, s=scale, z=zero, w=filled((32, 32), 1, dtype))
        scales, stored = filled((2, 32), 0.5, dtype), filled((32, 32), 1, codes)
        as_weight = builds(dtype, weight, 23, s=scales, w=stored)
        for first, last, *parameters in GENERATIONS:
            ops = ("QuantizeLinear", as_pair), ("DequantizeLinear", as_pair or as_weight)
            for (op, is_built), (name, *floats) in zip(ops, parameters, strict=True):
                if is_built:
                    yield op, first, last, {name: {codes}} | {each: {dtype} for each in floats}


def contrib_kernels():
    for call, dtype in itertools.product(CONTRIB_CALLS, FLOATS):
        if builds(dtype, f"y = {call}", 9, gain=filled(32, 1, dtype)):
            yield call.replace("<", "(").partition("(")[0], 1, 1, {"T": {dtype}, "V": {dtype}}

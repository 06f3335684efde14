"""The simulation of contrib ops that add in half. `tests/real_backends` has the real ones."""

import numpy as np
import onnx
import pytest
from helpers import WEBGPU, normal, parse_graph

import torch_dtype_passes as tdp

LENGTH = 1024
CALLS = {
    "Attention<num_heads=2>(x, w, b)": "",
    "MultiHeadAttention<num_heads=2>(x, x, x)": "kv",
    "GroupQueryAttention<num_heads=2, kv_num_heads=2>(x, x, x, , , n, m)": "kv",
}


@pytest.mark.parametrize(("call", "cache"), CALLS.items())
def test_verify_foresees_a_long_fused_attention_and_the_target_mends_it(call, cache):
    results = "".join(f", float16[1,2,{LENGTH},16] {name}" for name in cache)
    head = f"g (float16[1,{LENGTH},32] x) => (float16[1,{LENGTH},32] y{results})"
    weights = {"w": np.tile(np.eye(32, dtype="e"), 3), "b": np.zeros(96, "e")}
    weights |= {"n": np.int32([LENGTH - 1]), "m": np.int32(LENGTH)}
    model = parse_graph(f"{head} {{ {', '.join('y' + cache)} = com.microsoft.{call} }}", **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    options = {"samples": [{"x": np.float16(normal(1, LENGTH, 32) / 10 + 1)}], "tolerance": 1e-3}
    assert tdp.verify(model, model, **options).ok
    first, *others = tdp.verify(model, model, target=WEBGPU, **options).outputs
    assert not first.ok and all(output.ok for output in others)
    assert tdp.verify(model, tdp.legalize(model, WEBGPU), target=WEBGPU, **options).ok

"""One node at a time gives what onnxruntime gives for the whole graph."""

import weakref

import numpy as np
import onnx_ir as ir
import pytest
from helpers import parse_graph

from benchmarks import node_tests
from torch_dtype_passes.onnx.files.float32_form import float32_form
from torch_dtype_passes.onnx.files.load import as_model
from torch_dtype_passes.runtime.interpreter import OnnxInterpreter

NAMES = """if loop11 loop13_seq scan9_sum scan_sum sequence_map_add_2_sequences
sequence_insert_at_back layer_normalization_2d_axis0 dropout_default_mask top_k""".split()


@pytest.mark.parametrize("name", NAMES)
def test_it_gives_onnxs_answer(name):
    test = next(test for test in node_tests.node_tests() if test.name == f"test_{name}")
    interpreter = OnnxInterpreter(float32_form(as_model(test.model, "it")).model)
    assert node_tests.agree(interpreter(test.feeds.values()), test.answer)


def test_a_value_is_let_go_after_its_last_reader():
    model = parse_graph(
        "g (float[2] x) => (float[2] y) { a = Neg(x) b = Neg(a) c = Neg(b) y = Add(c, b) }"
    )
    results, alive = [], []

    def step(node, operands, run):
        alive.append([result() is not None for result in results])
        (result,) = run(operands)
        results.append(weakref.ref(result))
        return [result]

    OnnxInterpreter(float32_form(ir.from_proto(model)).model)([np.ones(2, "f")], step)
    assert alive[-1] == [False, True, True]

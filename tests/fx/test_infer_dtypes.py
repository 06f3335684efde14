import pytest
import torch
from helpers import aten, exported, ints, randn
from torch.utils import _pytree as pytree

import torch_dtype_passes as tdp
from benchmarks import models
from torch_dtype_passes.fx.nodes import all_nodes


def assert_agrees_with_export(program):
    inferred = tdp.infer_dtypes(program)
    for node in all_nodes(program.graph_module):
        recorded = [v.dtype for v in pytree.tree_leaves(node.meta.get("val")) if torch.is_tensor(v)]
        if recorded and node.op != "output":
            assert pytree.tree_leaves(inferred[node]) == recorded, node.format_node()


@pytest.mark.parametrize("mode", ["fp16", "autocast-bf16"])
def test_a_real_model(mode):
    model, args, options = models.build("tiny-llama", mode, dynamic=True, layers=1)
    assert_agrees_with_export(torch.export.export(model, args, **options))


def test_dtypes_come_from_the_inputs_and_not_from_recorded_values():
    def function(x, n):
        y = torch.cond(n.sum() > 0, lambda x: x.exp() + 1, lambda x: x * 2, (x,))
        return y.view(-1) / n, y.max(0), y.sum(dtype=torch.float64), y > 0

    program = exported(function, randn(3, dtype=torch.float32), ints(1, 2, 3))
    assert_agrees_with_export(program)
    x = program.graph.find_nodes(op="placeholder")[0]
    x.meta["val"] = x.meta["val"].bfloat16()
    inferred = tdp.infer_dtypes(program)
    outputs = [inferred[node] for node in program.graph.output_node().args[0]]
    assert outputs == [torch.bfloat16, torch.bfloat16, torch.int64, torch.float64, torch.bool]
    assert {node.target: dtype for node, dtype in inferred.items()}[aten.max.dim] == (
        torch.bfloat16,
        torch.int64,
    )


def test_an_op_without_a_rule_takes_its_recorded_dtype():
    program = exported(lambda x: torch.fft.fft(x).abs(), torch.randn(4))
    assert list(tdp.infer_dtypes(program).values()) == [
        torch.float32,
        torch.complex64,
        torch.float32,
    ]

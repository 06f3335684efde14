import torch
from helpers import Function, exported
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.fx.op_ids import op_ids, tag_ops, tagged_id

X = torch.randn(2, 4)


def test_ops_count_within_their_module_and_subgraphs_come_last():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.sin(),)).sin()

    ids = op_ids(exported(nn.Sequential(nn.Tanh(), Function(function)), X).graph_module)
    assert next(iter(ids.values())) == ("0", "tanh#1")
    sines = [
        (node.graph is next(iter(ids)).graph, name)
        for node, (_, name) in ids.items()
        if "sin" in name
    ]
    assert sines[:2] == [(True, "sin#1"), (True, "sin#2")] and not sines[2][0]


def test_each_exported_node_names_its_op():
    graph = tdp.export(nn.Sequential(nn.SiLU(), nn.SiLU()).eval(), (X,)).model.graph
    assert [tagged_id(node.metadata_props) for node in graph] == [
        *[("0", "silu#1")] * 2,
        *[("1", "silu#1")] * 2,
    ]


def test_the_fingerprint_goes_by_the_ops_and_not_by_the_sizes():
    def fingerprint(function, x):
        return tag_ops(exported(function, x).graph_module)

    assert fingerprint(torch.sin, X) == fingerprint(torch.sin, X[0]) != fingerprint(torch.cos, X)

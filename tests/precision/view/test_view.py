"""One view of an op, in a program and in a file, however the op is spelled."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from analyses import analyses_of
from helpers import Function, exported, first_axis_dynamic, parse_graph
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_ir import from_proto
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.precision.apply import aten_kinds
from torch_dtype_passes.precision.view import onnx_kinds
from torch_dtype_passes.precision.view.graph_view import GraphView
from torch_dtype_passes.precision.view.kinds import Kind, Role


def test_every_onnx_op_has_a_kind():
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert [name for name in names if onnx_kinds.kind_of("", name) is None] == []


@pytest.mark.parametrize("table", [aten_kinds, onnx_kinds])
def test_no_op_has_two_kinds(table):
    names = " ".join(table._NAMES.values()).split()
    assert len(names) == len(set(names))


def views_of(model, *args):
    program = exported(model, *args, dynamic_shapes=first_axis_dynamic(args))
    return [analysis.facts.view for analysis in analyses_of(program, args)]


def test_the_nodes_of_one_op_are_one_group():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.SiLU()), torch.randn(2, 5, 4)
    groups = analyses_of(exported(model, x), (x,))[0].groups
    found = {
        groups.ids[group]: (group.kind, group.work, [op.name for op in groups.members[group]])
        for group in groups.candidates
    }
    assert found == {
        ("0", "linear#1"): (Kind.PRODUCT, 2 * 5 * 4 * 3, ["Transpose", "MatMul", "Add"]),
        ("1", "silu#1"): (Kind.SQUASH, 0, ["Sigmoid", "Mul"]),
    }


PRODUCTS = {
    "matmul": torch.matmul,
    "mm": torch.mm,
    "linear": lambda a, b: F.linear(a, b.t()),
    "inner": lambda a, b: torch.inner(a, b.t()),
    "einsum": lambda a, b: torch.einsum("...k,kn", a, b),
    "tensordot": lambda a, b: torch.tensordot(a, b, 1),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_has_its_work_its_weight_and_its_summed_axis(name):
    layer = nn.Linear(3, 4, bias=False)
    model = Function(lambda x: PRODUCTS[name](x, model.layer.weight))
    model.layer = layer
    for view in views_of(model, torch.randn(5, 4)):
        (op,) = (op for op in view.ops if op.kind is Kind.PRODUCT)
        assert (op.work, list(op.reduced), op.is_learned_layer) == (5 * 4 * 3, [4], True)
        assert [len(op.given_as(role)) for role in (Role.DATA, Role.WEIGHT)] == [1, 1]


def test_a_contrib_op_has_a_kind_and_roles_of_its_own():
    text = """g (float[1,2,4] x, float[4,12] w, float[12] b, float[1,1,2,2] m) => (float[1,2,4] y)
        { y = com.microsoft.Attention<num_heads=1>(x, w, b, "", "", m) }"""
    (op,) = GraphView(from_proto(parse_graph(text))).candidates
    assert op.kind is Kind.FUSED and op.given_as(Role.MASK)[0].origin.op == "m"


def written_out_softmax(x):
    exponentials = (x - x.amax(-1, keepdim=True)).exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


SPELLINGS = {
    "product": list(PRODUCTS.values()),
    "subtract": [torch.sub, torch.subtract, lambda a, b: torch.rsub(b, a)],
    "multiply": [torch.mul, torch.multiply],
    "divide": [torch.div, torch.divide, torch.true_divide],
    "softmax": [
        lambda x: x.softmax(-1),
        lambda x: torch.special.softmax(x, -1),
        written_out_softmax,
    ],
    "sigmoid": [torch.sigmoid, torch.special.expit],
    "norm": [
        lambda x: F.rms_norm(x, (8,), eps=1e-3),
        lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt(),
        lambda x: x / ((x * x).mean(-1, keepdim=True) + 1e-3).sqrt(),
    ],
}
# Each takes the spellings, its weight, an activation [length, 8] and a mask [length, 1].
BLOCKS = {
    "layer": lambda f, w, x, keep: f["product"](x, w),
    "loud layer": lambda f, w, x, keep: f["norm"](f["product"](f["multiply"](x, 1e5), w)),
    "gate": lambda f, w, x, keep: f["multiply"](x, f["sigmoid"](f["product"](x, w))),
    "attention": lambda f, w, x, keep: f["product"](
        f["softmax"](f["subtract"](f["product"](x, x.t()), f["multiply"](1 - keep.t(), 1e9))), x
    ),
    "covariance": lambda f, w, x, keep: f["product"](
        x, f["divide"](f["product"](x.t(), x), x.shape[0])
    ),
    "phase": lambda f, w, x, keep: f["multiply"](f["product"](f["norm"](x), w), 30).sin(),
}


class Block(nn.Module):
    def __init__(self, kind, spelling):
        super().__init__()
        self.kind, self.spelling, self.weight = kind, spelling, nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, x, keep):
        return BLOCKS[self.kind](self.spelling, self.weight, x, keep)


class Blocks(nn.ModuleList):
    def forward(self, x, keep):
        for block in self:
            x = block(x, keep)
        return x


def plan_of(kinds, spelling):
    """What does not hang on the number of ops: the products in half, and each module's reasons."""
    torch.manual_seed(0)
    model = Blocks(Block(kind, spelling) for kind in ("layer", *kinds, "layer")).eval()
    sample, axes = (torch.randn(6, 8), torch.ones(6, 1)), [{0: torch.export.Dim.AUTO}] * 2
    lowered = tdp.lower_precision(model, torch.float16, [sample], 10, dynamic_shapes=axes)
    report, weights = tdp.explain(lowered), lowered.state_dict.values()
    hazards = {
        (module, word)
        for (module, _), why in report.plan.float32.items()
        for word in ("mask", "dynamic axis", "periodic", "values reach")
        if word in why
    }
    return round(report.lowering.matmul_share, 6), [weight.dtype for weight in weights], hazards


@settings(max_examples=settings.default.max_examples // 4)
@given(
    st.lists(st.sampled_from(list(BLOCKS)), min_size=2, max_size=3),
    st.fixed_dictionaries({name: st.sampled_from(forms[1:]) for name, forms in SPELLINGS.items()}),
)
def test_a_respelled_program_gets_the_same_plan(kinds, spelling):
    assert plan_of(kinds, spelling) == plan_of(kinds, {k: v[0] for k, v in SPELLINGS.items()})

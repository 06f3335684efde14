import pytest
import torch
from helpers import aten, half, ints, randn
from listings import draft_of, fx_listing, lines
from torch.multiprocessing.reductions import StorageWeakRef

from torch_dtype_passes import Rule
from torch_dtype_passes.fx.nodes import arguments_of, dtype_of, op_of
from torch_dtype_passes.fx.passes.promote import Policy, promote


def promoted(function, *args, opmath=False, rules=None):
    """Also checks that operands share a dtype, and that each new node has a value of its own."""
    draft, policy = draft_of(function, *args), Policy.of(opmath, rules, None)
    old = set(draft.root.graph.nodes)
    promote(draft, policy)
    nodes = [node for node in draft.root.graph.nodes if dtype_of(node)]
    for node in nodes:
        if rule := policy.rules.get(op_of(node)):
            assert len({dtype_of(arguments_of(node).get(n)) for n in rule.operands} - {None}) <= 1
    storages = [StorageWeakRef(node.meta["val"].untyped_storage()) for node in nodes]
    assert all(n in old or storages.count(s) == 1 for n, s in zip(nodes, storages, strict=True))
    return fx_listing(draft.root.graph)


def test_operands_take_the_promoted_dtype():
    assert promoted(lambda x, n, m: (x + n, x > m), randn(2), ints(1, 2), ints(3, 4)) == lines("""
        %0 float16 = cast(b)  # promotion
        %1 float16 = add(a, %0)
        %2 float16 = cast(c)  # promotion
        %3 bool = gt(a, %2)
        return %1, %3""")


def test_a_scalar_widens_only_the_ops_that_read_it_in_float32():
    assert promoted(lambda x: (x / 1e5, x + 1e5), randn(2)) == lines("""
        %0 float32 = cast(a)  # safety
        %1 float32 = div(%0, 100000.0)
        %2 float16 = cast(%1)  # safety
        %3 float16 = add(a, inf)
        return %2, %3""")


def test_opmath_skips_ops_that_only_move_values():
    assert promoted(lambda x: x.tanh().flip(0), randn(2), opmath=True) == lines("""
        %0 float32 = cast(a)  # opmath
        %1 float32 = tanh(%0)
        %2 float16 = cast(%1)  # opmath
        %3 float16 = flip(%2, [0])
        return %3""")


def test_a_decomposition_is_inlined_for_each_call():
    listing = promoted(
        lambda x: torch.nn.functional.softshrink(torch.nn.functional.softshrink(x)), randn(2)
    )
    assert listing == lines("""
        %0 float16 = clamp(a, -0.5, 0.5)
        %1 float16 = sub(a, %0)
        %2 float16 = clamp(%1, -0.5, 0.5)
        %3 float16 = sub(%1, %2)
        return %3""")


def test_an_in_place_op_in_a_wider_dtype_becomes_a_copy():
    assert promoted(lambda x, y: x.add_(y), randn(2), torch.ones(2)) == lines("""
        %0 float32 = cast(a)  # promotion
        %1 float32 = add(%0, b)
        %2 float16 = cast(%1)  # promotion
        %3 float16 = copy_(a, %2)
        return %3""")


@pytest.mark.filterwarnings("ignore:indexing with dtype")
def test_uint8_indices_are_a_mask_where_the_row_says_so():
    args = randn(2), ints(1, 0, dtype=torch.uint8), half(3)
    assert (
        promoted(lambda x, m, y: x.index_put([m], y), *args)[0] == "%0 bool = cast(b)  # promotion"
    )


def test_softmax_with_cudas_float32_result():
    with torch.device("meta"):
        listing = promoted(lambda x: aten._softmax(x, 0, True), half(1, 2))
    assert listing == [
        "%0 float32 = cast(a)  # model",
        "%1 float32 = softmax(%0, 0, float32)",
        "return %1",
    ]


@torch.library.custom_op("transforms::index_rows", mutates_args=())
def index_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return table[rows.long()]


@torch.library.custom_op("transforms::span", mutates_args=())
def span(
    start: torch.Tensor,
    end: torch.Tensor,
    rounding_mode: str,
    out_int32: bool,
    half_to_float: bool,
    dtype: str,
) -> torch.Tensor:
    return end - start


index_rows.register_fake(lambda table, rows: table[rows.long()])
span.register_fake(lambda start, end, *_: end - start)


def test_a_custom_ops_name_means_nothing():
    rules = {torch.ops.transforms.index_rows: Rule("table", indices="rows")}
    assert promoted(index_rows, randn(3), ints(2, 0, dtype=torch.uint8), rules=rules) == lines("""
        %0 int64 = cast(b)  # promotion
        %1 float16 = index_rows(a, %0)
        return %1""")


def test_a_custom_ops_argument_names_mean_nothing():
    rules = {torch.ops.transforms.span: Rule(("start", "end"))}
    listing = promoted(
        lambda *xs: span(*xs, "floor", True, True, "s"), ints(1, 2), randn(2), rules=rules
    )
    assert listing == lines("""
        %0 float16 = cast(a)  # promotion
        %1 float16 = span(%0, b, floor, True, True, s)
        return %1""")


def test_a_variant_gives_the_rule_for_each_call():
    def variant(rule, arguments):
        return Rule(rule.operands, hazard="step") if arguments["rounding_mode"] == "up" else rule

    def function(x):
        return span(x, x, "up", False, False, ""), span(x, x, "none", False, False, "")

    rules = {torch.ops.transforms.span: Rule(("start", "end"), variant=variant)}
    dtypes = [
        line.split()[1] for line in promoted(function, randn(2), rules=rules) if "span" in line
    ]
    assert dtypes == ["float32", "float16"]

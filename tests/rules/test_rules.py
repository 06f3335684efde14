import itertools
import math

import pytest
import torch
from helpers import DTYPES, OLDEST_TORCH, aten
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from torch_dtype_passes import Rule
from torch_dtype_passes.compat.operators import aten_ops
from torch_dtype_passes.rules import lattice
from torch_dtype_passes.rules.plan import plan_call
from torch_dtype_passes.rules.promotion import promoted_dtype
from torch_dtype_passes.rules.schemas import parameters, unbind, written_arguments
from torch_dtype_passes.rules.table import EXEMPT, RULES

ALL_DTYPES = [*DTYPES, torch.complex64, torch.complex128]
OPERANDS = [
    *(torch.ones(shape, dtype=dtype) for dtype in ALL_DTYPES for shape in ((2,), ())),
    *(True, 2, 2.5, 2j),
]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_the_whole_promotion_table_is_result_type():
    for a, b in itertools.product(OPERANDS, repeat=2):
        got = promoted_dtype(Rule(("a", "b")), {"a": a, "b": b}, torch.float32)
        assert got == torch.result_type(a, b), (a, b)


def test_every_pointwise_and_reduction_op_has_a_rule_or_a_reason():
    tags = {getattr(torch.Tag, name, None) for name in ("pointwise", "reduction")}
    tagged = [op for op in aten_ops() if tags.intersection(op.tags)]
    assert len(tagged) > (400 if OLDEST_TORCH else 500)  # It has no tag for reductions.
    assert [op for op in tagged if op not in RULES and not EXEMPT.get(op)] == []
    assert not EXEMPT.keys() & RULES.keys()


# Arguments without a default, by name and then by type.
BY_NAME = {
    "dim": 0,
    "dims": [0],
    "dim0": 0,
    "dim1": 1,
    "k": 1,
    "n": 1,
    "p": 1,
    "ord": 2,
    "reduction": 1,
    "size": [2, 2],
    "shape": [4],
    "sizes": [1, 2],
    "stride": [1],
    "split_sizes": [1, 1],
    "split_size": 1,
    "normalized_shape": [2],
    "equation": "ij,jk",
    "pad": [1, 1],
    "reduce": "sum",
    "start": 0,
    "end": 1,
    "repeats": [1, 1],
    "shifts": [1],
    "dimension": 0,
    "source": 0,
    "rounding_mode": "floor",
    "dims_self": [0],
    "dims_other": [0],
    "eps": 0.1,
    "axis0": 0,
    "ignore_index": -100,
    "dtype": torch.float64,
    "device": "cpu",
    "indices": [1],
}
BY_TYPE = {"int": 1, "float": 0.5, "bool": False, "number": 1, "List[int]": [1]}
# Calls that need more than 2x2 tensors.
IMAGE, VOLUME = (2,) * 4, (2,) * 5
SHAPES = [(2, 2), (2,), (2, 2, 2), IMAGE, VOLUME, ()]
VECTORS = "weight bias running_mean running_var vec vec1 vec2 index target".split()
SPECIAL = {
    "permute": {"dims": [1, 0]},
    "split": {"split_size": [1, 1]},
    "as_strided": {"stride": [1, 1]},
    "unfold": {"size": 1},
    "repeat_interleave": {"repeats": 1},
    "select": {"index": 0},
    "select_scatter": {"src": (2,), "index": 0},
    "diagonal_scatter": {"src": (2,)},
    "index_reduce": {"reduce": "prod"},
    "addmv": {"self": (2,)},
    "cross": {"self": (3,), "other": (3,)},
    "linalg_cross": {"self": (3,), "other": (3,)},
    "addbmm": {"self": (2, 2)},
    "bilinear": {"weight": (2, 2, 2)},
    "bucketize": {"boundaries": (2,)},
    "masked_fill": {"value": ()},
    "fill": {"value": ()},
    "index_fill": {"value": ()},
    "native_group_norm": {"N": 2, "C": 2, "HxW": 1},
    "scatter": {"reduce": "add"},
    "_native_batch_norm_legit": {"training": True},
    "col2im": {"self": (1, 1, 1)},
    "grid_sampler_3d": {"input": VOLUME, "grid": (2, 2, 2, 2, 3)},
    "grid_sampler": {"input": IMAGE, "grid": IMAGE},
}


def int8(*shape):
    return torch.ones(shape, dtype=torch.int8)


def bags(dtype):
    indices = torch.zeros(1, dtype=torch.int64)
    options = (False, 0, False, None, False, None)
    return torch.ones(2, 2, dtype=dtype), indices, indices, *options


# Calls whose operands have dtypes of their own, as positional arguments.
WRITTEN_OUT = {
    "_int_mm": lambda dtype: (int8(32, 8), int8(8, 8)),
    "_weight_int8pack_mm": lambda dtype: (
        torch.ones(2, 32, dtype=dtype),
        int8(32, 32),
        torch.ones(32, dtype=dtype),
    ),
    "embedding_bag": bags,
    "_grouped_mm": lambda dtype: (torch.ones(2, 8, 8, dtype=dtype),) * 2,
    **dict.fromkeys(
        ("linalg_inv", "inverse", "linalg_cholesky", "cholesky"),
        lambda dtype: (torch.eye(2).to(dtype),),
    ),
    "linalg_solve": lambda dtype: (torch.eye(2).to(dtype),) * 2,
    "lu_unpack": lambda dtype: (torch.eye(2).to(dtype), torch.ones(2, dtype=torch.int32)),
    "linalg_lu_solve": lambda dtype: (
        torch.eye(2).to(dtype),
        torch.ones(2, dtype=torch.int32),
        torch.eye(2).to(dtype),
    ),
}


def example_arguments(op, rule, dtypes, shape, vectors):
    name, rank = op.overloadpacket.__name__, max(len(shape) - 2, 1)
    if name in WRITTEN_OUT:
        return dict(zip(parameters(op), WRITTEN_OUT[name](dtypes[0]), strict=False))
    dtypes = itertools.cycle(dtypes)
    arguments = {}
    for p in parameters(op).values():
        special = SPECIAL.get(name, {}).get(p.name)
        is_vector = vectors and p.name in VECTORS and not (p.name == "weight" and "conv" in name)
        own = special if isinstance(special, tuple) else (2,) if is_vector else shape
        is_typed = p.name in rule.operands or p.name in rule.followers
        if p.name in ("mask", "condition"):
            arguments[p.name] = torch.ones(shape, dtype=torch.bool)
        elif (
            "Tensor" in p.type
            and not is_typed
            and (p.name in rule.indices or "ind" in p.name or p.name in ("target", "repeats"))
        ):
            index = torch.ones(own, dtype=torch.int64)
            arguments[p.name] = [index] if "List" in p.type else index
        elif "Tensor" in p.type and (is_typed or "Optional" not in p.type):
            make = lambda: torch.ones(own, dtype=next(dtypes))  # noqa: B023, E731
            arguments[p.name] = [make(), make()] if "List" in p.type else make()
        elif is_typed and "number" in p.type:
            arguments[p.name] = next(dtypes).is_floating_point * 0.5 or 1
        elif p.name == "padding" and "_pad" in name:
            arguments[p.name] = [1, 1] * int(name[-2])
        elif (
            p.name
            in ("kernel_size", "output_size", "dilation", "stride", "padding", "output_padding")
            and "List" in p.type
            and special is None
        ):
            arguments[p.name] = [int("padding" not in p.name)] * (2 if "col" in name else rank)
        elif not next(a for a in op._schema.arguments if a.name == p.name).has_default_value():
            value = (
                BY_NAME.get(p.name) if special is None or isinstance(special, tuple) else special
            )
            is_list = "List" in p.type
            if p.name == "padding":
                value = "valid"
            elif value is None or (isinstance(value, list) and not is_list):
                value = None if "Optional" in p.type else BY_TYPE.get(p.type)
            arguments[p.name] = [value] if is_list and isinstance(value, int) else value
    return arguments


def accepted_calls(op, rule):
    """Calls in many dtype mixes that the real op accepts, with the dtypes that it returns."""
    mixes = [[d] for d in DTYPES] + [[torch.complex64]]
    mixes += map(
        list, itertools.permutations([torch.bool, torch.int32, torch.float16, torch.float32], 2)
    )

    def run(arguments):
        args, kwargs = unbind(op, arguments)
        try:
            return [result.dtype for result in pytree.tree_leaves(op(*args, **kwargs))]
        except (RuntimeError, IndexError, TypeError, ValueError):
            return None

    for shape, vectors in itertools.product(SHAPES, (False, True)):
        if any(
            run(example_arguments(op, rule, [d], shape, vectors))
            for d in (torch.float32, torch.int32)
        ):
            calls = [example_arguments(op, rule, mix, shape, vectors) for mix in mixes]
            if "dtype" in parameters(op):
                calls += [call | {"dtype": torch.float64} for call in calls]
            return [(call, dtypes) for call in calls if (dtypes := run(call))]
    return []


@pytest.mark.filterwarnings("ignore")
def test_every_rule_gives_the_dtypes_of_the_real_op():
    wrong, untested = {}, []
    for op, rule in RULES.items():
        if written_arguments(op):  # These share the rule of their functional form.
            continue
        calls = accepted_calls(op, rule)
        untested += [] if calls else [str(op)]
        for arguments, dtypes in calls:
            plan = plan_call(rule, arguments, len(dtypes))
            if plan and any(
                ours not in (None, real) for ours, real in zip(plan.results, dtypes, strict=True)
            ):
                wrong[str(op)] = (
                    [getattr(v, "dtype", v) for v in arguments.values()],
                    plan.results,
                    dtypes,
                )
    assert wrong == {}
    assert untested == []


def test_in_place_and_out_forms_share_the_rule():
    assert RULES[aten.add_.Tensor] == RULES[aten.add.out] == RULES[aten.add.Tensor]
    assert RULES[aten.__iand__.Tensor] == RULES[aten.__and__.Tensor]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(DTYPES, repeat=2)))
def test_a_cast_is_lossless_exactly_when_awkward_values_survive_it(source, target):
    if source == torch.bool:
        values = [0, 1]
    elif source.is_floating_point:
        info = torch.finfo(source)
        values = [info.max, info.min, info.tiny * info.eps, 1 + info.eps]
    else:
        values = [torch.iinfo(source).min, torch.iinfo(source).max, torch.iinfo(source).max - 2]
    tensor = torch.tensor(values, dtype=source)
    assert lattice.is_lossless(source, target) == (tensor.to(target).tolist() == tensor.tolist())


@settings(max_examples=500)
@given(st.floats(allow_nan=False), st.integers(-(2**63), 2**63 - 1), st.sampled_from(DTYPES))
def test_numbers_convert_as_in_eager(real, integer, dtype):
    number, source = (real, torch.float64) if dtype.is_floating_point else (integer, torch.int64)
    assert (
        lattice.convert_number(number, dtype) == torch.tensor(number, dtype=source).to(dtype).item()
    )


@pytest.mark.parametrize(
    ("number", "held"), [(0, True), (65504, True), (1e5, False), (1e-5, False), (-math.inf, True)]
)
def test_which_numbers_float16_holds(number, held):
    assert lattice.holds(torch.float16, number) == held


def test_float8_is_never_promoted():
    float8 = torch.ones(2).to(torch.float8_e4m3fn)
    assert plan_call(RULES[aten.mul.Tensor], {"self": float8, "other": torch.ones(())}) is None
    assert (
        plan_call(RULES[aten.cat.default], {"tensors": [float8, float8]}, opmath=True).converted
        == ()
    )


def test_a_rule_rejects_unknown_kinds():
    with pytest.raises(ValueError, match="int_to_float"):
        Rule(("x",), promotion="upcast")

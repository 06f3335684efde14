import pytest
import torch
from helpers import randn
from listings import draft_of, fx_listing, lines

from torch_dtype_passes.fx.passes.resolve_autocast import resolve_autocast

X = torch.randn(2, 2)


def resolved(draft):
    """Also checks that each op gives its recorded dtype with autocast off."""
    resolve_autocast(draft)
    graph = draft.root.graph
    run = torch.fx.Interpreter(draft.root, garbage_collect_values=False, graph=graph)
    run.run(*draft.example_inputs[0], enable_io_processing=False)
    for node, value in run.env.items():
        assert not torch.is_tensor(value) or value.dtype == node.meta["val"].dtype
    return fx_listing(graph)


def test_a_region_becomes_casts_and_each_value_is_cast_once():
    def function(a, b):
        with torch.autocast("cpu", dtype=torch.float16):
            return a @ b, b @ b

    assert resolved(draft_of(function, X, X.clone())) == lines("""
        %0 float16 = cast(a)  # autocast
        %1 float16 = cast(b)  # autocast
        %2 float16 = matmul(%0, %1)
        %3 float16 = matmul(%1, %1)
        return %2, %3""")


def test_autocast_around_the_export_has_no_region():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        draft = draft_of(lambda a: torch.prod(a @ a), X)
    assert resolved(draft) == lines("""
        %0 bfloat16 = cast(a)  # autocast
        %1 bfloat16 = matmul(%0, %0)
        %2 float32 = cast(%1)  # autocast
        %3 float32 = prod(%2)
        return %3""")


@pytest.mark.parametrize(("dtype", "enabled"), [(torch.float32, False), (torch.float64, True)])
def test_what_autocast_leaves_alone_gets_no_cast(dtype, enabled):
    def function(a):
        with torch.autocast("cpu", enabled=enabled):
            return a @ a

    listing = resolved(draft_of(function, randn(2, 2, dtype=dtype)))
    assert listing == [f"%0 {str(dtype)[6:]} = matmul(a, a)", "return %0"]

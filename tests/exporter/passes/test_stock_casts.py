"""The two passes that read what FX node an ONNX node came from."""

import pytest
import torch
from helpers import KEY, aten
from listings import check_pass, parse

from torch_dtype_passes.exporter.passes.copy_fx_notes import CopyFxNotes
from torch_dtype_passes.exporter.passes.remove_stock_upcasts import RemoveStockUpcasts

STOCK_CAST = torch.ops.prims.convert_element_type.default


def comparison(fx_cast, number=0.5, **meta):
    """``x_half.float() > number``, whose Cast came from an FX node with this target."""
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    cast = graph.call_function(fx_cast, (x, torch.float32))
    x.meta["val"], cast.meta = torch.ones(2).half(), {"val": torch.ones(2), **meta}
    model = parse(f"""g (float16[2] x) => (bool[2] y) {{
        wide = Cast<to = 1>(x)
        number = Constant<value = float {{{number}}}>()
        y = Greater(wide, number) }}""")
    model.graph[0].meta["node"] = cast
    return model


@pytest.mark.parametrize(
    ("target", "meta", "reason"),
    [
        (aten.to.dtype, {}, "model"),
        (aten.to.dtype, {"custom": {KEY: "safety"}}, "safety"),
        (STOCK_CAST, {"torch_fn": ("gt_1", "method_descriptor.gt")}, "opmath"),
        (aten.gt.Scalar, {}, "lowering"),
    ],
)
def test_a_cast_takes_the_reason_of_its_fx_node(target, meta, reason):
    check_pass(
        CopyFxNotes(),
        comparison(target, **meta),
        f"""
        %0 float32 = Cast(x)  # {reason}
        %1 bool = Greater(%0, 0.5)
        return %1""",
    )


def test_a_stock_upcast_is_bypassed():
    check_pass(
        RemoveStockUpcasts(),
        comparison(STOCK_CAST),
        """
        %0 float32 = Cast(x)
        %1 bool = Greater(x, 0.5)
        return %1""",
    )


@pytest.mark.parametrize(("target", "number"), [(aten.to.dtype, 0.5), (STOCK_CAST, 4097.0)])
def test_the_models_upcast_stays_and_so_does_one_that_changes_the_answer(target, number):
    check_pass(
        RemoveStockUpcasts(),
        comparison(target, number),
        f"""
        %0 float32 = Cast(x)
        %1 bool = Greater(%0, {number:g})
        return %1""",
    )

"""Gives an input the plain sizes that its trace fixed, as ``len(x)`` under ``Dim.AUTO`` does.

    x: float32[Sym(5), 4]       ->      x: float32[5, 4]

The exporter would write a dynamic axis with the name "5", for which a runtime takes any size.
"""

import torch

from ...compat.fakes import fake_mode_of
from ...compat.symbols import expression
from ..draft import Draft


def state_fixed_sizes(draft: Draft) -> None:
    for node in draft.root.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and any(map(_is_fixed, value.shape)):
            layout = (
                [int(expression(n)) if _is_fixed(n) else n for n in numbers]
                for numbers in (value.shape, value.stride())
            )
            with fake_mode_of(value):
                node.meta["val"] = torch.empty_strided(
                    *layout, dtype=value.dtype, device=value.device
                )


def _is_fixed(size: object) -> bool:
    return isinstance(size, torch.SymInt) and bool(expression(size).is_number)

"""An LSTM with ``proj_size``, as ONNX's LSTM without one.

The projection moves into the recurrent weights, so the op carries the state from before it. The
first state is known only after it, and so comes in as more input to the first step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.fake_kernels import whole_lstm
from ..rules.schemas import aten
from .registry import corrects


def _is_projected(arguments: Any) -> bool:
    return arguments["hx"][0].shape[-1] != arguments["hx"][1].shape[-1]


def _one_direction(
    x: Tensor, state: Tensor, cell: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    of_input, of_state, *biases, projection = weights
    x = torch.cat([x, aten.constant_pad_nd(state, [0, 0, 0, 0, 0, x.shape[0] - 1])], -1)
    plain = [torch.cat([of_input, of_state], 1), of_state @ projection, *biases]
    options = bool(biases), 1, 0.0, False, False, False
    wide, _, cell = whole_lstm(x, [torch.zeros_like(cell), cell], plain, *options)
    return torch.nn.functional.linear(wide, projection), cell


@corrects(aten.lstm.input, dtypes=None, when=_is_projected)
def projected_lstm(
    x: Tensor,
    hx: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    x, each = x.transpose(0, 1) if batch_first else x, 5 if has_biases else 3
    states: list[Tensor] = []
    cells = []
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, True) if layer and train and dropout else x, []
        for is_reversed in (False, True)[: 1 + bidirectional]:
            n = len(states)
            state, cell = (aten.slice(first, 0, n, n + 1) for first in hx)
            own = weights[n * each : (n + 1) * each]
            output, cell = _one_direction(x.flip(0) if is_reversed else x, state, cell, own)
            outputs.append(output.flip(0) if is_reversed else output)
            states.append(aten.slice(output, 0, -1))
            cells.append(cell)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, torch.cat(states), torch.cat(cells)

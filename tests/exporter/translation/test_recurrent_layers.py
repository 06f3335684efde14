"""A recurrent layer at other lengths than the example's."""

import pytest
import torch
from helpers import CPU, DYNAMIC, assert_right, check_calls, module_of, randn, relative_error
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.compat.onnx_exporter import stock_capture

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.13", reason="An older capture can fix the length."),
    pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:The tensor attributes"),
]
F32 = torch.float32


class Tagger(nn.Module):
    """With ``writes``, it takes the route through a retrace."""

    def __init__(self, kind, writes=False, **options):
        super().__init__()
        self.layer, self.writes = kind(3, 5, **options), writes
        self.eval().requires_grad_(False)

    def forward(self, x):
        scores, states = self.layer(x)
        if self.writes:
            scores = scores * 2
            scores[..., 0] = 1
        return scores.transpose(0, 1).flatten(0, 1), states


def sequences(dtype):
    # The first two have as many steps in all, so that a fixed reshape would not even fail.
    return [randn(*sizes, 3, dtype=dtype) for sizes in ((6, 3), (9, 2), (1, 1))]


@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [
        (nn.LSTM, {}, torch.float16),
        (nn.GRU, {"writes": True, "batch_first": True, "num_layers": 2}, F32),
        (nn.LSTM, {"proj_size": 2, "bidirectional": True}, F32),
        (nn.RNN, {"bidirectional": True, "num_layers": 2}, F32),
        (nn.RNN, {"nonlinearity": "relu", "bias": False, "batch_first": True}, torch.float16),
        (nn.RNN, {"writes": True}, F32),
    ],
)
def test_the_length_stays_dynamic(kind, options, dtype):
    check_calls(Tagger(kind, **options).to(dtype), *sequences(dtype))


def test_an_earlier_static_export_does_not_fix_the_length():
    model, calls = Tagger(nn.GRU), sequences(F32)
    torch.export.export(model, (calls[0],))
    program = tdp.export(model, (calls[0],), dynamic_shapes=({0: "time", 1: "batch"},), target=CPU)
    assert_right(program, model(calls[1]), (calls[1],))


def test_lowering_keeps_the_length_dynamic():
    model, (*samples, unseen) = Tagger(nn.LSTM, writes=True), sequences(F32)
    program = tdp.export(tdp.lower_precision(model, torch.float16, samples), target=CPU)
    assert relative_error(program(unseen)[0], model(unseen)[0]) < 1e-2


def test_the_drop_in_path_names_export():
    program = stock_capture(Tagger(nn.GRU), (sequences(F32)[0],), {}, ({0: DYNAMIC},), False)
    with pytest.raises(tdp.DtypeError, match=r"aten\.gru.*'layer'.*fix the length.*\.export"):
        tdp.promote_types(program)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_packed_sequence_gets_a_way_out(kind):
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.layer(packed)[0])[0]

    with pytest.raises(tdp.DtypeError, match=r"pack_padded_sequence.*one sequence at a time"):
        tdp.export(
            module_of(forward, layer=kind(3, 5)), (randn(7, 2, 3).float(), torch.tensor([7, 5]))
        )

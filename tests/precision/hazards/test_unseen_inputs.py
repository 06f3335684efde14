"""The ends of a model, and what else breaks only on inputs that are unlike the samples."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function
from torch import nn

import torch_dtype_passes as tdp
from benchmarks.measures import strict_error
from torch_dtype_passes.runtime.strict_runner import StrictRunner

HALF, AUTO = torch.float16, torch.export.Dim.AUTO


def with_layer(function, layer):
    model = Function(lambda *args: function(model.layer, *args))
    model.layer = layer
    return model


def assert_holds(model, sample, other, **options):
    program = tdp.export(tdp.lower_precision(model, HALF, [sample], **options))
    for args in (sample, other):
        assert strict_error(program.model, args, model(*args)) <= 1e-2
    return tdp.explain(program)


@pytest.mark.parametrize(
    ("subtract", "softmax"), [(torch.sub, torch.special.softmax), (torch.subtract, F.softmax)]
)
def test_a_mask_by_another_name(subtract, softmax):
    model = Function(lambda x, keep: softmax(subtract(x @ x.T / 8, (1 - keep) * 1e9), -1) @ x)
    x, padded = torch.randn(6, 8), (torch.arange(6) < 4).float()[:, None]
    assert_holds(model, (x, torch.ones(6, 1)), (x, padded))


@pytest.mark.filterwarnings("ignore:lower_precision runs nothing")
def test_a_sum_over_a_dynamic_axis_as_a_linear():
    model, samples = Function(lambda x: F.linear(x.T, x.T) / x.shape[0]), torch.randn(20000, 4) + 3
    assert_holds(model, (samples[:16],), (samples,), dynamic_shapes=(({0: AUTO},),))


def test_a_softmax_that_is_written_out_without_its_maximum():
    def attend(layer, x):
        weights = (layer(x) @ x.T).exp()
        return layer(weights / weights.sum(-1, keepdim=True) @ x)

    x = torch.randn(6, 8)
    assert_holds(with_layer(attend, nn.Linear(8, 8)), (x / 2,), (x * 3,))


def test_class_numbers_beside_boxes():
    def detections(boxes, logits):
        score, label = logits.sigmoid().max(-1, keepdim=True)
        return torch.cat([boxes * 600, score, label.float()], -1)

    sample = torch.rand(30, 4), torch.randn(30, 4585) + torch.eye(4585)[-30:] * 9 - 7
    program = tdp.export(tdp.lower_precision(Function(detections), HALF, [sample]))
    assert torch.equal(StrictRunner(program.model)(*sample)[0][:, -1], detections(*sample)[:, -1])


def test_the_warp_of_a_wider_frame():
    def warp(flow, image, grid):
        moved = grid + flow(image).permute(0, 2, 3, 1) * 1e-2
        return F.grid_sample(image, moved, align_corners=True)

    def frame(width):
        grid = F.affine_grid(torch.eye(2, 3)[None], (1, 1, 4, width), align_corners=True)
        return torch.rand(1, 1, 4, width), grid

    shapes = (({3: AUTO}, {2: AUTO}),)
    assert_holds(with_layer(warp, nn.Conv2d(1, 2, 1)), frame(16), frame(960), dynamic_shapes=shapes)


def test_the_log_mel_of_a_loud_tone():
    window, bands = torch.hann_window(256), torch.rand(129, 16) / 64

    def classify(head, wave):
        spectrum = torch.view_as_real(torch.stft(wave, 256, window=window, return_complex=True))
        return head((spectrum.square().sum(-1).T @ bands + 1e-10).log())

    model, tone = with_layer(classify, nn.Linear(16, 4)), torch.sin(torch.arange(2048) * 0.49) * 5
    report = assert_holds(model, (torch.randn(2048),), (tone,))
    assert list(report.kept_float32) == [""]


def test_durations_that_decide_a_length_stay_in_float32():
    def speak(layers, x):
        return layers[1](x).repeat_interleave(layers[0](x).exp().mul(4).ceil().long()[:, 0], dim=0)

    model = with_layer(speak, nn.ModuleList([nn.Linear(16, 1), nn.Linear(16, 16)]))
    kept = tdp.explain(tdp.lower_precision(model, HALF, [torch.randn(5, 16)])).kept_float32
    assert "ceil" in kept["layer.0"][0] and "layer.1" not in kept


@pytest.mark.parametrize("bias", [False, True])
def test_a_batch_norm_is_folded_before_its_layers_weights_are_rounded(bias):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=bias), nn.BatchNorm2d(8)).eval()
    for tensor in (*model[1].parameters(), model[1].running_mean, model[1].running_var):
        tensor.data.uniform_(0.5, 2)
    before, x = {k: v.clone() for k, v in model.state_dict().items()}, torch.randn(2, 3, 6, 6)
    program = tdp.export(tdp.lower_precision(model, HALF, [x]))
    (conv,) = (node for node in program.model.graph if node.op_type == "Conv")
    exact = torch.nn.utils.fuse_conv_bn_eval(model[0], model[1]).weight.detach()
    stored = torch.tensor(conv.inputs[1].const_value.numpy())
    assert (stored == exact.half()).float().mean() > 0.95
    assert strict_error(program.model, (x,), model(x)) < 1e-3
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

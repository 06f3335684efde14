"""Every op on autocast's lists, and composites that reach one, against what autocast really does.

On the CPU that is eager. CUDA's autocast runs on fake tensors: a trace below it holds every cast
that it makes, and is replayed on the CPU. No test here has run on a GPU.
"""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, OLDEST_TORCH, TOLERANCES, Function, assert_right, aten, copies, randn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import torch_dtype_passes as tdp
from benchmarks.conformance.call import Call
from benchmarks.conformance.cuda_autocast import available, fakes, on_the_cpu, traced
from torch_dtype_passes.compat.operators import aten_ops

F16, F32 = torch.float16, torch.float32
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _cuda_autocast_without_a_gpu():
    with available():
        yield


def autocast(function, device):
    def inside(*args):
        with torch.autocast(device, dtype=F16):
            return pytree.tree_leaves(function(*args))

    return inside


def truth(function, args, device):
    inside = autocast(function, device)
    return (inside if device == "cpu" else traced(inside, args))(*copies(args))


def captured(function, args, device, around):
    module = Function(function if around else autocast(function, device))
    with torch.autocast(device, dtype=F16) if around else contextlib.nullcontext():
        return torch.export.export(module, args if device == "cpu" else fakes(args))


def assert_resolved(function, args, device, around=False):
    """With its casts written out, and no autocast, the program gives autocast's answer."""
    want = truth(function, args, device)
    module = captured(function, args, device, around).module(check_guards=False)
    promoted = tdp.PromoteTypes()(module).graph_module
    assert "wrap_with_autocast" not in {
        getattr(n.target, "__name__", "") for n in promoted.graph.nodes
    }
    got = pytree.tree_leaves(on_the_cpu(promoted)(*copies(args)))
    for ours, eager in zip(got, want, strict=True):
        # A float32 result is held to float32, so that one missing cast shows.
        tolerance = 4 * TOLERANCES.get(eager.dtype.to_real(), 0)
        size = (
            eager[eager.isfinite()].abs().max().item()
            if tolerance and eager.isfinite().any()
            else 0
        )
        torch.testing.assert_close(
            ours, eager, rtol=tolerance, atol=tolerance * size, equal_nan=True
        )


def listed(device):
    key = f"Autocast{device.upper()}"
    ops = (
        op for op in aten_ops() if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    )
    return sorted({op.overloadpacket.__name__ for op in ops})


def sampled(name):
    """The first of OpInfo's samples that is not empty."""
    for op in op_db:
        if op.name.removeprefix("nn.functional.").replace(".", "_") == name:
            for sample in op.sample_inputs("cpu", F32):
                call = Call(name, op.op, (sample.input, *sample.args), dict(sample.kwargs))
                if (
                    all(t.numel() for t in call.tensors)
                    and call.tensors[0].numel() > 1
                    and not sample.kwargs.get("dropout_p")
                ):
                    return call, tuple(t.contiguous() for t in call.tensors)
    raise LookupError(f"OpInfo has no {name}. Add a call to CALLS.")


def ones(*shape):
    return torch.rand(shape) + 0.5


def classes(*shape):
    return torch.randint(2, shape)


def resized(op, rank, *options):
    return lambda x: op(x, [5] * rank, *options), ones(1, 2, *[3] * rank)


def padded(op, rank):
    return lambda x: op(x, [1, 1] * rank), ones(1, 2, *[3] * rank)


def cell(op, gates, state=lambda h: h):
    weights = ones(3 * gates, 3) / 4, ones(3 * gates, 3) / 4
    return lambda x, h, *w: op(x, state(h), *w), ones(2, 3), ones(2, 3), *weights


CONVOLUTION = ([1], [0], [1], False, [0], 1)
CALLS = {
    "_addmm_activation": (aten._addmm_activation, ones(3), ones(2, 3), ones(3, 3)),
    "_convolution": (
        lambda x, w: aten._convolution(x, w, None, *CONVOLUTION, False, False, False),
        ones(1, 2, 4),
        ones(2, 2, 2),
    ),
    "convolution": (
        lambda x, w: aten.convolution(x, w, None, *CONVOLUTION),
        ones(1, 2, 4),
        ones(2, 2, 2),
    ),
    "conv_tbc": (torch.conv_tbc, ones(4, 1, 2), ones(2, 2, 2), ones(2)),
    "chain_matmul": (torch.chain_matmul, ones(2, 2), ones(2, 2), ones(2, 2)),
    "cross_entropy_loss": (F.cross_entropy, ones(4, 3), classes(4)),
    "frobenius_norm": (lambda x: torch.frobenius_norm(x, [0, 1]), ones(2, 3)),
    "norm": (lambda x: aten.norm(x, 2), ones(2, 3)),
    "nuclear_norm": (torch.nuclear_norm, ones(2, 3)),
    "grid_sampler": (
        lambda x, g: aten.grid_sampler(x, g - 1, 0, 1, False),
        ones(1, 1, 3, 3),
        ones(1, 2, 2, 2),
    ),
    "_lu_with_info": (aten._lu_with_info, ones(2, 2) + torch.eye(2)),
    "_native_multi_head_attention": (
        lambda x, *w: aten._native_multi_head_attention(x, x, x, 2, 1, *w),
        ones(1, 2, 2),
        ones(6, 2),
        ones(6),
        ones(2, 2),
        ones(2),
    ),
    "nll_loss2d": (aten.nll_loss2d, ones(2, 2, 2, 2), classes(2, 2, 2)),
    "inverse": (torch.inverse, ones(2, 2) + torch.eye(2)),
    "orgqr": (torch.orgqr, ones(3, 2), ones(2)),
    "gru_cell": cell(torch.gru_cell, 3),
    "lstm_cell": cell(torch.lstm_cell, 4, lambda h: (h, h)),
    "rnn_relu_cell": cell(torch.rnn_relu_cell, 1),
    "rnn_tanh_cell": cell(torch.rnn_tanh_cell, 1),
    "fake_quantize_per_tensor_affine": (
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255),
        ones(4),
    ),
    "multilabel_margin_loss_forward": (
        lambda x, t: aten.multilabel_margin_loss_forward(x, t, 1),
        ones(2, 3),
        classes(2, 3),
    ),
    **{
        f"{mode}_pad{rank}d": padded(getattr(aten, f"{mode}_pad{rank}d"), rank)
        for mode in ("reflection", "replication")
        for rank in (1, 2, 3)
    },
    **{
        f"{kind}{rank}d": resized(getattr(aten, f"{kind}{rank}d"), rank)
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in (1, 2, 3)
    },
    **{
        name: resized(getattr(aten, name), rank, False)
        for name, rank in {
            "upsample_linear1d": 1,
            "upsample_bilinear2d": 2,
            "upsample_bicubic2d": 2,
            "upsample_trilinear3d": 3,
            "_upsample_bilinear2d_aa": 2,
            "_upsample_bicubic2d_aa": 2,
        }.items()
    },
}
OUT_OF_REACH = {
    "cpu": {
        # Fake tensors cannot run these.
        *("_grid_sampler_2d_cpu_fallback", "ctc_loss", "linalg_lstsq"),
        "mkldnn_rnn_layer",  # Export keeps the LSTM around it whole.
    },
    "cuda": {
        # These need CUDA's own libraries, even on fake tensors.
        *(
            "_cudnn_rnn",
            "cudnn_convolution",
            "cudnn_convolution_transpose",
            "_scaled_dot_product_flash_attention",
        ),
        *("_thnn_fused_gru_cell", "_thnn_fused_lstm_cell", "gru_cell", "lstm_cell", "grid_sampler"),
        "binary_cross_entropy",  # It is listed so that autocast can refuse it.
    },
}
if OLDEST_TORCH:  # Its fake tensors lack two more, and ask the driver about these CUDA ops.
    OUT_OF_REACH["cpu"] |= {"quantile", "nanquantile"}
    OUT_OF_REACH["cuda"] |= {"_convolution", "scaled_dot_product_attention"}


@pytest.mark.parametrize(
    ("device", "name"),
    [(d, name) for d in ("cpu", "cuda") for name in listed(d) if name not in OUT_OF_REACH[d]],
)
@pytest.mark.sweep
def test_an_op_on_the_list(device, name):
    function, *args = CALLS.get(name) or (lambda call, args: (call, *args))(*sampled(name))
    # The first operand is half and the others float32, so each kind of list has something to cast.
    if args[0].is_floating_point():
        args[0] = args[0].half()
    assert_resolved(function, tuple(args), device)


def rms_norm(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def after_interpolate(x):
    y = F.interpolate(x.unsqueeze(0), scale_factor=2.0)
    with torch.no_grad():
        z = (y * 1e4).split(1, 1)[1]
    return y + 1, z.relu(), x.type_as(y), F.interpolate(x.view(1, 1, 4, 4), size=6, mode="bilinear")


COMPOSITES = {
    "square": lambda x: (x * 300).square(),
    "rms norm": lambda x: rms_norm(x * 300),
    "nll_loss": lambda x: F.nll_loss(x, x.argmax(1)),
    "cross_entropy": lambda x: F.cross_entropy(x, x.argmin(1)),
    "reflection padding": lambda x: F.pad(x.unsqueeze(0), (1, 1, 1, 1), mode="reflect"),
    "interpolate": after_interpolate,
    "einsum with a sum": lambda x: torch.einsum("ab,bc->a", x.float() / 3, x.float()),
    "pairwise_distance": lambda x: F.pairwise_distance(x, x.flip(0)),
    "normalize": F.normalize,
    "complex": lambda x: torch.polar(x.float(), x.float()).real + torch.linalg.norm(x),
}


@pytest.mark.parametrize("around", [False, True])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composite_that_reaches_the_list(name, device, around):
    def function(x, w):  # The matmul shows an autocast that left no region.
        return COMPOSITES[name](x), w @ w

    assert_resolved(function, (randn(4, 4), torch.rand(2, 2)), device, around)


@pytest.mark.parametrize("name", ["square", "rms norm", "interpolate", "nll_loss"])
def test_cuda_autocast_reaches_onnx(name):
    function, args = COMPOSITES[name], (randn(4, 4),)
    program = tdp.export(captured(function, args, "cuda", around=False), target=CPU)
    assert_right(program, truth(function, args, "cuda"), args, plain=False)


def test_an_autocast_around_our_own_capture_needs_no_trace_in_the_graph():
    function, args = lambda x: F.interpolate(x, scale_factor=2.0), (randn(1, 2, 4),)
    with torch.autocast("cuda"):
        program = tdp.export(Function(function), fakes(args), target=CPU)
    assert_right(program, truth(function, args, "cuda"), args)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torchvision(device):
    ops = pytest.importorskip("torchvision.ops", reason="`make test-versions` installs it.")
    corners = torch.rand(8, 2) * 4
    args = torch.cat([corners, corners + 3], 1), randn(8), randn(1, 2, 8, 8)

    def function(boxes, scores, image):
        regions = F.pad(boxes, (1, 0))
        return ops.nms(boxes, scores, 0.3), ops.roi_align(image, regions, 2)

    program = tdp.export(captured(function, args, device, around=False), target=CPU)
    wide = function(*(arg.float() for arg in args))
    assert_right(program, [wide[0], wide[1].half()], args)


@torch.library.custom_op("autocast_lists::rank", mutates_args=())
def rank(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    assert a.dtype == b.dtype == F32
    return (a + b).argsort()


rank.register_fake(lambda a, b: torch.empty_like(a, dtype=torch.int64))
rank.register_autocast("cpu", F32)


def test_a_custom_op_with_an_integer_result():
    assert_resolved(rank, (randn(8), torch.randn(8)), "cpu")

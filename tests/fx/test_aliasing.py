"""A write reaches every tensor that shares its memory, whichever op made the view."""

import io

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, assert_right, check_drop_in, check_export, exported

import torch_dtype_passes as tdp
from torch_dtype_passes.fx.aliasing import may_return_a_view

# Each takes a [4, 4] tensor and returns a view of it, or the tensor itself.
VIEWS = {
    "einsum transposing": lambda x: torch.einsum("ij->ji", x),
    "einsum as it is": lambda x: torch.einsum("ij->ij", x),
    "einsum diagonal": lambda x: torch.einsum("ii->i", x),
    "dropout": lambda x: F.dropout(x, 0.5, training=False),
    "dropout of nothing": lambda x: F.dropout(x, 0.0),
    "dropout1d": lambda x: F.dropout1d(x, training=False),
    "dropout2d": lambda x: F.dropout2d(x[None, None], training=False),
    "alpha_dropout": F.alpha_dropout,
    "feature_alpha_dropout": F.feature_alpha_dropout,
    "type_as": lambda x: x.type_as(x),
    "to": lambda x: x.to(x.dtype),
    "contiguous": lambda x: x.contiguous(),
    "positive": torch.positive,
    "conj": torch.conj,
    "conj_physical": torch.conj_physical,
    "resolve_conj": torch.resolve_conj,
    "resolve_neg": torch.resolve_neg,
    "real": torch.real,
    "detach": torch.detach,
    "sum_to_size": lambda x: x.sum_to_size(4, 4),
    "cartesian_prod": lambda x: torch.cartesian_prod(x[0]),
    "meshgrid": lambda x: torch.meshgrid(x[0], x[1, :1], indexing="ij")[0],
    "broadcast_tensors": lambda x: torch.broadcast_tensors(x, x[0])[0],
    "broadcast_to": lambda x: x.broadcast_to(1, 4, 4),
    "expand_as": lambda x: x.expand_as(x),
    "atleast_2d": lambda x: torch.atleast_2d(x[0], x)[1],
    "atleast_3d": torch.atleast_3d,
    "chunk": lambda x: x.chunk(2)[1],
    "unsafe_chunk": lambda x: x.unsafe_chunk(2)[1],
    "split": lambda x: x.split([1, 3])[1],
    "unsafe_split": lambda x: x.unsafe_split(2)[1],
    "tensor_split": lambda x: x.tensor_split(3, 1)[0],
    "hsplit": lambda x: x.hsplit(2)[0],
    "unbind": lambda x: x.unbind()[2],
    "diagonal": lambda x: x.diagonal(1),
    "linalg.diagonal": torch.linalg.diagonal,
    "as_strided": lambda x: x.as_strided((2, 2), (4, 2)),
    "narrow": lambda x: x.narrow(1, 1, 2),
    "index": lambda x: x[1:, None, ::2],
    "select": lambda x: x[:, 1],
    "unfold": lambda x: x.unfold(0, 2, 2),
    "permute": lambda x: x.permute(1, 0),
    "movedim": lambda x: x.movedim(0, 1),
    "swapaxes": lambda x: x.swapaxes(0, 1),
    "T": lambda x: x.T,
    "mH": lambda x: x.mH,
    "ravel": torch.ravel,
    "flatten": torch.flatten,
    "unflatten": lambda x: x.unflatten(0, (2, 2)),
    "reshape": lambda x: x.reshape(2, 8),
    "reshape_as": lambda x: x.reshape_as(x[None]),
    "view": lambda x: x.view(-1),
    "view of its dtype": lambda x: x.view(x.dtype),
    "squeeze": lambda x: x.squeeze(),
    "unsqueeze": lambda x: x.unsqueeze(1),
}
# Each may look like a view, and makes a copy.
COPIES = {
    "einsum summing": lambda x: torch.einsum("ij->j", x),
    "reshape": lambda x: x.T.reshape(-1),
    "contiguous": lambda x: x.T.contiguous(),
    "to": lambda x: x.to(x.dtype, copy=True),
    "pad by nothing": lambda x: F.pad(x, (0, 0)),
    "roll by nothing": lambda x: x.roll(0),
    "cat of one": lambda x: torch.cat([x]),
    "repeat once": lambda x: x.repeat(1, 1),
    "power of one": lambda x: x**1,
    "times one": lambda x: x * 1,
    "same size": lambda x: F.interpolate(x[None], size=4),
    "matrix_power": lambda x: torch.linalg.matrix_power(x, 1),
}
MAKERS = VIEWS | {f"copy by {name}": make for name, make in COPIES.items()}


def writes(make, x):
    """Writes to the view and reads its source, and then the other way round."""
    first, second = x + 1, x + 2
    make(first).add_(1)
    view = make(second)
    second.mul_(2)
    return first, view


def in_no_grad(make, x):
    y = x + 3
    with torch.no_grad():
        make(y).neg_()
        view = make(y)
    y.sub_(1)
    return y, view


def reloaded(program):
    """Its recorded values no longer share memory."""
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file)


X = torch.arange(16).reshape(4, 4).half()
NO_TRANSLATION = pytest.mark.xfail(
    raises=tdp.DtypeError, strict=True, reason="as_strided_scatter has no translation"
)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[NO_TRANSLATION] * (n == "as_strided")) for n in MAKERS]
)
def test_no_write_is_lost(name):
    def function(x):
        return writes(MAKERS[name], x), in_no_grad(MAKERS[name], x)

    program = tdp.export(reloaded(exported(function, X)), opmath=True, target=CPU)
    assert_right(program, function(X), (X,))


@pytest.mark.parametrize("name", ["einsum transposing", "dropout", "unsafe_chunk", "sum_to_size"])
def test_no_write_is_lost_on_the_other_routes(name):
    def function(x):
        return writes(VIEWS[name], x), in_no_grad(VIEWS[name], x)

    check_drop_in(function, X, opmath=True)
    lowered = tdp.lower_precision(exported(function, X.float()), torch.float16, [X.float()])
    assert_right(tdp.export(lowered, target=CPU), function(X.float()), (X.float(),))


@torch.library.custom_op("aliasing::undeclared", mutates_args=())
def undeclared(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


undeclared.register_fake(torch.empty_like)


def test_a_view_is_seen_in_the_recorded_values():
    program = exported(undeclared, X)
    x, call, _ = program.graph.nodes
    assert not may_return_a_view(call)
    call.meta["val"] = x.meta["val"][1:]
    assert may_return_a_view(call)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.bool])
@pytest.mark.parametrize("place", [(0, 0, 1), (2, 2, 0), (-1, -1, 1), (-2, 1, 2), (9, 0, 1)])
def test_a_write_to_a_diagonal(place, dtype):
    def function(x):
        y = x.clone()
        y.diagonal(*place).copy_(x.flip(0).diagonal(*place))
        return y

    check_export(function, torch.randint(3, (3, 5, 4)).to(dtype))


def test_two_views_of_one_tensor_enter_a_region():
    def function(x):
        y = x + 1
        other = y.T
        with torch.no_grad():
            view, before = torch.einsum("ij->ji", y), y + torch.zeros(1)
            other.add_(1)
            return view + 0, before, y + torch.zeros(1)

    check_export(function, X)

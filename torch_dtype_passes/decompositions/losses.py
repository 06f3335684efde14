"""Losses, in the dtype of their operands."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..compat.symbols import may_be_empty
from ..rules.lattice import FLOATS
from ..rules.schemas import aten
from .registry import as_tensor, corrects, decomposes

_NONE, _MEAN, _SUM = range(3)  # at::Reduction


def _reduce(loss: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    loss = loss if weight is None else loss * weight
    return loss.mean() if reduction == _MEAN else loss.sum() if reduction == _SUM else loss


@decomposes(aten.mse_loss, dtypes=FLOATS)
def mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    error = x - target
    return _reduce(error * error, reduction)


@decomposes(aten.l1_loss, dtypes=FLOATS)
def l1_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduce((x - target).abs(), reduction)


@decomposes(aten.smooth_l1_loss, dtypes=FLOATS)
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    error = (x - target).abs()
    if beta == 0:
        return _reduce(error, reduction)
    near = error.clamp(max=beta)
    return _reduce(near / beta * (error - near * 0.5), reduction)


@decomposes(aten.huber_loss, dtypes=FLOATS)
def huber_loss(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    error = (x - target).abs()
    near = error.clamp(max=delta)
    return _reduce(near * (error - near * 0.5), reduction)


@decomposes(aten.soft_margin_loss, dtypes=FLOATS)
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduce(-logsigmoid(x * target), reduction)


@decomposes(aten.binary_cross_entropy, dtypes=FLOATS)
def binary_cross_entropy(
    p: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    log_p, log_q = p.log().clamp(min=-100), (-p).log1p().clamp(min=-100)
    return _reduce((target - 1) * log_q - target * log_p, reduction, weight)


@decomposes(aten.binary_cross_entropy_with_logits, dtypes=FLOATS)
def binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int
) -> Tensor:
    positive = target if pos_weight is None else target * pos_weight
    return _reduce((target - 1) * logsigmoid(-x) - positive * logsigmoid(x), reduction, weight)


@decomposes(aten.margin_ranking_loss)
def margin_ranking_loss(
    a: Tensor, b: Tensor, target: Tensor, margin: float, reduction: int
) -> Tensor:
    return _reduce((-target * (a - b) + margin).clamp_min(0), reduction)


@decomposes(aten.poisson_nll_loss)
def poisson_nll_loss(
    x: Tensor, target: Tensor, is_log: bool, full: bool, eps: float, reduction: int
) -> Tensor:
    loss = x.exp() - target * x if is_log else x - target * (x + eps).log()
    if full:
        stirling = target * target.log() - target + (target * math.tau).log() * 0.5
        loss = (loss + stirling.masked_fill(target <= 1, 0)).to(loss.dtype)
    return _reduce(loss, reduction)


def _is_not_one_onnx_op(arguments: Any) -> bool:
    is_soft = arguments["target"].is_floating_point() or arguments.get("label_smoothing", 0) > 0
    return is_soft or arguments["self"].ndim == 1 or _has_an_awkward_batch(arguments)


def _has_an_awkward_batch(arguments: Any) -> bool:
    """Whether the batch may be empty, or is dynamic and not reduced.

    A retrace would record a scalar for the latter.
    """
    rows = arguments["self"].shape[0]
    return may_be_empty(rows) or (arguments.get("reduction") == 0 and type(rows) is not int)


@corrects(aten.cross_entropy_loss, dtypes=FLOATS, when=_is_not_one_onnx_op)
def cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    """SoftmaxCrossEntropyLoss takes a batch of class indices, and has no label smoothing."""
    log_shares = x.log_softmax(min(x.ndim - 1, 1))
    return nll_loss(log_shares, target, weight, reduction, ignored, smoothing)


@corrects(aten.nll_loss_nd, dtypes=FLOATS, when=_has_an_awkward_batch)
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float = 0.0,
) -> Tensor:
    """Stock cannot trace a batch that a mask selected."""
    dim, costs = min(x.ndim - 1, 1), -x
    if weight is not None:
        costs = costs * weight.reshape(-1, *[1] * (x.ndim - 1 - dim))
    if target.is_floating_point():
        smoothed = target * (1 - smoothing) + smoothing / x.shape[dim] if smoothing else target
        return _reduce((costs * smoothed).sum(dim), reduction)
    counts = target != ignored
    classes = torch.where(counts, target, 0)
    loss = costs.gather(dim, classes.unsqueeze(dim)).squeeze(dim)
    loss = loss * (1 - smoothing) + costs.mean(dim) * smoothing if smoothing else loss
    loss = _reduce(torch.where(counts, loss, 0), reduction)
    if reduction != _MEAN:
        return loss
    shares = (
        as_tensor(1, x)
        if weight is None
        else weight.gather(0, classes.reshape(-1)).view_as(classes)
    )
    return loss / torch.where(counts, shares, 0).mean()

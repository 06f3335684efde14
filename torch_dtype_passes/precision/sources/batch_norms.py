"""Moves each batch norm's factor into the layer before it, while the weights are still float32.

    y = batch_norm(conv(x, w), mean, var, gain)     ->      w * gain / sqrt(var), and a gain of 1

Export folds the two ops into one anyway. Done only then, the weights would be rounded twice. The
graph stays as it is, so the result takes the same checkpoints.
"""

import torch
from torch import fx

from ...fx.nodes import arguments_of, op_of
from ...fx.program_draft import ProgramDraft
from ...rules.schemas import aten
from ..apply.program_weights import like_weight, tied_groups

_NORMS = {aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default}
_LAYERS = {aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten.linear}


def fold_batch_norms(draft: ProgramDraft) -> None:
    groups = (group for group in tied_groups(draft) if len(group) == 1)
    own = {
        node: weight for group in groups for node, weight in group.items() if len(node.users) == 1
    }
    for norm in (node for node in draft.root.graph.nodes if node.target in _NORMS):
        given, layer = arguments_of(norm), norm.all_input_nodes[0]
        if given.get("training") or not _scales_channels(layer):
            continue
        weight, bias = arguments_of(layer)["weight"], arguments_of(layer).get("bias")
        parts = [given[name] for name in ("weight", "bias", "running_mean", "running_var")]
        if not all(node in own for node in (weight, *parts, *filter(None, [bias]))):
            continue
        gain, shift, mean, variance = (own[node].detach().double() for node in parts)
        factor = gain / (variance + given["eps"]).sqrt()
        offset = (0 if bias is None else own[bias].detach().double()) - mean
        ones, rows = torch.ones_like(gain), factor.reshape(-1, *[1] * (own[weight].ndim - 1))
        new = ones, offset * factor + shift, 0 * ones, ones - given["eps"]
        values = {weight: own[weight].detach() * rows, bias: 0 * ones}
        for node, value in (values | dict(zip(parts, new, strict=True))).items():
            if node is not None:
                draft.set_weight(node, like_weight(own[node], value.float()))


def _scales_channels(layer: fx.Node) -> bool:
    """Whether only the norm reads it, and each row of its weight makes one of the channels."""
    op = op_of(layer)
    if op is None or op.overloadpacket not in _LAYERS or len(layer.users) > 1:
        return False
    arguments = arguments_of(layer)
    is_batched = layer.meta["val"].ndim == arguments["weight"].meta["val"].ndim
    return is_batched and not arguments.get("transposed")

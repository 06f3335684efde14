"""The ops whose rule depends on the call. Each function hangs on its op's row of the table."""

import math
from dataclasses import replace

import torch

from .lattice import INTEGRAL
from .promotion import is_single
from .rule import Arguments, Rule


def division(rule: Rule, arguments: Arguments) -> Rule:
    mode = arguments.get("rounding_mode")
    if mode is None:
        return rule
    # Eager truncates the rounded quotient of two half tensors, so that must not widen whole.
    is_step = mode == "floor" or is_single(arguments.get("other"))
    return replace(rule, promotion="default", hazard="step" if is_step else None)


def scaled_term(rule: Rule, arguments: Arguments) -> Rule:
    """With a ``value`` of 1, no intermediate of `addcmul` is larger than the term itself."""
    value = arguments.get("value", 1)
    return (
        replace(rule, hazard=None) if isinstance(value, int | float) and abs(value) == 1 else rule
    )


def ldexp(rule: Rule, arguments: Arguments) -> Rule:
    """Eager takes the power of two in a float exponent's own dtype, and exactly for an integer."""
    has_a_float = any(arguments[name].is_floating_point() for name in rule.operands)
    is_misrecorded = torch.get_default_dtype() != torch.float32
    return replace(rule, promotion="none") if has_a_float or is_misrecorded else rule


def cosine_similarity(rule: Rule, arguments: Arguments) -> Rule:
    """Eager normalizes each float operand in its own dtype."""
    first, second = (arguments[name].dtype for name in rule.operands)
    are_two_floats = first != second and first.is_floating_point and second.is_floating_point
    return replace(rule, promotion="none") if are_two_floats else rule


def einsum(rule: Rule, arguments: Arguments) -> Rule:
    """Eager takes an axis of a single operand out with ``sum``, which makes integers int64."""
    tensors = arguments["tensors"]
    if any(tensor.dtype not in INTEGRAL for tensor in tensors):
        return rule
    shapes = ([1 if type(n) is int and n == 1 else 2 for n in tensor.shape] for tensor in tensors)
    small = [torch.empty(shape, dtype=torch.int32, device="meta") for shape in shapes]
    try:
        is_summed = torch.einsum(arguments["equation"], small).dtype == torch.int64
    except RuntimeError:  # `infer_dtypes` gives operands without their shapes.
        return replace(rule, results=("recorded",))
    return replace(rule, promotion="int_to_long") if is_summed else rule


def lerp(rule: Rule, arguments: Arguments) -> Rule:
    """A weight that is a number does not affect the dtype."""
    if isinstance(arguments["weight"], torch.Tensor):
        return rule
    return replace(rule, operands=("self", "end"), followers=("weight",))


def cross_entropy(rule: Rule, arguments: Arguments) -> Rule:
    """Class probabilities promote with the logits, where class indices do not."""
    is_soft = arguments["target"].is_floating_point()
    return replace(rule, operands=("self", "target", "weight"), followers=()) if is_soft else rule


def pairwise_distance(rule: Rule, arguments: Arguments) -> Rule:
    """Eager subtracts two integer tensors as integers, which can wrap."""
    if any(
        arguments[name].is_floating_point() or arguments[name].is_complex()
        for name in rule.operands
    ):
        return rule
    return replace(rule, promotion="none", results=("recorded",))


def scatter(rule: Rule, arguments: Arguments) -> Rule:
    """A mean has a sum and a count, which half cannot hold for long."""
    return replace(rule, hazard="cancellation") if arguments.get("reduce") == "mean" else rule


def search(rule: Rule, arguments: Arguments) -> Rule:
    return replace(rule, results=("int32",)) if arguments.get("out_int32") else rule


def softmax(rule: Rule, arguments: Arguments) -> Rule:
    """``half_to_float`` is how CUDA's kernel spells ``dtype=torch.float32``."""
    return (
        replace(rule, promotion="none", results=("recorded",))
        if arguments["half_to_float"]
        else rule
    )


def vector_norm(rule: Rule, arguments: Arguments) -> Rule:
    """The common orders are one ONNX reduction each, and so have no intermediate."""
    order = arguments.get("ord", arguments.get("p"))
    return replace(rule, hazard=None) if order in (None, 0, 1, 2, math.inf, -math.inf) else rule


def running_statistics(rule: Rule, arguments: Arguments) -> Rule:
    """A norm in training writes its statistics, and a float32 copy would lose that update."""
    is_training = arguments.get("training") or arguments.get("use_input_stats")
    writes = is_training and arguments.get("running_mean") is not None
    return replace(rule, widens=False) if writes else rule

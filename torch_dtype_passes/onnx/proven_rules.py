"""The rewrite rules of onnxscript that we run, each under the condition that makes it exact.

A rule is here only if a property test attacks it. exporter/drop_in says what is wrong with others.
"""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxscript
from onnxscript import rewriter
from onnxscript.rewriter import MatchResult

from ..rules.lattice import FLOATS, INTEGRAL
from .graph.nodes import TO_TORCH, DataType, is_op, operand

_PLAIN = FLOATS | INTEGRAL


def _has_no_empty_axis(root: ir.Node, _: MatchResult) -> bool:
    """Whether no axis is empty. A target shape cannot hold both -1 and 0."""
    return 0 not in list(root.outputs[0].shape or ())


def _converts_as_numpy_does(root: ir.Node) -> bool:
    filler, target = operand(root).producer(), TO_TORCH.get(root.outputs[0].dtype)
    if filler is None or not is_op(filler, "ConstantOfShape") or "value" not in filler.attributes:
        return False
    number = filler.attributes["value"].as_tensor()
    is_rounding = number.dtype == DataType.FLOAT and target in FLOATS
    return is_rounding or (number.numpy().item() in (0, 1) and target in _PLAIN)


def _has_no_negative_zeros(root: ir.Node, _: MatchResult) -> bool:
    """Whether the product has no negative zeros.

    A negative ``alpha`` makes them, and adding the bias would turn them into 0.0.
    """
    return root.attributes.get_float("alpha", 1.0) > 0


def _fills_with_zeros(root: ir.Node, match: MatchResult) -> bool:
    """Whether the fill is zero. The pattern matches a ConstantOfShape with any value."""
    has_value = any("value" in node.attributes for node in match.nodes)
    return not has_value and TO_TORCH.get(root.outputs[0].dtype) in _PLAIN


def _overwrites_a_static_axis(root: ir.Node) -> bool:
    shape = operand(root).shape
    is_static = shape is not None and len(shape) > 0 and isinstance(shape[0], int)
    return is_static and root.attributes.get_string("reduction", "none") == "none"


@dataclass(frozen=True)
class ProvenRule:
    name: str
    root: str  # The op at the root of its pattern.
    holds: Callable[[ir.Node, MatchResult], bool] = lambda *_: True
    # For a rule that crashes where it is wrong.
    may_try: Callable[[ir.Node], bool] = lambda _: True

    def load(self) -> list[rewriter.RewriteRule]:
        try:
            found = getattr(importlib.import_module("onnxscript.rewriter.rules.common"), self.name)
        except (AttributeError, ImportError):
            raise ImportError(
                f"torch_dtype_passes needs the rewrite rule {self.name}, which onnxscript "
                f"{onnxscript.__version__} does not provide. Install onnxscript 0.7.2, "
                "or pass optimize=False."
            ) from None
        return list(found) if isinstance(found, Iterable) else [found]


PROVEN_RULES = (
    ProvenRule("cast_constant_of_shape_rule", "Cast", may_try=_converts_as_numpy_does),
    ProvenRule("cast_constant_of_shape_without_value_rule", "Cast", _fills_with_zeros),
    ProvenRule("collapse_slice_rule", "Slice"),
    ProvenRule("collapse_slice2_rule", "Slice"),
    ProvenRule("materialize_reshape_shape_rule", "Reshape", _has_no_empty_axis),
    ProvenRule("reshape_reshape_rule", "Reshape"),
    ProvenRule("squeeze_reshape_1d_rule", "Reshape"),
    ProvenRule("successive_relu_rule", "Relu"),
    ProvenRule("no_op_transpose_rule", "Transpose"),
    ProvenRule("transpose_transpose_rule", "Transpose"),
    ProvenRule("no_op_static_scatter_nd_rule", "ScatterND", may_try=_overwrites_a_static_axis),
    ProvenRule("no_op_dynamic_scatter_nd_rule", "ScatterND"),
    ProvenRule("fuse_pad_into_conv_rule", "Conv"),
    ProvenRule("remove_optional_bias_from_conv_rule", "Conv"),
    ProvenRule("remove_optional_bias_from_conv_transpose_rule", "ConvTranspose"),
    ProvenRule("remove_optional_bias_from_gemm_rule", "Gemm", _has_no_negative_zeros),
)


class _ByRootOp(rewriter.RewriteRule):
    """Tries only the rules that can match a node's op, where onnxscript tries all on each."""

    def __init__(self, proven: Iterable[ProvenRule]) -> None:
        super().__init__(lambda op, x: op.Identity(x), lambda op, x: x)
        self._by_root: dict[str, list[tuple[ProvenRule, rewriter.RewriteRule]]] = {}
        for entry in proven:
            self._by_root.setdefault(entry.root, []).extend((entry, rule) for rule in entry.load())

    def try_rewrite(self, model: ir.Model, graph: Any, node: ir.Node, **options: Any) -> Any:  # type: ignore[override]
        for entry, rule in self._by_root.get(node.op_type, ()):
            found = entry.may_try(node) and rule.try_rewrite(model, graph, node, **options)
            if found and entry.holds(node, found.match):
                self.name, self.remove_nodes = rule.name, rule.remove_nodes
                return found
            for unused in found.new_nodes if found else ():  # Or they would count as readers.
                unused.resize_inputs(0)
        return None


def apply_rules(model: ir.Model, rules: Iterable[ProvenRule] = PROVEN_RULES) -> bool:
    return rewriter.RewriteRuleSet([_ByRootOp(rules)]).apply_to_model(model) > 0

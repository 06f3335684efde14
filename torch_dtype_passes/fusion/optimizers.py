"""The fusions that onnxruntime and onnxscript have, each of which can run by itself.

An optimizer takes a model and the kinds of kernel to fuse, and returns a new model.
"""

import contextlib
import functools
import importlib
import io
import logging
import sys
from collections.abc import Callable, Collection, Iterator

import onnx_ir as ir
from onnx_ir.passes import common

from ..onnx.files.load import as_model
from ..onnx.files.normalize import infer_shapes
from ..onnx.graph.builder import Builder
from ..onnx.graph.nodes import DataType, integers_in, is_op, made_by, operand, remove_unused_nodes
from ..onnx.optimizer import Optimize
from ..onnx.passes.inline_functions import InlineFunctions
from ..onnx.passes.settle_dtypes import SettleDtypes
from ..onnx.pipeline import run_pipeline

Optimizer = Callable[[ir.Model, Collection[str]], ir.Model]

# In the order in which they build on each other.
FUSIONS = ("norms", "GELU", "skip norms", "rotary", "attention", "grouped attention", "embeddings")

_OPTIONS_OF_ONNXRUNTIME = {
    "norms": ("layer_norm",),
    "GELU": ("gelu", "bias_gelu"),
    "skip norms": ("skip_layer_norm", "bias_skip_layer_norm"),
    "rotary": ("rotary_embeddings",),
    "attention": ("attention",),
    "embeddings": ("embed_layer_norm",),
}
# onnxscript's `optimize_for_ort` also runs rules that change results, so we call its fusions.
_STEPS_OF_ONNXSCRIPT = (
    ("GELU", "erfgelu", "fuse_erfgelu"),
    ("norms", "rms_normalization", "fuse_rms_normalization"),
    ("skip norms", "skip_normalization", "fuse_skip_layer_normalization"),
    ("skip norms", "skip_normalization", "fuse_skip_rms_normalization"),
    ("rotary", "rotary_embedding", "fuse_rotary_embedding"),
    ("rotary", "cos_sin_cache", "fuse_cos_sin_cache"),
    ("rotary", "rotary_embedding", "fuse_partial_rotary_embedding"),
    ("attention", "sdpa", "fuse_sdpa"),
    ("grouped attention", "gqa", "fuse_gqa"),
    ("attention", "mha", "fuse_mha1"),
    ("attention", "mha", "fuse_mha2"),
    ("attention", "mha_scale", "fuse_mha_scale"),
    ("attention", "mha_bias", "fuse_mha_bias"),
    ("attention", "attention", "fuse_attention"),
    ("GELU", "gelu", "fuse_gelu"),
    ("GELU", "bias_gelu", "fuse_bias_gelu"),
    ("attention", "sdpa_via_mha", "replace_sdpa_by_mha"),
)


def _by_onnxruntime(family: str, model: ir.Model, kinds: Collection[str]) -> ir.Model:
    with _leaving_no_trace():
        optimizer = importlib.import_module("onnxruntime.transformers.optimizer")
        options = optimizer.FusionOptions(family)
        # Its default for BERT reads a mask as a length, which is wrong for padding on the left.
        options.use_raw_attention_mask()
        options.enable_qordered_matmul = False
        for kind, names in _OPTIONS_OF_ONNXRUNTIME.items():
            for name in names:
                setattr(options, f"enable_{name}", kind in kinds)
        fused = optimizer.optimize_by_fusion(ir.to_proto(model), family, 0, 0, options).model
    fused.producer_name = model.producer_name or ""
    fused.producer_version = model.producer_version or ""
    return as_model(fused, "fuse")


def _by_onnxscript(model: ir.Model, kinds: Collection[str]) -> ir.Model:
    model = model.clone()
    run_pipeline([infer_shapes, SettleDtypes(), Optimize(), _merge_heads_in_3d], model)
    for kind, module, name in _STEPS_OF_ONNXSCRIPT:
        if kind in kinds:
            fusions = importlib.import_module(f"onnxscript.rewriter.ort_fusions.{module}")
            with _leaving_no_trace():
                getattr(fusions, name)(model, apply_shape_inference=module == "sdpa")
    run_pipeline([InlineFunctions(), common.RemoveUnusedOpsetsPass()], model)
    run_pipeline([remove_unused_nodes, common.CommonSubexpressionEliminationPass()], model)
    return model


def _merge_heads_in_3d(model: ir.Model) -> None:
    """Splits a Reshape of attention's heads to a matrix, which onnxscript's fusion would drop."""
    for reshape in [node for node in model.graph if is_op(node, "Reshape")]:
        heads, matrix = operand(reshape), reshape.outputs[0].shape
        if not (heads.shape and matrix and made_by(heads, "Transpose")) or len(matrix) != 2:
            continue
        if len(heads.shape) == 4 and integers_in(reshape.inputs[1]) == [-1, matrix[1]]:
            op = Builder(reshape)
            reshape.replace_input_with(
                0, op("Reshape", heads, op.constant([0, 0, -1], DataType.INT64))
            )


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Hides what they say of patterns that do not match, and undoes a change to ``sys.path``."""
    path, level = list(sys.path), logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)
        sys.path[:] = path


# onnxruntime knows the TorchScript exporter's graphs, by family, and onnxscript the newer ones.
OPTIMIZERS: tuple[Optimizer, ...] = (
    *(functools.partial(_by_onnxruntime, family) for family in ("bert", "gpt2", "bart")),
    _by_onnxscript,
)

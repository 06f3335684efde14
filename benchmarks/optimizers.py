"""The optimizers that users run on a graph, and a count of what they leave."""

import collections
import copy
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.optimizer import optimize_model
from onnxscript.rewriter.ort_fusions import optimize_for_ort

# A fused kernel counts for each kind whose word is in its name.
KINDS = {"attention": "Attention", "norms": "Normalization", "skips": "Skip", "gelu": "Gelu"}
KINDS |= {"rotary": "Rotary"}


def by_onnxruntime(proto):
    """Its offline transformer optimizer, which Olive and optimum call."""
    return optimize_model(copy.deepcopy(proto), "bert", opt_level=0).model


def by_onnxscript(proto):
    return ir.to_proto(optimize_for_ort(ir.from_proto(copy.deepcopy(proto)))[0])


def by_a_session(proto):
    """The CPU provider adds casts around its float32 kernels. A GPU has none, so they go."""
    with tempfile.TemporaryDirectory() as folder:
        options, path = onnxruntime.SessionOptions(), Path(folder, "optimized.onnx")
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        optimized = onnx.load(path)
    casts = (node for node in optimized.graph.node if node.op_type == "Cast")
    for node in [cast for cast in casts if cast.name.startswith("InsertedPrecisionFreeCast")]:
        optimized.graph.node.remove(node)
    return optimized


OPTIMIZERS = {"onnxruntime": by_onnxruntime, "onnxscript": by_onnxscript, "session": by_a_session}


def converted_plainly(proto):
    model = ir.from_proto(convert_float_to_float16(copy.deepcopy(proto), keep_io_types=True))
    model.graph.sort()
    return ir.to_proto(model)


def census(proto):
    ops = collections.Counter(n.op_type for n in proto.graph.node if n.op_type != "Constant")
    fused = {kind: sum(n for op, n in ops.items() if word in op) for kind, word in KINDS.items()}
    return {"nodes": ops.total(), **fused}


def is_as_good(ours, plain):
    """Whether a census has as many kernels of each kind, and at most a tenth more nodes."""
    return ours["nodes"] <= 1.1 * plain["nodes"] and all(ours[k] >= plain[k] for k in KINDS)

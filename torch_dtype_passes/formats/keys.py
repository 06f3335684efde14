"""Why a cast is there. The key and the values are a stored format: see docs/cast-reasons.md."""

from typing import Literal, get_args

REASON_KEY = "pkg.torch_dtype_passes.cast_reason"

Reason = Literal[
    "model", "autocast", "promotion", "opmath", "safety", "target", "precision", "lowering"
]
REASONS: tuple[Reason, ...] = get_args(Reason)

# On an op that `lower_precision` kept in float32: why it did.
FLOAT32_KEY = "pkg.torch_dtype_passes.float32_reason"
# On a node that a pass inserted: the op in the user's program that it serves.
OP_KEY = "pkg.torch_dtype_passes.op"
# On an ONNX node that the target runs on the CPU and not on its GPU: the dtype of its data.
ON_CPU_KEY = "pkg.torch_dtype_passes.on_cpu"
# On a node that a workaround has mended, since `legalize` and `promote_types` may run twice.
MENDED_KEY = "pkg.torch_dtype_passes.mended"
# On the ONNX model: the name of the target that `export` made it for.
TARGET_KEY = "pkg.torch_dtype_passes.target"
# On two ops of a lowered program, and on its ONNX model: a `LoweringRecord`, as JSON.
LOWERING_KEY = "pkg.torch_dtype_passes.lowering"
# On the ONNX model of a decoder that fills the encoder's part of its cache if that is empty.
FILLS_ENCODER_KEY = "pkg.torch_dtype_passes.fills_encoder_cache"
# On a cast in a lowered file whose size is dynamic: its elements on the largest sample.
ELEMENTS_KEY = "pkg.torch_dtype_passes.elements"
# On the FX node that checks a size: the guard's source line and condition.
GUARD_KEY = "pkg.torch_dtype_passes.guard"


# On an exported ONNX node: the op of the captured program that it came from, as "module/linear#2".
OP_ID_KEY = "pkg.torch_dtype_passes.op_id"
# On an exported ONNX model: a fingerprint of the program whose ops those are.
PROGRAM_KEY = "pkg.torch_dtype_passes.program"

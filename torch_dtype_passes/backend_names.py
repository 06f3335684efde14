"""The names of the targets and the runners, which the command line needs before torch loads."""

TARGETS = (
    "onnx",
    "onnxruntime-cpu",
    "onnxruntime-arm64",
    "onnxruntime-cuda",
    "onnxruntime-webgpu",
    "tensorrt",
    "tensorrt-rtx",
)
RUNNERS = ("onnxruntime-cpu", "onnxruntime-cuda", "onnxruntime-webgpu", "openvino")


DEFAULT_TARGET = "onnx"


def target_of_runner(runner: object) -> str | None:
    """Returns the target that a runner implies, if its name is a target's too."""
    return runner if isinstance(runner, str) and runner in TARGETS else None

"""The names of the targets and the runners, which the command line needs before torch loads."""

TARGETS = (
    "onnx",
    "onnxruntime-cpu",
    "onnxruntime-cuda",
    "onnxruntime-webgpu",
    "tensorrt",
    "tensorrt-rtx",
)
RUNNERS = ("onnxruntime-cpu", "onnxruntime-cuda", "onnxruntime-webgpu", "openvino")


class _Unchosen(str):
    """A target that the user did not give."""


DEFAULT_TARGET = _Unchosen("onnx")


def target_of_runner(runner: object) -> str | None:
    """A runner by name that is a target too implies that target."""
    return runner if isinstance(runner, str) and runner in TARGETS else None

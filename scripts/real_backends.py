"""The backends that `make test-backends` sets up, each as a `BackendProcess`."""

import base64
import json
from pathlib import Path

import numpy as np

from torch_dtype_passes.runtime.real import engines
from torch_dtype_passes.runtime.real.process import BackendProcess

FOLDER = Path(__file__).resolve().parent.parent / ".backends"
ARM64, WEBGPU = "onnxruntime-arm64", "onnxruntime-webgpu"


def python_on_arm64():
    """The command and its environment."""
    root = FOLDER / "arm64"
    qemu = [FOLDER / "qemu/usr/bin/qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", root]
    paths = {"PYTHONHOME": str(root / "usr"), "PYTHONPATH": str(root / "packages")}
    return [*map(str, qemu), str(root / "usr/bin/python3.11")], paths | {
        "OPENBLAS_NUM_THREADS": "1"
    }


class Arm64(BackendProcess):
    """onnxruntime's ARM64 wheel under qemu-user."""

    target = ARM64

    def __init__(self):
        super().__init__("onnxruntime-cpu")

    def _command(self):
        python, environment = python_on_arm64()
        return [*python, engines.__file__, self.name], environment


class Shaders(BackendProcess):
    """The native WebGPU provider, on software Vulkan."""

    target = WEBGPU

    def __init__(self):
        super().__init__(WEBGPU)


class Web(Shaders):
    """A bundle of onnxruntime-web: the ``default`` one, or the ``native`` one."""

    def __init__(self, bundle="default", has_half=True):
        self._arguments = [str(FOLDER / "web"), bundle, *["no-f16"] * (not has_half)]
        super().__init__()

    def _command(self):
        # Optimizing its WebAssembly would take longer than all the runs.
        node = ["node", "--liftoff", "--no-wasm-tier-up"]
        return [*node, str(Path(__file__).with_name("web_engine.mjs")), *self._arguments], None

    def _exchange(self, child, method, argument):
        if method == "open":
            request = _text(
                argument if isinstance(argument, bytes) else Path(argument).read_bytes()
            )
        else:
            request = {k: [x.dtype.name, x.shape, _text(x.tobytes())] for k, x in argument.items()}
        child.stdin.write(json.dumps([method, request]).encode() + b"\n")
        child.stdin.flush()
        answers = (line for line in child.stdout if line.startswith((b"[true,", b"[false,")))
        if (line := next(answers, None)) is None:  # The other lines are Dawn's complaints.
            raise EOFError
        worked, answer = json.loads(line)
        return worked, list(map(_array, answer)) if worked else answer


def _text(raw):
    return base64.b64encode(raw).decode()


def _array(described):
    dtype, shape, text = described
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()


BACKENDS = {"webgpu": Shaders, "web": Web, "arm64": Arm64}

"""A real backend by its name, in a child process.

WebGPU sessions of one process share compiled shaders under keys that can collide, and so corrupt
each other. A child also keeps a driver's crash, its logs and its global state from the user.
"""

import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...backend_names import RUNNERS
from ...errors import DtypeError, InputError

# For each runner, the packages that it imports and how to get it working.
_NEEDS = {
    "onnxruntime-cpu": (["onnxruntime"], "Install torch-dtype-passes with its [cpu] extra"),
    "onnxruntime-cuda": (
        ["onnxruntime"],
        "It needs an NVIDIA GPU, CUDA's libraries, and onnxruntime-gpu 1.24 or newer in place of "
        "onnxruntime",
    ),
    "onnxruntime-webgpu": (
        ["onnxruntime", "onnxruntime_ep_webgpu"],
        "It needs the [webgpu] extra and a GPU, or else software Vulkan: see docs/webgpu.md",
    ),
    "openvino": (["openvino"], "Install the package openvino"),
}
_TRIVIAL = (
    '<ir_version: 8, opset_import: ["": 13]> trivial (float[4] x) => (float[4] y) { y = Neg(x) }'
)


class BackendError(DtypeError):
    """A real backend does not load a file, fails on it, or crashes."""


def require_runner_name(name: str) -> None:
    if name not in RUNNERS:
        raise InputError(f"Unknown runner {name!r}. Use one of {list(RUNNERS)}.")


class BackendProcess(contextlib.AbstractContextManager["BackendProcess"]):
    """Holds one file open at a time. Raises at once if this machine lacks the backend.

    Attributes:
        on_cpu: The type of each op of the open file that a GPU backend leaves to the CPU.
    """

    def __init__(self, name: str) -> None:
        require_runner_name(name)
        self.name, (packages, remedy) = name, _NEEDS[name]
        self.on_cpu: list[str] = []
        self._model: str | bytes | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._resources = contextlib.ExitStack()
        if missing := [package for package in packages if not importlib.util.find_spec(package)]:
            raise ImportError(f"The runner {name!r} needs the package {missing[0]}. {remedy}.")
        try:
            self.open(onnx.parser.parse_model(_TRIVIAL).SerializeToString())
        except BackendError as error:
            self.close()
            raise DtypeError(f"The runner {name!r} is not available: {error}. {remedy}.") from None

    def open(self, model: str | bytes) -> None:
        """Takes a file's path, or a serialized model."""
        self._model = None
        self.on_cpu = self._ask("open", model)
        self._model = model

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Returns the outputs in order. One in bfloat16 comes back as float32."""
        if self._child is None and self._model is not None:  # It crashed on the call before.
            self.open(self._model)
        return list(self._ask("run", {k: np.require(v, None, "C") for k, v in feeds.items()}))

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()
        with contextlib.suppress(BrokenPipeError):
            self._resources.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _command(self) -> tuple[list[str], Mapping[str, str] | None]:
        """Returns the child's command, and its environment."""
        command = [sys.executable, str(Path(__file__).with_name("engines.py")), self.name]
        return command, os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}

    def _exchange(self, child: Any, method: str, argument: Any) -> Any:
        """Returns whether the request worked, and its result or else its error."""
        pickle.dump((method, argument), child.stdin, pickle.HIGHEST_PROTOCOL)
        child.stdin.flush()
        return pickle.load(child.stdout)

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        (command, environment), pipe = self._command(), subprocess.PIPE
        self._child = self._resources.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment)
        )
        return self._child

    def _ask(self, method: str, argument: Any) -> Any:
        child = self._child or self._start()
        try:
            worked, answer = self._exchange(child, method, argument)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            code, _ = child.wait(), self._log.seek(0)
            last_words = self._log.read().decode(errors="replace")[-300:]
            worked, answer = False, f"its process ended with code {code}: {last_words}"
            self.close()
        except BaseException:  # After an interrupt, the next answer would be to this request.
            self.close()
            raise
        if not worked:
            raise BackendError(" ".join(answer.split())[:500].rstrip(".:"))
        return answer

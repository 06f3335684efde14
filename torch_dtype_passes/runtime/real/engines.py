"""The child process: opens files on one real backend, and runs them.

It is run as a script and imports nothing of the library, since torch would take seconds to load.
Requests and answers are pickles, on the pipes that were its stdin and stdout.
"""

import ctypes
import os
import pickle
import sys
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
_BFLOAT16 = 16  # ONNX's code for it.


class Onnxruntime:
    """A default session, with the optimizations that a user's own would have."""

    def __init__(self, provider: str) -> None:
        import onnxruntime

        self._ort, self._provider = onnxruntime, provider
        self._session: Any = None
        onnxruntime.set_default_logger_severity(4)

    def open(self, model: str | bytes) -> list[str]:
        """Returns the ops that the provider leaves to the CPU."""
        self._session = None  # First, or the new session would inherit its compiled shaders.
        options = self._ort.SessionOptions()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        self._session = self._ort.InferenceSession(
            model, options, self._providers(options), enable_fallback=False
        )
        if self._provider not in self._session.get_providers():
            raise RuntimeError(f"onnxruntime did not load its {self._provider}")
        if self._provider.startswith("CPU"):
            return []
        parts = self._session.get_provider_graph_assignment_info()
        return [n.op_type for p in parts if p.ep_name != self._provider for n in p.get_nodes()]

    def _providers(self, options: Any) -> list[Any] | None:
        if self._provider not in self._ort.get_available_providers():
            raise RuntimeError(f"the installed onnxruntime has no {self._provider}")
        return [self._provider]

    def run(self, feeds: Arrays) -> list[np.ndarray]:
        values = {name: self._to_ort(array) for name, array in feeds.items()}
        return list(map(self._from_ort, self._session.run_with_ort_values(None, values)))

    def _to_ort(self, array: np.ndarray) -> Any:
        if array.dtype.name != "bfloat16":
            return self._ort.OrtValue.ortvalue_from_numpy(array)
        return self._ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view("u2"), _BFLOAT16)

    def _from_ort(self, value: Any) -> np.ndarray:
        if value.element_type() != _BFLOAT16:
            return np.array(value.numpy())
        raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return _from_bfloat16(raw, value.shape())


class WebGpu(Onnxruntime):
    def __init__(self) -> None:
        import onnxruntime_ep_webgpu as plugin

        super().__init__(plugin.get_ep_name())
        self._ort.register_execution_provider_library("webgpu", plugin.get_library_path())

    def _providers(self, options: Any) -> None:
        devices = [d for d in self._ort.get_ep_devices() if d.ep_name == self._provider]
        if not devices:
            raise RuntimeError("onnxruntime found no WebGPU device")
        options.add_provider_for_devices(devices[:1], {})


class OpenVino:
    """On the CPU. By default it would compute in bfloat16 where it can, whatever the file says."""

    def __init__(self) -> None:
        import openvino

        self._openvino, self._core = openvino, openvino.Core()

    def open(self, model: str | bytes) -> list[str]:
        settings = {"INFERENCE_PRECISION_HINT": "f32", "EXECUTION_MODE_HINT": "ACCURACY"}
        self._model = self._core.compile_model(self._core.read_model(model), "CPU", settings)
        return []

    def run(self, feeds: Arrays) -> list[np.ndarray]:
        request = self._model.create_infer_request()
        for port in self._model.inputs:  # It drops the inputs that nothing reads.
            array = next(feeds[name] for name in port.names if name in feeds)
            if array.dtype.name == "bfloat16":
                tensor = self._openvino.Tensor(array.view("u2"), array.shape, port.element_type)
            else:
                tensor = self._openvino.Tensor(array)
            request.set_tensor(port, tensor)
        request.infer()
        return [
            _from_bfloat16(tensor.data.tobytes(), tensor.shape)
            if tensor.element_type == self._openvino.Type.bf16
            else np.array(tensor.data)
            for tensor in request.output_tensors
        ]


def _from_bfloat16(raw: bytes, shape: Any) -> np.ndarray:
    """Widens bfloat16 bits to float32, of which they are the upper half."""
    return (np.frombuffer(raw, "u2").astype("u4") << 16).view("f4").reshape(tuple(shape))


def _engine(name: str) -> Onnxruntime | OpenVino:
    if name in ("onnxruntime-cpu", "onnxruntime-cuda"):
        return Onnxruntime(f"{name.removeprefix('onnxruntime-').upper()}ExecutionProvider")
    return WebGpu() if name == "onnxruntime-webgpu" else OpenVino()


def _serve(name: str) -> None:
    answers, engine = os.fdopen(os.dup(1), "wb"), None
    os.dup2(2, 1)  # What a driver prints must not get between the answers.
    while True:
        method, argument = pickle.load(sys.stdin.buffer)
        try:
            engine = engine or _engine(name)
            answer = True, getattr(engine, method)(argument)
        except Exception as error:  # The backends' errors share no other base class.
            answer = False, str(error) or type(error).__name__
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])

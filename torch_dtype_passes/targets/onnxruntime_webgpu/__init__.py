"""onnxruntime's WebGPU provider."""

"""The default target, "onnx"."""

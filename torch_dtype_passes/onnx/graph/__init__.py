"""Helpers that read and edit onnx-ir graphs."""

"""Translating aten ops to ONNX ops."""

"""The two kinds of model that can be lowered: a program and an ONNX file."""

"""The ONNX passes, one in each file. None imports another."""

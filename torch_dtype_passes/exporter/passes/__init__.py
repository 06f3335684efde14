"""The ONNX passes that read the FX node behind each ONNX node."""

"""Takes a program to ONNX. This is where the FX passes and the ONNX passes meet."""

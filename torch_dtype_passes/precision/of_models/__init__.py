"""What lowering needs for an ONNX model: measuring it, predicting its errors, and the edits."""

"""Reading, normalizing and saving ONNX files."""

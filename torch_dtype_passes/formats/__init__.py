"""What the library stores in programs, ONNX files and plans. Every later release reads it."""

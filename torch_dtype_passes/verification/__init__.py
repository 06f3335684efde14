"""`verify`: judging an ONNX graph against eager, and finding where it goes wrong."""

"""One read-only view of a graph, whether it is a program or an ONNX model."""

"""Working on ONNX graphs, with no knowledge of any one backend."""

"""Running an ONNX graph, with a target's rounding simulated or on a real backend."""

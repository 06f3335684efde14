"""Getting to ONNX: `export`, `legalize`, and the ways into the stock exporter."""
